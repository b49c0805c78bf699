"""Making the record of each of a worker's calls, from what is sighted while it runs."""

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
from slurmfun._program import copies, local_files
from slurmfun._program.values import NUMBERS
from slurmfun._worker.context import Context
from slurmfun._worker.dependencies import callers, children, hooks, memory, names, sightings, trails
from slurmfun._worker.dependencies.call_files import UnfitError
from slurmfun._worker.dependencies.callers import Caller
from slurmfun._worker.dependencies.current_call import CurrentCall, Surroundings
from slurmfun._worker.dependencies.entries import Entries, RecentContent
from slurmfun._worker.dependencies.first_uses import FirstUses
from slurmfun._worker.dependencies.function_names import FunctionNames
from slurmfun._worker.dependencies.lasting import Lasting
from slurmfun._worker.dependencies.observer import NOT_WHOLE, TOO_MANY, Observer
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
        self._around = Surroundings(places, entries, RecentContent(entries), set(), set(), {})
        self._observer = Observer(places, plan, self._take)
        self._named = FunctionNames(self._observer)
        self._call = CurrentCall(self._around)
        self._lasting = Lasting(entries, places)
        self._usual_record = b""  # That of a call which has used nothing of its own.
        self._function: object = None
        self._marks = memory.Marks([], [])  # Of the worker's memory, after the last call that had inputs.
        self._stamps: dict[str, str] = {}  # The stamp of each `File` in the function.
        self._uploads: set[str] = set()  # The origin of each of those that is a copy.
        self._children = trails.Reader(f"{layout.root}{records.FOLDER}/.{os.urandom(8).hex()}")
        self._attempts: trails.Reader | None = None  # The trail of the call, once it has its own folder.
        self._needless: trails.Reader | None = None  # That of an earlier call, once its result is stored.
        self._is_in_child = self._has_children = self._has_unseen_code = self._has_warned = False

    def start(self) -> None:
        """This comes before any of the user's code is loaded."""
        self._context.on_use = self._hear_of_context
        self._watch_process()

    def _watch_process(self) -> None:
        observer = self._observer
        children.invite(self._layout.root, self._plan, self._around.places.start, self._children.path)
        os.register_at_fork(after_in_child=self._become_child, after_in_parent=self._expect_children)
        observer.first_uses = FirstUses()
        hooks.install(observer)
        for name in [name for name in sys.modules if "." not in name and not name.startswith("_")]:
            observer.safely(observer.import_module, name)
        observer.safely(self._note_commands)

    def _note_commands(self) -> None:
        command = names.in_command(self._plan["commands"], "")
        named = [path for how, path in command.uses if how == sightings.IN_COMMAND]
        for path in filter(os.path.isfile, [*named, *command.programs.values()]):
            if os.path.realpath(path) != os.path.realpath(sys.executable):
                self._observer.name(sightings.IN_DATA, path)
        for name in variables.listed(command.variables):
            self._take(Sighting(records.VARIABLE, name))

    def before_initializer(self, initializer: object) -> None:
        named = FunctionNames(self._observer)
        self._observer.safely(named.add, initializer)
        self._observer.safely(named.note, True)

    def started(self, function: object) -> None:
        """All that was sighted until now is lasting."""
        self._function, self._stamps = function, local_files.take_stamps()
        self._call.stamps = self._stamps
        self._uploads = copies.take_origins()
        self._note_uploads(set())
        self._observer.safely(self._named.add, function)
        self._end(None, is_all_lasting=True)
        self._observer.safely(self._note_memory)

    def _note_uploads(self, in_arguments: set[str]) -> None:
        self._call.uploads = in_arguments
        self._observer.uploads = set(map(os.path.basename, self._uploads | in_arguments))

    def _note_memory(self) -> None:
        self._marks = memory.of_user(self._function) if self._has_later_calls else self._marks

    def begin(self, arguments: Any) -> None:
        """This raises if a `File` in the function has changed since the run was submitted."""
        call = self._call
        call.began = time.time()
        is_plain = NUMBERS.issuperset(map(type, arguments))
        is_plain = is_plain and (type(arguments) is tuple or NUMBERS.issuperset(map(type, arguments.kwargs.values())))
        if is_plain and not self._named.has_paths and self._context.attempt == 1:
            return
        call.stamps = self._stamps | local_files.take_stamps()
        self._note_uploads(copies.take_origins())
        self._observer.safely(self._look_ahead, arguments)
        with callers.not_looking():
            for origin in self._stamps if len(self._stamps) <= names.FEW else ():
                local_files.check(origin, self._stamps[origin])

    def _look_ahead(self, arguments: Any) -> None:
        if self._context.attempt > 1:
            self._recall_earlier_attempts()
        found = names.in_arguments(arguments)
        for how, paths in (sightings.IN_ARGUMENTS, found.in_data), (sightings.IN_CODE, found.in_code):
            for path in paths:
                self._observer.name(how, path)
        self._named.add(*found.classes)
        self._named.note(self._has_unseen_code or not self._usual_record)

    def _recall_earlier_attempts(self) -> None:
        for _, sighting in trails.Reader(self._attempts_path()).news():
            if sighting.how != trails.OTHER_TRAIL:
                self._call.add(sighting._replace(is_lasting=False))
            elif sighting.name != self._children.path:  # A worker that was killed has not taken these in.
                for _, each in trails.Reader(sighting.name).news():
                    self._take(each._replace(is_lasting=False))

    def require(self, check: Callable[[], None]) -> None:
        """If this raises, the call's result is kept, but is not reused."""
        self._observer.safely(check)

    def finish(self, value: object, pickled: Sequence[bytes]) -> Sequence[bytes]:
        """The pieces of a result's pickle, followed by the call's record."""
        if time.time() > self._lasting.next_check:
            self._observer.safely(self._check_lasting_files)
        may_have_children = self._has_children or "subprocess" in sys.modules
        if (
            type(value) in NUMBERS
            and self._usual_record
            and not (self._call.sightings or self._attempts or may_have_children)
        ):
            return (pickled[0] + self._usual_record,)
        if self._is_in_child:  # It has returned into the worker, which ends it.
            return pickled
        if self._needless:
            self._needless.remove()
        self._needless = self._attempts
        return (*pickled, self._end(value))

    def abandon(self) -> None:
        """The call has raised. What it has left in the worker still counts for later calls."""
        if not self._is_in_child:
            self._end(None)

    def close(self) -> None:
        for trail in filter(None, (self._children, self._needless)):
            trail.remove()

    def _take(self, sighting: Sighting, caller: Caller | None = None) -> None:
        if self._is_in_child:
            trails.append(self._children.path, [sighting])
            return
        resolved = [sighting]
        if sighting.how not in sightings.USES:  # A later attempt may have other variables.
            resolved = [Sighting(*each, sighting.is_lasting) for each in self._entries.for_sighting(sighting)]
        new = [each for each in resolved if each not in self._call.sightings]
        for each in new:
            self._call.add(each, caller if self._has_later_calls else None)
        if self._attempts and new:
            trails.append(self._attempts.path, new)

    def _become_child(self) -> None:
        self._is_in_child, self._observer.first_uses = True, None
        self._observer.forget()

    def _expect_children(self) -> None:
        self._has_children = True

    def _hear_of_context(self, what: str) -> None:
        if what not in self._call.asked_for:
            self._call.asked_for.add(what)
            self._observer.safely(self._use_context, what)

    def _use_context(self, what: str) -> None:
        if what == "index":
            self._take(Sighting(records.INDEX, str(self._context.position)))
        else:
            self._call.own_folder = self._layout.call_dir(self._context.position)
            self._attempts = trails.Reader(self._attempts_path())
            earlier = [
                Sighting(trails.OTHER_TRAIL, self._children.path),
                *(Sighting(*each) for each in self._lasting.in_short),
            ]
            trails.append(self._attempts.path, [*earlier, *self._call.sightings])

    def _attempts_path(self) -> str:
        return f"{self._layout.root}{records.FOLDER}/.call-{self._context.position}.{self._context.rank}"

    def _end(self, value: object, *, is_all_lasting: bool = False) -> bytes:
        self._observer.safely(self._look_back, value)
        call, self._call, self._attempts = self._call, CurrentCall(self._around), None
        self._call.stamps = self._stamps
        self._observer.forget()
        with callers.not_looking():
            try:
                own = self._entries_of(call, is_all_lasting=is_all_lasting)
            except Exception as error:
                own = []
                self._lasting.in_short.append(Entry(records.UNFIT, NOT_WHOLE.format(error)))
        self._usual_record = b"" if is_all_lasting else records.encode(self._lasting.in_short)
        return records.encode([*self._lasting.in_short, *own])

    def _look_back(self, value: object) -> None:
        for is_alive, sighting in self._children.news():
            is_lasting = sighting.is_lasting or self._has_later_calls
            self._take(sighting._replace(is_lasting=is_lasting and is_alive))
        self._has_children |= self._call.has_unseen_code
        self._has_unseen_code = self._call.has_unseen_code = (
            self._call.has_unseen_code or self._observer.has_unseen_code
        )
        if first_uses := self._observer.first_uses:  # This comes before slurmfun itself reads any of those files.
            self._call.note_first_uses(first_uses.take())
        self._observer.first_uses = None
        try:
            if self._function is not None and self._context.position >= 0:
                self._named.look_again()
                self._named.note(self._has_unseen_code)
            for path in names.in_result(value):
                self._observer.name(sightings.IN_RESULT, path)
        finally:
            self._observer.first_uses = first_uses

    def _entries_of(self, call: CurrentCall, *, is_all_lasting: bool) -> list[Entry]:
        """Those that count for this call alone. The others are added to the lasting ones."""
        sources = {origin for path, origin in self._entries.origins.items() if path.endswith(".py")}
        findings = list(call.findings({*sources, str(ownership.script().get("__file__"))}))
        has_inputs = call.has_read or any(each.may_be_kept and each.entries for each in findings)
        if is_kept := has_inputs and not is_all_lasting and self._has_changed_memory(call):
            call.keep_given_files()
        lasting: set[Entry] = set()
        own: set[Entry] = set()
        for each in findings:
            is_lasting = is_all_lasting or each.is_lasting or (is_kept and each.may_be_kept)
            (lasting if is_lasting else own).update(each.entries)
        of_function = self._uploads | self._stamps.keys()
        if (given := of_function | call.uploads | call.stamps.keys()) and self._places_matter(given, own | lasting):
            lasting.update(Entry(records.PLACE, origin) for origin in of_function)
            own.update(Entry(records.PLACE, origin) for origin in given)
        self._lasting.add(lasting, store_apart=not self._usual_record)  # Most calls will have only the first ones.
        own -= self._lasting.all
        if Entry(records.UNFIT, TOO_MANY) in own | lasting and not self._has_warned:
            self._has_warned = True
            self._warn(f"{TOO_MANY}, so its result will not be reused")
        if unfit := sorted(each for each in own if each.kind == records.UNFIT):
            return unfit[:1]
        personal = [each for each in own if each.kind == records.INDEX]
        return [*self._entries.in_short(sorted(own.difference(personal))), *personal, *self._own_files(call)]

    def _places_matter(self, given: set[str], entries: set[Entry]) -> bool:
        """Whether the call may have made a path from that of a `File`, which is absolute: another's, or any other."""
        stems = {os.path.basename(origin).partition(".")[0] for origin in given}
        paths = (each.name for each in (*entries, *self._lasting.all) if each.kind in records.PATHS)
        return len(stems) < len(given) or any(map(os.path.isabs, paths))

    def _own_files(self, call: CurrentCall) -> list[Entry]:
        if not os.path.isdir(call.own_folder):
            return []
        is_complete = call.has_written if self._context.size > 1 else os.path.isfile
        try:
            return list(self._entries.for_own_folder(call.own_folder, is_complete))
        except UnfitError as error:
            self._warn(f"{error}, so its result will not be reused")
            return [Entry(records.UNFIT, str(error))]

    def _has_changed_memory(self, call: CurrentCall) -> bool:
        """What was read to fill a cache is lasting anyway, so that change spares the rest of what was read."""
        if not self._has_later_calls:
            return False
        earlier, self._marks = self._marks, memory.of_user(self._function)
        if call.has_filled_a_cache:
            return self._marks.outside_caches != earlier.outside_caches
        return self._marks != earlier

    def _check_lasting_files(self) -> None:
        for name in self._lasting.changed_files():
            self._take(Sighting(records.UNFIT, f"{name} changed while the call was running", is_lasting=True))
