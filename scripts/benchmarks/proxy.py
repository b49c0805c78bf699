"""A slow network on loopback: `python -m benchmarks.proxy PORT ROUND_TRIP_SECONDS` prints the port to use instead."""

import asyncio
import contextlib
import sys
import time


async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
    """Reading goes on while earlier bytes wait, so this adds latency and takes no bandwidth."""
    under_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def receive() -> None:
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                under_way.put_nowait((time.monotonic() + delay, data))
        under_way.put_nowait((time.monotonic() + delay, b""))

    async def deliver() -> None:
        while not writer.is_closing():
            due, data = await under_way.get()
            await asyncio.sleep(due - time.monotonic())
            if data:
                writer.write(data)
            else:
                writer.close()

    await asyncio.gather(receive(), deliver())


async def serve(port: int, round_trip: float) -> None:
    async def connect(near_reader: asyncio.StreamReader, near_writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        delay = round_trip / 2
        await asyncio.gather(relay(near_reader, far_writer, delay), relay(far_reader, near_writer, delay))

    server = await asyncio.start_server(connect, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]), float(sys.argv[2])))
