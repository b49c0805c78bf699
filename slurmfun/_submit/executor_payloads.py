"""The calls of an executor, each of which has a function of its own.

The run's file of functions starts with the executor's initializer, if only to say that there is none. The states of
the script and the functions follow as they come, each of them once.
"""

import functools
import hashlib
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from slurmfun._errors import SerializationError
from slurmfun._format.arguments import FUNCTION_OFFSETS, OFFSET
from slurmfun._format.layout import RELATIVE, Files
from slurmfun._program import values
from slurmfun._program.executor_map import Constant
from slurmfun._program.file_sets import Upload
from slurmfun._program.inputs import Handle, Input
from slurmfun._program.local_files import Route, digest_of
from slurmfun._program.pickling import unpicklable
from slurmfun._program.pickling.function_packing import Initialized
from slurmfun._program.pickling.packing import can_pickle
from slurmfun._program.sending import Sender
from slurmfun._program.surroundings.script_state import StatePickler
from slurmfun._program.values import Arguments, Table
from slurmfun._submit.argument_records import ArgumentPiece, RecordWriter, identify


class Pickled(NamedTuple):
    state: bytes
    function: bytes
    table: Table
    code: set[CodeType]
    inputs: dict[Input, Handle]
    files: dict[str, Upload]
    imported: set[str]
    searched: bytes

    def digest(self) -> str:
        """It is that of the pickle, apart from the random keys in it.

        Equal contents would not do for an initializer, since later functions name its objects by their places there.
        """
        data, keys = self.function, [key.encode() for key in list(values.by_key)]
        for number, key in enumerate(sorted((key for key in keys if key in data), key=data.find)):
            data = data.replace(key, b"%d" % number)
        return hashlib.sha256(data).hexdigest()[:16]


class Payload(NamedTuple):
    start: Pickled  # This has the initializer.
    function: Pickled
    arguments: list[ArgumentPiece]
    inputs: dict[Input, Handle]  # All that the call needs.
    files: dict[str, Upload]  # Those to upload for it.
    imported: set[str]


class PayloadPickler:
    """Pickles each call as it is submitted, so that a bad one fails alone and later changes cannot reach it."""

    def __init__(self, initializer: FunctionType | None, route: Route) -> None:
        self._route = route
        self._initializer = initializer
        self._start: Pickled | None = None
        self._initialized: Initialized | None = None
        self._states = StatePickler()
        self._pickles: dict[bytes, bytes] = {}  # Equal ones take memory only once.
        self._pieces: dict[bytes, ArgumentPiece] = {}  # So do large pieces of arguments, which are here by digest.

    def start_group(self) -> None:
        """Let go of what was kept for the calls that have now been sent."""
        self._pickles.clear()
        self._pieces.clear()

    def pack(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Payload:
        """Another call may have the same file with other neighbours, so files that have some get marks of their own.

        With new marks in the function, a worker loads that again and loses what it has cached. So the function's files
        get some only if the call has a namesake of one, which it may look for from there.
        """
        payload, sender = self._pack(fn, args, kwargs, None)
        shared = [name for name, each in payload.files.items() if len(each) > 1 and name not in payload.start.files]
        if not shared:
            return payload
        scope = digest_of(shared)
        return self._pack(fn, args, kwargs, (scope if sender.has_namesake_files() else "", scope))[0]

    def _pack(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], scopes: tuple[str, str] | None
    ) -> tuple[Payload, Sender]:
        """As in `map`, the classes that the arguments name go with the function, and share its globals."""
        start = self._start = self._start or self._pack_initializer()
        sent: tuple[Sender | None, dict[frozenset[str], Pickled]]
        sent = fn.sent if isinstance(fn, Constant) and hasattr(fn, "sent") and not scopes else (None, {})
        sender, known = sent
        sender = sender or Sender(fn, initialized=self._initialized, route=self._route, scopes=scopes or ("", ""))
        try:
            sender.restart()
            arguments = list(map(self._copy, sender.pack_arguments(Arguments.of(args, kwargs) if kwargs else args)))
            sender.mentions.add(each.data for each in arguments[:1])
            mentioned = sender.mentions.modules | sender.mentions.variables
            keys = frozenset((*sender.named_by_arguments.values(), *sender.imported, *mentioned))
            if keys not in known or sender.draws:  # A second call must not get the same generator.
                known[keys] = self._pack_function(sender)
        except SerializationError:
            raise
        except Exception as error:
            if argument := unpicklable.argument_in(Arguments.of(args, kwargs)):
                raise SerializationError(f"{argument} cannot be pickled: {error}") from error
            raise unpicklable.refusal(fn, error) from error
        if isinstance(fn, Constant) and not scopes:
            fn.sent = sender, known
        inputs = start.inputs | known[keys].inputs | sender.call_inputs
        files = start.files | sender.files_to_upload()
        return Payload(start, known[keys], arguments, inputs, files, sender.imported), sender

    def _copy(self, data: bytes | memoryview) -> ArgumentPiece:
        if not (digest := identify(data).digest):
            return ArgumentPiece(bytes(data), None)
        return self._pieces.get(digest) or self._pieces.setdefault(digest, ArgumentPiece(bytes(data), digest))

    def _pack_function(self, sender: Sender, calls: int | None = None) -> Pickled:
        state, function = (self._pickles.setdefault(each, each) for each in sender.pack_function(self._states, calls))
        inputs = sender.function_inputs
        return Pickled(state, function, sender.table, sender.code, inputs, {}, sender.imported, sender.searched)

    def _pack_initializer(self) -> Pickled:
        try:
            sender = Sender(None, self._initializer, route=self._route)
            pickled = self._pack_function(sender, calls=0)
        except Exception as error:
            raise SerializationError(f"the initializer, or one of initargs, cannot be pickled: {error}") from error
        pickled = pickled._replace(files=sender.files_to_upload())
        self._initialized = sender.as_initialized() if self._initializer else None
        return pickled


class PayloadWriter:
    """Works out what to add to the files of one run."""

    def __init__(self) -> None:
        self.table: Table = {}
        self._stored_keys: set[str] = set()
        self._offsets: dict[bytes, int] = {}  # For the digest of each pickle in the file of functions.
        self._sizes = dict.fromkeys([RELATIVE.call_functions, RELATIVE.arguments, RELATIVE.argument_index], 0)
        self._records = RecordWriter()
        self._largest_group = 0

    @property
    def growth(self) -> int:
        """The bytes so far, without the largest group's. That may hold data which the next run would need again."""
        return sum(self._sizes.values()) - self._largest_group

    def add(self, payloads: list[Payload]) -> tuple[Files, dict[str, int], set[CodeType], bytes]:
        """The new bytes of each file, where they go, the code of these calls, and what new functions may read."""
        starts, functions, index = self._sizes, bytearray(), bytearray()

        @functools.cache
        def offset_of(pickled: bytes) -> int:
            if (digest := hashlib.sha256(pickled).digest()) not in self._offsets:
                self._offsets[digest] = starts[RELATIVE.call_functions] + len(functions)
                functions.extend(pickled)
            return self._offsets[digest]

        used = {id(each.function): each.function for each in payloads}
        if not starts[RELATIVE.argument_index]:
            index += OFFSET.pack(0)
            used[0] = start = payloads[0].start
            offset_of(start.state)
            offset_of(start.function)
        for payload in payloads:
            offsets = offset_of(payload.function.state), offset_of(payload.function.function)
            index += OFFSET.pack(
                self._records.add([ArgumentPiece(FUNCTION_OFFSETS.pack(*offsets), None), *payload.arguments])
            )
        code: set[CodeType] = set()
        searched: dict[bytes, None] = {}
        for pickled in used.values():
            self.table |= pickled.table
            code |= pickled.code
            if max(offset_of(pickled.state), offset_of(pickled.function)) >= starts[RELATIVE.call_functions]:
                searched[pickled.searched] = None
        files: Files = dict(zip(starts, (functions, self._records.take(), index), strict=True))
        self._largest_group = max(self._largest_group, sum(map(len, files.values())))
        self._sizes = {path: starts[path] + len(data) for path, data in files.items()}
        return files, starts, code, b"\n".join(searched)

    def new_definitions(self) -> Table:
        """Those that have come since the last time. One may have become unpicklable since its call was."""
        new = {key: each for key, each in self.table.items() if key not in self._stored_keys and can_pickle(each)}
        self._stored_keys.update(self.table)
        return new
