"""The file with a fingerprint for each call of a run, and finding the calls that two runs have in common."""

from __future__ import annotations

from collections.abc import Sequence
from zlib import crc32

FINGERPRINT_BYTES = 16


def encode(fingerprints: bytes | bytearray) -> bytes:
    return b"%08x" % crc32(fingerprints) + fingerprints


def decode(data: bytes | None) -> list[bytes]:
    """A file that is missing or damaged has none."""
    if not data or data[:8] != b"%08x" % crc32(memoryview(data)[8:]):
        return []
    return [data[at : at + FINGERPRINT_BYTES] for at in range(8, len(data), FINGERPRINT_BYTES)]


def match(own: list[bytes], other: list[bytes], wanted: Sequence[Sequence[int]]) -> list[list[int]]:
    """For stretches `(batch, start, stop)` of one run's calls, gives `[batch, start, stop, start in the other run]`."""
    places = {fingerprint: index for index, fingerprint in enumerate(other)}
    matches: list[list[int]] = []
    for batch, start, stop in wanted:
        expected = None
        for index, place in enumerate(map(places.get, own[start:stop]), start):
            if place is not None and place == expected:
                matches[-1][2] += 1
            elif place is not None:
                matches.append([batch, index, index + 1, place])
            expected = None if place is None else place + 1
    return matches
