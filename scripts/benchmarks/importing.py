"""The cost of the import, in a process that has loaded nothing for it."""

import time


def import_time() -> dict[str, float]:
    began = time.perf_counter()
    import slurmfun

    imported = time.perf_counter()
    assert callable(slurmfun.map)  # Names load on first use.
    return {"import": 1000 * (imported - began), "first use": 1000 * (time.perf_counter() - imported)}
