"""Draws the Mandelbrot set in tiles, a job each, and writes mandelbrot.png.

It runs on Slurm if this machine has it, and otherwise in local processes.
"""

import math
import struct
import zlib
from pathlib import Path

import slurmfun

WIDTH, HEIGHT, TILE_HEIGHT = 960, 720, 60
CENTRE, SPAN, ITERATIONS = -0.65, 3.2, 200
TILES = range(0, HEIGHT, TILE_HEIGHT)


def colour(point: complex) -> bytes:
    z = 0j
    for step in range(ITERATIONS):
        z = z * z + point
        if abs(z) > 16:
            depth = math.sqrt(max(0, step + 2 - math.log2(math.log2(abs(z)))) / ITERATIONS)
            return bytes(round(127 - 127 * math.cos(turns * depth)) for turns in (5, 7, 10))
    return bytes(3)


def draw_tile(top: int) -> list[bytes]:
    """Rows of RGB pixels. This is what runs in a job."""
    return [
        b"".join(colour(CENTRE + complex(x - WIDTH / 2, y - HEIGHT / 2) * SPAN / WIDTH) for x in range(WIDTH))
        for y in range(top, top + TILE_HEIGHT)
    ]


def write_png(tiles: list[list[bytes]]) -> Path:
    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", WIDTH, HEIGHT, 8, 2, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress(b"".join(b"\0" + row for tile in tiles for row in tile))
    path = Path("mandelbrot.png").absolute()
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(pixels) + chunk(b"IEND"))
    return path


if __name__ == "__main__":
    tiles = list(slurmfun.map(draw_tile, TILES, mem="200M", time="5m", keep=False))
    print(f"Wrote {write_png(tiles)} from {len(tiles)} tiles")
