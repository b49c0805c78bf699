"""What slurmfun's modules get in place of `threading` and `queue`: the same things, made of the clock's strands."""

import queue
from collections import deque
from types import SimpleNamespace

from world.clock import Signal

clock = None  # That of the world that is open.


class Thread:
    def __init__(self, target, args=(), name="thread", daemon=False):
        self.name, self.daemon = name, daemon
        self._work = lambda: target(*args)
        self._is_running = False

    def start(self):
        def work():
            clock.strand.thread = self
            try:
                self._work()
            finally:
                self._is_running, self._work = False, None

        self._is_running = True
        clock.process.start(work)

    def is_alive(self):
        return self._is_running


_LOOP_THREAD = Thread(None, name="slurmfun-loop")


def current_thread():
    return clock.strand.thread or clock.strand if clock.strand else _LOOP_THREAD


def _timer(seconds, function, args=()):
    return Thread(lambda: clock.sleep(seconds) or function(*args))


class Event:
    def __init__(self):
        self._is_set, self._signal = False, Signal(clock)

    def set(self):
        self._is_set = True
        self._signal.announce()

    def clear(self):
        self._is_set = False

    def is_set(self):
        return self._is_set

    def wait(self, timeout=None):
        return self._signal.until(self.is_set, timeout)


class Lock:
    def __init__(self):
        self._owner, self._depth, self._signal = None, 0, Signal(clock)

    def _is_free(self):
        return not self._depth

    def acquire(self, blocking=True):
        if self._depth and not self._signal.until(self._is_free, None if blocking else 0):
            return False
        self._owner, self._depth = current_thread(), self._depth + 1
        return True

    def release(self, *_):
        self._depth -= 1
        self._signal.announce()

    __enter__, __exit__ = acquire, release


class RLock(Lock):
    def _is_free(self):
        return not self._depth or self._owner is current_thread()


class Condition:
    """Strands take turns only where they wait, so this needs no lock."""

    def __init__(self):
        self._notices, self._signal = 0, Signal(clock)

    def acquire(self, *_):
        pass

    release = __enter__ = __exit__ = acquire

    def wait(self, timeout=None):
        before = self._notices
        return self._signal.until(lambda: self._notices > before, timeout)

    def notify_all(self):
        self._notices += 1
        self._signal.announce()


class Local:
    def __init__(self):
        vars(self)["values"] = {}

    def __getattr__(self, name):
        if (key := (current_thread(), name)) not in self.values:
            raise AttributeError(name)
        return self.values[key]

    def __setattr__(self, name, value):
        self.values[current_thread(), name] = value


class SimpleQueue:
    def __init__(self):
        self._items, self._signal = deque(), Signal(clock)

    def put(self, item):
        self._items.append(item)
        self._signal.announce()

    def get(self, timeout=None):
        if not self._signal.until(lambda: self._items, timeout):
            raise queue.Empty
        return self._items.popleft()


THREADING = SimpleNamespace(
    Thread=Thread,
    Timer=_timer,
    Event=Event,
    Lock=Lock,
    RLock=RLock,
    Condition=Condition,
    local=Local,
    current_thread=current_thread,
)
QUEUE = SimpleNamespace(SimpleQueue=SimpleQueue, Empty=queue.Empty)
