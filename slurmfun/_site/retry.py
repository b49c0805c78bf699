"""Trying again after a fault that may pass."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")


async def persist(
    action: Callable[[], Awaitable[T]],
    passing: type[Exception] | tuple[type[Exception], ...],
    *,
    for_seconds: float | None = None,
    on_fault: Callable[[BaseException], None] = lambda error: None,
) -> T:
    """Repeat `action`, ever more slowly, until it stops raising `passing` or the time is up."""
    try:
        return await action()
    except passing as error:
        on_fault(error)

    import tenacity  # Only now: it takes longer to import than a short run takes.

    def tell(state: tenacity.RetryCallState) -> None:
        if state.outcome and (error := state.outcome.exception()):
            on_fault(error)

    async def attempt() -> T:
        return await action()

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(passing),
        wait=tenacity.wait_exponential(multiplier=0.25, max=15) + tenacity.wait_random(0, 0.25),
        stop=tenacity.stop_never if for_seconds is None else tenacity.stop_after_delay(for_seconds),
        before_sleep=tell,
        reraise=True,
    )
    result: T = await retrying(attempt)
    return result
