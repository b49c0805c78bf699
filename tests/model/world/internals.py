"""All that the model knows of the inside of a driver. What it knows of a worker's inside is in `worker.py`."""

import functools
import importlib
import inspect
import math
import os
import pkgutil
import queue
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import slurmfun
from slurmfun import _loop
from slurmfun._api.executor import cluster_executor, executor_run
from slurmfun._display import screen
from slurmfun._jobs import site
from slurmfun._modules import import_hook, ownership
from slurmfun._provision import bundle
from slurmfun._site import files
from slurmfun._site.link import Link
from slurmfun._worker import context
from slurmfun._workspace import coordinator, shutdown, workspace
from world import threads
from world.link import Connection

GROUPS_IN_A_RUN = executor_run, "_GROUPS_IF_NOT_KEPT"

_PACKAGES = ("_api", "_jobs", "_run", "_workspace", "_worker")
_REAL_MONOTONIC = time.monotonic
_EMPTY_BUNDLE = b"00000000"  # It has only the checksum with which a bundle ends.


def _take_for_a_library():
    """Otherwise the state of the world would travel with a function, as that of the user's modules does."""
    installed_in, folder = ownership._installed_in, os.path.dirname(os.path.dirname(__file__))
    ownership._installed_in = lambda root: installed_in(root) | {"world"} if root == folder else installed_in(root)
    ownership.is_users_at.cache_clear()


_take_for_a_library()


@functools.cache
def _modules():
    for package in _PACKAGES:
        for found in pkgutil.walk_packages([f"{slurmfun.__path__[0]}/{package}"], f"slurmfun.{package}."):
            importlib.import_module(found.name)
    prefixes = tuple(f"slurmfun.{name}" for name in (*_PACKAGES, "_loop"))
    return [module for name, module in sys.modules.items() if name.startswith(prefixes)]


@functools.cache
def _methods_that_hold_the_clock():
    """Those that have the real `time.monotonic` as a default, with their defaults."""
    classes = [each for module in _modules() for each in vars(module).values() if isinstance(each, type)]
    methods = {each: each.__defaults__ for cls in classes for each in vars(cls).values() if inspect.isfunction(each)}
    return {method: given for method, given in methods.items() if any(each is _REAL_MONOTONIC for each in given or ())}


def places_of(value):
    """Each module that has this object as a global, with the name that it has there."""
    return [(module, name) for module in _modules() for name, each in vars(module).items() if each is value]


@functools.cache
def _own_globals():
    """What each process has for itself: the places that hold it, and a function that makes it for a new process."""

    def everywhere(value):
        return [(vars(module), name) for module, name in places_of(value)]

    return [
        ([(vars(_loop), "_loop")], lambda process: process.loop),
        (everywhere(site.sites), lambda _: weakref.WeakSet()),
        (everywhere(site._shared), lambda _: {}),
        (everywhere(site._local_link), lambda _: []),
        (everywhere(workspace.current()), lambda _: workspace.Workspace()),
        (everywhere(coordinator._at_work), lambda _: OrderedSet()),
        (everywhere(cluster_executor._busy), lambda _: {}),
        ([(vars(context), "active")], lambda _: None),
        ([(vars(import_hook), "conditions_for")], lambda _: import_hook.conditions_for),
    ]


class Globals:
    """The values that a process has in the globals which the real one has only once."""

    def __init__(self, process, environment):
        """With no process, these are the values of the real one. With no environment, the real one is shared."""
        environment = os.environ._data if environment is None else environment
        self._places = [(vars(sys), name) for name in ("argv", "stdout", "stderr", "breakpointhook")]
        self._places.append((sys.modules, "__main__"))
        self._values = [owner[name] for owner, name in self._places]
        self._places += [(vars(os.environ), "_data"), (vars(os.environb), "_data")]
        self._values += [environment] * 2
        for places, make in _own_globals():
            self._places += places
            self._values += [make(process) if process else places[0][0][places[0][1]]] * len(places)

    def take_place_of(self, other):
        other._values = [owner[name] for owner, name in self._places]
        for (owner, name), value in zip(self._places, self._values, strict=True):
            owner[name] = value


class OrderedSet(set):
    """A plain set gives its objects in the order of their addresses, which would differ between two runs of a seed."""

    def __init__(self, items=()):
        self._order = dict.fromkeys(items)
        super().__init__(self._order)

    def add(self, item):
        self._order[item] = None
        super().add(item)

    def discard(self, item):
        self._order.pop(item, None)
        super().discard(item)

    def __iter__(self):
        if len(self._order) != len(self) or not self.issuperset(self._order):  # Another method has changed it.
            self._order = dict.fromkeys([*filter(self.__contains__, self._order), *super().__iter__()])
        return iter(list(self._order))


@functools.cache
def _constant_replacements():
    return [
        *((module, name, threads.THREADING) for module, name in places_of(threading)),
        *((module, name, threads.QUEUE) for module, name in places_of(queue)),
        *((module, "set", OrderedSet) for module in _modules() if "._worker" not in module.__name__),
        (sys.modules["_weakrefset"], "set", OrderedSet),
        (_loop, "INTERRUPT_SECONDS", math.inf),
        (screen, "_show", lambda source: None),  # Nothing is drawn, since that takes a real thread.
        (bundle, "build", lambda: _EMPTY_BUNDLE),
    ]


def replacements(world):
    clock, write = world.clock, files.write

    async def connect(link):
        connection = Connection(world, clock.process)
        link.host = connection.host
        return connection

    @functools.wraps(write)
    def write_at_virtual_time(root, path, *arguments):
        write(root, path, *arguments)
        os.utime(path, (clock.time(), clock.time()))

    def ages(directory, paths):
        """The real one makes a file to read the disk's clock from, which here is the same as ours."""
        return [clock.time() - written for written in map(files._written_at, paths) if written is not None]

    return [
        (files, "ages", ages),
        *_constant_replacements(),
        *(
            (method, "__defaults__", tuple(time.monotonic if each is _REAL_MONOTONIC else each for each in defaults))
            for method, defaults in _methods_that_hold_the_clock().items()
        ),
        (Link, "_open", connect),
        (shutdown, "ended_by_ctrl_c", lambda: clock.process.is_interrupted),
        (files, "write", write_at_virtual_time),
        (files, "socket", SimpleNamespace(gethostname=lambda: clock.process.host)),
        (cluster_executor, "INTERRUPT_SECONDS", max(cluster_executor.INTERRUPT_SECONDS, world.shortest_pause)),
    ]


def run_exit_handlers():
    for handler in reversed(shutdown._handlers):
        handler()
