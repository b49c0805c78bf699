"""The picture of mandelbrot.py from an async application, which takes each tile as it arrives."""

import asyncio

from mandelbrot import TILES, draw_tile, write_png

import slurmfun


async def main() -> None:
    tiles = {}
    # Leaving the block early, by an error or a cancelled task, cancels the jobs that are left.
    async with slurmfun.map(draw_tile, TILES, mem="200M", time="5m", keep=False, progress=False) as run:
        async for call in run.as_completed():
            tiles[call.index] = await call
            print(f"Tile {call.index} is here ({len(tiles)} of {len(run)})")
    path = await asyncio.to_thread(write_png, [tiles[index] for index in sorted(tiles)])
    print(f"Wrote {path} from {len(tiles)} tiles")


if __name__ == "__main__":
    asyncio.run(main())
