"""What a job is told about the script, besides the function: its other names, its settings and its libraries."""

import pickle
from collections import Counter

from slurmfun._program import process_settings, versions
from slurmfun._program.other_names import OtherNames
from slurmfun._program.script import is_users_script, script

_MOST_CHANGES = 10  # Each costs a new state, so a name that changes more often, as a loop's variable does, is left out.


class StatePickler:
    """An executor keeps one, since going through the script for each call would be slow."""

    def __init__(self) -> None:
        self._names: OtherNames | None = None
        self._changes: Counter[str] = Counter()
        self._latest: tuple[OtherNames, object, bytes] | None = None

    def start_group(self) -> None:
        """A change in large data is looked for only once in each group of an executor's calls."""
        if self._names and (self._names.has_unchecked_data() or any(n > _MOST_CHANGES for n in self._changes.values())):
            self._names = None
        self._changes.clear()

    def names(self, *, all_data: bool) -> OtherNames:
        if all_data:
            return OtherNames(all_data=True)
        self._changes.update(changed := self._names.changed() if self._names else [])
        if self._names is None or changed:
            unstable = {name for name, count in self._changes.items() if count > _MOST_CHANGES}
            self._names = OtherNames(all_data=False, unstable=unstable)
        return self._names

    def pack(self, names: OtherNames) -> bytes:
        is_users = is_users_script()
        settings = process_settings.capture(with_arguments=is_users and "__file__" in script())
        if self._latest is None or self._latest[:2] != (names, settings):
            attributes = {name: script()[name] for name in ("__file__", "__package__", "__doc__") if name in script()}
            state = {
                "names": names.pickles,
                "left_behind": names.left_behind,
                "attributes": attributes if is_users else {},
                "settings": settings,
                "versions": versions.of_installed(),
            }
            self._latest = names, settings, pickle.dumps(state)
        return self._latest[2]
