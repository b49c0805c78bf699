"""An async web service that hands its work to the cluster, and goes on answering while jobs run.

    python examples/web_service.py 8000
    curl http://127.0.0.1:8000/factors/600851475143

The handler would be the same in aiohttp or FastAPI.
"""

import asyncio
import contextlib
import json
import re
import signal
import sys
from http import HTTPStatus

import slurmfun


def factors(number: int) -> list[int]:
    if number < 2:
        raise ValueError(f"{number} has no prime factors")
    found, divisor = [], 2
    while divisor * divisor <= number:
        if number % divisor:
            divisor += 1
        else:
            found.append(divisor)
            number //= divisor
    return [*found, number]


async def handle(path: str) -> tuple[HTTPStatus, object]:
    if not (match := re.fullmatch(r"/factors/([0-9]{1,16})", path)):
        return HTTPStatus.NOT_FOUND, {"error": "try /factors/360"}
    call = slurmfun.options(mem="200M", time="5m", keep=False, progress=False).submit(factors, int(match[1]))
    try:
        async with call.run:  # If the service stops, so does the job.
            return HTTPStatus.OK, {"factors": await call}
    except ValueError as error:  # The function's own exception, as its own type.
        return HTTPStatus.BAD_REQUEST, {"error": str(error)}
    except slurmfun.SlurmfunError as error:
        return HTTPStatus.BAD_GATEWAY, {"error": str(error)}


async def speak_http(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(ConnectionError, EOFError):
        request = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1")
        status, answer = await handle(request.removeprefix("GET ").partition(" ")[0])
        head = f"HTTP/1.0 {status.value} {status.phrase}\r\nContent-Type: application/json\r\n\r\n"
        writer.write(f"{head}{json.dumps(answer)}\n".encode())
        await writer.drain()


async def main(port: int) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    with contextlib.closing(await asyncio.start_server(speak_http, "127.0.0.1", port)) as server:
        print(f"Serving on http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
        await stopping.wait()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 0))
