"""Two ways back from a failure: a retry for a passing fault, and `resubmit` with a corrected function for a bug."""

import slurmfun


def reciprocal(x: int) -> float:
    if x == 2 and slurmfun.current().attempt == 1:
        raise ConnectionError("the database is busy")
    return 1 / x


def corrected(x: int) -> float:
    return 1 / x if x else float("inf")


if __name__ == "__main__":
    run = slurmfun.map(reciprocal, [0, 1, 2, 4], retries=slurmfun.Retry(2, on=[ConnectionError]))
    for call in run.wait().failed:
        print(f"Call {call.index} failed: {call.exception()!r}")

    print("Results:", run.resubmit(fn=corrected).result())  # Only what failed runs again.
    print("Attempts:", [len(call.attempts) for call in run.calls])
    run.delete()
