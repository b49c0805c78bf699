"""A sweep that is run again has the same large function and arguments, which need take no more space."""

import asyncio
import contextlib
import hashlib

from slurmfun._format.function_parts import SMALLEST_PART_BYTES
from slurmfun._format.layout import CacheKey, Files
from slurmfun._run.directory import RunDirectory
from slurmfun._site.cache import copying, index

_RUNS_LOOKED_AT = 3


async def link_from_earlier_runs(draft: RunDirectory, key: CacheKey, contents: Files) -> None:
    """The files that an earlier run of the function has are taken out of `contents`."""
    layout, large = draft.layout, [path for path, data in contents.items() if len(data) >= SMALLEST_PART_BYTES]
    if not large:
        return
    with contextlib.suppress(OSError):  # They are then written, as they would be without the cache.
        earlier = await draft.link.call(index.read_index, layout.cache_index(key["family"]), layout.workdir)
        if others := [layout.of_run(id) for _, id in earlier[:_RUNS_LOOKED_AT]]:
            digests = await asyncio.to_thread(lambda: [(p, hashlib.sha256(contents[p]).hexdigest()) for p in large])
            for path in await draft.link.call(copying.link_equal_files, draft.root, others, digests):
                del contents[path]
