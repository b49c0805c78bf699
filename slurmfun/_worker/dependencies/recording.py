"""Making the record of each of a worker's calls.

What a worker reads as it imports modules, runs the initializer or fills a cache may serve its later calls. Such
entries are *lasting*: they go into the record of every call from then on.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from slurmfun._format.dependencies import records, variables
from slurmfun._format.dependencies.records import Entry
from slurmfun._format.layout import Assignment, Layout, RecordingPlan
from slurmfun._modules import ownership
from slurmfun._program import local_files
from slurmfun._program.values import NUMBERS
from slurmfun._worker.context import Context
from slurmfun._worker.dependencies import children, hooks, memory, names, sightings, trails
from slurmfun._worker.dependencies.call_files import UnfitError
from slurmfun._worker.dependencies.callers import Caller
from slurmfun._worker.dependencies.current_call import CurrentCall, Surroundings
from slurmfun._worker.dependencies.entries import Entries, RecentContent
from slurmfun._worker.dependencies.function_names import FunctionNames
from slurmfun._worker.dependencies.observer import TOO_MANY, Observer
from slurmfun._worker.dependencies.places import Places
from slurmfun._worker.dependencies.sightings import Sighting


class Recording:
    def __init__(
        self,
        layout: Layout,
        assignment: Assignment,
        plan: RecordingPlan,
        context: Context,
        inputs: Callable[[], set[str]],
        warn: Callable[[str], None],
    ) -> None:
        self._layout, self._plan, self._context, self._warn = layout, plan, context, warn
        self._has_later_calls = assignment["batch"] is None
        places = Places(layout.root, plan, os.getcwd())
        self._entries = entries = Entries(layout, assignment, plan, places, inputs)
        self._around = Surroundings(places, entries, RecentContent(entries), set(), set())
        self._observer = Observer(places, plan, self._take)
        self._named = FunctionNames(self._observer)
        self._call = CurrentCall(self._around)
        self._lasting: set[Entry] = set()
        self._common: list[Entry] = []  # The lasting entries, in short.
        self._usual_record = b""  # That of a call which has used nothing of its own.
        self._function: object = None
        self._marks: list[object] = []  # Of the worker's memory, after the last call that had inputs.
        self._marked: dict[str, str] = {}  # The stamp of each `File` in the function.
        self._children = trails.Reader(f"{layout.root}{records.FOLDER}/.{os.urandom(8).hex()}")
        self._attempts: trails.Reader | None = None  # The trail of the call, once it has its own folder.
        self._is_in_child = self._has_children = self._has_unseen_code = self._has_warned = False

    def start(self) -> None:
        """This comes before any of the user's code is loaded."""
        self._context.on_use = lambda what: self._observer.attempt(self._use_context, what)
        self._watch_process()

    def _watch_process(self) -> None:
        observer = self._observer
        children.invite(self._layout.root, self._plan, self._around.places.start, self._children.path)
        os.register_at_fork(after_in_child=self._become_child, after_in_parent=self._expect_children)
        hooks.install(observer)
        for name in [name for name in sys.modules if "." not in name and not name.startswith("_")]:
            observer.attempt(observer.import_module, name)
        observer.attempt(self._note_commands)

    def _note_commands(self) -> None:
        command = names.in_command(self._plan["commands"], "")
        for path in filter(os.path.isfile, command.named):
            if os.path.realpath(path) != os.path.realpath(sys.executable):
                self._observer.name(sightings.IN_DATA, path)
        for name in variables.listed(command.variables):
            self._take(Sighting(records.VARIABLE, name))

    def before_initializer(self, initializer: object) -> None:
        named = FunctionNames(self._observer)
        self._observer.attempt(named.add, initializer)
        self._observer.attempt(named.note, True)

    def started(self, function: object) -> None:
        """All that was sighted until now is lasting."""
        self._function, self._marked = function, local_files.take_stamps()
        self._call.marked = self._marked
        self._observer.attempt(self._named.add, function)
        self._end(None, is_all_lasting=True)

    def begin(self, arguments: Any) -> None:
        """This raises if a `File` in the function has changed since the run was submitted."""
        call = self._call
        call.began = time.time()
        is_plain = NUMBERS.issuperset(map(type, arguments))
        is_plain = is_plain and (type(arguments) is tuple or NUMBERS.issuperset(map(type, arguments.kwargs.values())))
        if is_plain and not self._named.has_paths and self._context.attempt == 1:
            return
        call.marked = self._marked | local_files.take_stamps()
        self._observer.attempt(self._look_ahead, arguments)
        with self._observer.not_looking():
            for origin in self._marked if len(self._marked) <= FunctionNames.FEW else ():
                local_files.check(origin, self._marked[origin])

    def _look_ahead(self, arguments: Any) -> None:
        if self._context.attempt > 1:
            for sighting in trails.earlier_attempts(self._attempts_path()):
                self._call.add(sighting._replace(is_lasting=False))
        found = names.in_arguments(arguments)
        for how, paths in (sightings.IN_ARGUMENTS, found.in_data), (sightings.IN_CODE, found.in_code):
            for path in paths:
                self._observer.name(how, path)
        self._named.add(*found.classes)
        self._named.note(self._has_unseen_code or not self._usual_record)

    def finish(self, value: object, pickled: Sequence[bytes]) -> Sequence[bytes]:
        """The pieces of a result's pickle, followed by the call's record."""
        may_have_children = self._has_children or "subprocess" in sys.modules
        if (
            type(value) in NUMBERS
            and self._usual_record
            and not (self._call.sightings or self._attempts or may_have_children)
        ):
            return (pickled[0] + self._usual_record,)
        if self._is_in_child:  # It has returned into the worker, which ends it.
            return pickled
        attempts, record = self._attempts, self._end(value)
        if attempts:
            attempts.remove()
        return (*pickled, record)

    def abandon(self) -> None:
        """The call has raised. What it has left in the worker still counts for later calls."""
        if not self._is_in_child:
            self._end(None)

    def close(self) -> None:
        self._children.remove()

    def _take(self, sighting: Sighting, caller: Caller | None = None) -> None:
        if self._is_in_child:
            trails.append(self._children.path, [sighting])
            return
        self._call.add(sighting, caller if self._has_later_calls else None)
        if self._attempts:
            trails.append(self._attempts.path, [sighting])

    def _become_child(self) -> None:
        self._is_in_child = True
        self._observer.forget()

    def _expect_children(self) -> None:
        self._has_children = True

    def _use_context(self, what: str) -> None:
        if what == "index":
            self._take(Sighting(records.INDEX, str(self._context.position)))
        elif not self._call.own_folder:
            self._call.own_folder = self._layout.call_dir(self._context.position)
            self._attempts = trails.Reader(self._attempts_path())
            earlier = [Sighting(trails.OTHER_TRAIL, self._children.path), *(Sighting(*each) for each in self._common)]
            trails.append(self._attempts.path, [*earlier, *self._call.sightings])

    def _attempts_path(self) -> str:
        return f"{self._layout.root}{records.FOLDER}/.call-{self._context.position}.{self._context.rank}"

    def _end(self, value: object, *, is_all_lasting: bool = False) -> bytes:
        self._observer.attempt(self._look_back, value)
        call, self._call, self._attempts = self._call, CurrentCall(self._around), None
        self._call.marked = self._marked
        self._observer.forget()
        with self._observer.not_looking():
            try:
                own = self._entries_of(call, is_all_lasting=is_all_lasting)
            except Exception as error:
                own = []
                self._common.append(Entry(records.UNFIT, f"its record could not be made whole ({error!r})"))
        self._usual_record = b"" if is_all_lasting else records.encode(self._common)
        return records.encode([*self._common, *own])

    def _look_back(self, value: object) -> None:
        for is_alive, sighting in self._children.news():
            is_lasting = sighting.is_lasting or self._has_later_calls
            self._take(sighting._replace(is_lasting=is_lasting and is_alive))
        self._has_children |= self._call.has_unseen_code
        self._has_unseen_code = self._call.has_unseen_code = (
            self._call.has_unseen_code or self._observer.has_unseen_code
        )
        if self._function is not None and self._context.position >= 0:
            self._named.look_again()
            self._named.note(self._has_unseen_code)
        for path in names.in_result(value):
            self._observer.name(sightings.IN_RESULT, path)

    def _entries_of(self, call: CurrentCall, *, is_all_lasting: bool) -> list[Entry]:
        """Those that count for this call alone. The others are added to the lasting ones."""
        sources = {origin for path, origin in self._entries.origins.items() if path.endswith(".py")}
        findings = list(call.findings({*sources, str(ownership.script().get("__file__"))}))
        is_kept = is_all_lasting or any(each.may_be_kept and each.entries for each in findings)
        is_kept = is_kept and (self._has_changed_memory() or is_all_lasting)
        lasting: set[Entry] = set()
        own: set[Entry] = set()
        for each in findings:
            is_lasting = is_all_lasting or each.is_lasting or (is_kept and each.may_be_kept)
            (lasting if is_lasting else own).update(each.entries)
        self._add_lasting(lasting - self._lasting)
        own -= self._lasting
        if Entry(records.UNFIT, TOO_MANY) in own | lasting and not self._has_warned:
            self._has_warned = True
            self._warn(f"{TOO_MANY}, so its result will not be reused")
        if unfit := sorted(each for each in own if each.kind == records.UNFIT):
            return unfit[:1]
        personal = [each for each in own if each.kind == records.INDEX]
        return [*self._entries.in_short(sorted(own.difference(personal))), *personal, *self._own_files(call)]

    def _own_files(self, call: CurrentCall) -> list[Entry]:
        if not os.path.isdir(call.own_folder):
            return []
        is_complete = call.has_written if self._context.size > 1 else os.path.isfile
        try:
            return list(self._entries.for_own_folder(call.own_folder, is_complete))
        except UnfitError as error:
            self._warn(f"{error}, so its result will not be reused")
            return [Entry(records.UNFIT, str(error))]

    def _has_changed_memory(self) -> bool:
        if not self._has_later_calls:
            return False
        earlier, self._marks = self._marks, memory.of_user(self._function)
        return self._marks != earlier

    def _add_lasting(self, new: set[Entry]) -> None:
        if len(self._lasting) + len(new) > 2 * records.MOST_FILES:
            new = {Entry(records.UNFIT, TOO_MANY)} - self._lasting
        self._lasting |= new
        self._common += sorted(new)
        # The first are stored apart however few they are, since most calls will have no others.
        self._common = self._entries.in_short(self._common)
        if len(self._common) > 1 and not self._usual_record:
            self._common = [self._entries.shared(self._common)]
