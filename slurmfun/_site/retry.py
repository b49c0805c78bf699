"""Trying again after a fault that may pass."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")


async def retry_on(
    action: Callable[[], Awaitable[T]],
    transient: type[Exception] | tuple[type[Exception], ...],
    *,
    for_seconds: float | None = None,
    on_error: Callable[[BaseException], None] = lambda error: None,
) -> T:
    """Repeat `action`, ever more slowly, until it stops raising `transient` or the time is up."""
    try:
        return await action()
    except transient as error:
        on_error(error)

    import tenacity  # It is imported only now, because that takes longer than a short run does.

    def tell(state: tenacity.RetryCallState) -> None:
        if state.outcome and (error := state.outcome.exception()):
            on_error(error)

    async def attempt() -> T:
        return await action()

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(transient),
        wait=tenacity.wait_exponential(multiplier=0.25, max=15) + tenacity.wait_random(0, 0.25),
        stop=tenacity.stop_never if for_seconds is None else tenacity.stop_after_delay(for_seconds),
        before_sleep=tell,
        reraise=True,
    )
    result: T = await retrying(attempt)
    return result
