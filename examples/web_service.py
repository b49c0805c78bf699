"""An async web service that hands its requests to warm workers on the cluster.

    python examples/web_service.py 8000
    curl http://127.0.0.1:8000/factors/600851475143

Only the first request waits for Slurm. If the service is killed and started again, it takes over the workers that it
had. The handler would be the same in aiohttp or FastAPI.
"""

import asyncio
import contextlib
import functools
import json
import math
import re
import signal
import sys
from http import HTTPStatus

import slurmfun

DIGITS = 12
primes: list[int] = []


def find_primes() -> None:
    """Each worker does this once, as a real service would load its model."""
    limit = math.isqrt(10**DIGITS)
    is_prime = bytearray([1]) * limit
    for number in range(2, limit):
        if is_prime[number]:
            primes.append(number)
            is_prime[2 * number :: number] = bytes(len(range(2 * number, limit, number)))


def factorize(number: int) -> dict[str, object]:
    if number < 2:
        raise ValueError(f"{number} has no prime factors")
    factors = []
    for prime in primes:
        while number % prime == 0:
            factors.append(prime)
            number //= prime
    return {"factors": factors + [number] * (number > 1), "job": slurmfun.current().job_id}


async def handle(executor, path: str) -> tuple[HTTPStatus, object]:
    if not (match := re.fullmatch(rf"/factors/([0-9]{{1,{DIGITS}}})", path)):
        return HTTPStatus.NOT_FOUND, {"error": "try /factors/360"}
    try:
        return HTTPStatus.OK, await executor.submit(factorize, int(match[1]))
    except slurmfun.SlurmfunError as error:
        return HTTPStatus.BAD_GATEWAY, {"error": str(error)}
    except ValueError as error:  # The function's own exception arrives as its own type.
        return HTTPStatus.BAD_REQUEST, {"error": str(error)}


async def speak_http(executor, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(ConnectionError, EOFError):
        request = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1")
        status, answer = await handle(executor, request.removeprefix("GET ").partition(" ")[0])
        head = f"HTTP/1.0 {status.value} {status.phrase}\r\nContent-Type: application/json\r\n\r\n"
        writer.write(f"{head}{json.dumps(answer)}\n".encode())
        await writer.drain()


async def main(port: int) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    cluster = slurmfun.options(mem="200M", time="1h", retries=1, name="factors", if_exists="attach")
    async with cluster.executor(workers=2, idle="10m", initializer=find_primes) as executor:
        server = await asyncio.start_server(functools.partial(speak_http, executor), "127.0.0.1", port)
        with contextlib.closing(server):
            print(f"Serving on http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
            await stopping.wait()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 0))
