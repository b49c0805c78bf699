"""Naming the code or the data by which a run differs from an earlier one, to explain why its calls were not found."""

from slurmfun._run.directory import RunDirectory
from slurmfun._site.cache.checking import NO_RECORD
from slurmfun._workspace.cache.earlier_run import read_cache_file

_CHANGES_NAMED = 3


async def changes(own: RunDirectory, key: str, index: list[tuple[str, str]]) -> str:
    """`index` has the key and the id of each other run of the function, newest first."""
    if not index:
        return ""
    same = [id for its_key, id in index if its_key == key]
    other = RunDirectory(own.link, own.layout.of_run(same[0] if same else index[0][1]))
    earlier, now = await read_cache_file(other), await read_cache_file(own)
    if earlier["modules"] is None:
        return NO_RECORD
    old, new = earlier["facts"], now["facts"]
    names = [name for name in new if old.get(name, new[name]) != new[name]]
    if not same and not names:
        added_or_removed = [name for name in new | old if (name in new) != (name in old)]
        names = added_or_removed if old and added_or_removed else ["the function"]
    return _have_changed(["cache="] if "cache=" in names else names)  # Then the other facts cannot be compared.


def _have_changed(names: list[str]) -> str:
    if len(names) <= 1:
        return "".join(f"{name} has changed" for name in names)
    if len(names) > _CHANGES_NAMED:
        names = [*names[:_CHANGES_NAMED], f"{len(names) - _CHANGES_NAMED:,} more"]
    return f"{', '.join(names[:-1])} and {names[-1]} have changed"
