"""Whatever is done to a journal's end, reading gives the whole records before the damage and nothing else."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from slurmfun._format import journal

# Stretches of one size take a faster way through the reader. 5 and 261 differ only in their second byte.
stretches = st.lists(st.tuples(st.sampled_from([0, 5, 6, 261]), st.integers(1, 6)), min_size=1, max_size=5)


@given(stretches, st.sampled_from(["none", "cut", "flipped", "zeroed"]), st.data())
@settings(derandomize=True, max_examples=500, deadline=None)
def test_only_intact_records_are_read(stretches, damage, draws):
    sizes = [size for size, count in stretches for _ in range(count)]
    payloads = [bytes([index + 1]) * size for index, size in enumerate(sizes)]
    records = [journal.frame(journal.VALUE, index, 0.5, 0, payload) for index, payload in enumerate(payloads)]
    whole = b"".join(records)
    at = draws.draw(st.integers(0, len(whole) - 1))
    data = {
        "none": whole,
        "cut": whole[:at],
        "flipped": whole[:at] + bytes([whole[at] ^ 0x80]) + whole[at + 1 :],
        "zeroed": whole[:at].ljust(len(whole), b"\0"),
    }[damage]
    intact = sum(data[:end] == whole[:end] for end in itertools.accumulate(map(len, records)))
    assert list(map(bytes, journal.payloads(data))) == payloads[:intact]
