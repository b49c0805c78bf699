"""The functions that jobs run. Every job imports this, so it imports next to nothing."""

import os
import time
import zlib
from collections.abc import Callable, Iterable


def double(x: int) -> int:
    return 2 * x


def scale(rate: float, seed: int) -> float:
    return rate * seed


def nap(seconds: float) -> float:
    time.sleep(seconds)
    return 2 * seconds


def hold_memory(megabytes: int) -> int:
    ballast = b"x" * (megabytes << 20)
    time.sleep(3)
    return 2 * (len(ballast) >> 20)


def double_after(seconds: float, x: int) -> int:
    time.sleep(seconds)
    return 2 * x


def time_after(seconds: float) -> float:
    time.sleep(seconds)
    return time.time()


def pid_after(seconds: float) -> int:
    time.sleep(seconds)
    return os.getpid()


def each(function: Callable[[float], float], items: Iterable[float]) -> list[float]:
    return [function(item) for item in items]


def block_of(size: int, index: int) -> bytes:
    return bytes([index % 256]) * size


def noise(size: int) -> tuple[bytes, int, float]:
    """Bytes that do not compress, their checksum, and when they were ready."""
    data = os.urandom(size)
    return data, zlib.crc32(data), time.time()


def checksum_of(path: str) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while piece := file.read(1 << 20):
            checksum = zlib.crc32(piece, checksum)
    return checksum


def check_doubled(inputs: Iterable[float], results: Iterable[float]) -> None:
    assert all(result == 2 * x for x, result in zip(inputs, results, strict=True)), "a result is wrong"


def read_number(path: str) -> int:
    with open(path) as file:
        return int(file.read())


def read_byte(path: str, offset: int) -> int:
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read(1)[0]
