"""Whatever is done to a journal's end, reading gives only whole records, each for its own call."""

import itertools
from array import array

from hypothesis import given, settings
from hypothesis import strategies as st

from slurmfun._format import journal

# Stretches of one size take a faster way through the reader. 5 and 261 differ only in their second byte.
stretches = st.lists(st.tuples(st.sampled_from([0, 5, 6, 261]), st.integers(1, 6)), min_size=1, max_size=5)


@given(stretches, st.sampled_from(["none", "cut", "flipped", "zeroed"]), st.data())
@settings(derandomize=True, max_examples=500, deadline=None)
def test_only_intact_records_are_read(tmp_path_factory, stretches, damage, draws):
    sizes = [size for size, count in stretches for _ in range(count)]
    payloads = [bytes([index + 1]) * size for index, size in enumerate(sizes)]
    records = [journal.frame(journal.VALUE, index, index / 2, 0, payload) for index, payload in enumerate(payloads)]
    whole = b"".join(records)
    at = draws.draw(st.integers(0, len(whole) - 1))
    data = {
        "none": whole,
        "cut": whole[:at],
        "flipped": whole[:at] + bytes([whole[at] ^ 0x80]) + whole[at + 1 :],
        "zeroed": whole[:at].ljust(len(whole), b"\0"),
    }[damage]
    ends = list(itertools.accumulate(map(len, records)))
    intact = sum(data[:end] == whole[:end] for end in ends)
    (path := tmp_path_factory.getbasetemp() / "journal").write_bytes(data)
    seconds = array("f", b"".join(record[5] for record in journal.scan(str(path), 0)[0]))
    assert list(seconds) == [index / 2 for index in range(intact)]

    found = journal.payloads(data, range(len(payloads)))
    assert found[:intact] == payloads[:intact]
    assert all(payload in (None, original) for payload, original in zip(found, payloads, strict=True))
    assert (None in found) == (data != whole)


def test_values_beyond_a_damaged_one_are_kept_and_never_move_to_another_call():
    records = [journal.frame(journal.VALUE, index, 0, 0, bytes([index]) * 29) for index in range(5, 9)]
    flipped = b"".join([records[0], records[1].replace(b"\6\6", b"\7\6"), *records[2:]])
    zeroed = b"".join([bytes(len(records[0])), *records[1:]])  # That reads as two empty records.
    assert [payload and payload[0] for payload in journal.payloads(flipped, range(5, 9))] == [5, None, 7, 8]
    assert [payload and payload[0] for payload in journal.payloads(zeroed, range(5, 9))] == [None, 6, 7, 8]
    assert journal.payloads(b"".join(records), range(4)) == [None] * 4
