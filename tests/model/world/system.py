"""What the standard library says about time, chance and processes, while a world is open."""

import asyncio
import concurrent.futures._base
import functools
import logging
import os
import random
import shutil
import sys
import time

import tenacity.wait

from world import threads
from world.clock import Killed
from world.process import FIRST_PID

_COMMANDS = ("sbatch", "squeue", "sacct", "scancel", "scontrol")


def replacements(world):
    """For each thing to replace: its owner, its name, and what takes its place."""
    clock, chance = world.clock, random.Random(f"system {world.seed}")
    gmtime, which = time.gmtime, shutil.which

    @functools.cache
    def chance_of(file):
        return random.Random(f"{os.path.basename(file)} {world.seed}")

    def random_bytes(count):
        """Each file has its own series, so that what one caches from an earlier world changes nothing for the rest."""
        return chance_of(sys._getframe(1).f_code.co_filename).randbytes(count)

    def kill(pid, number):
        assert pid >= FIRST_PID, "nothing in the model may signal a real process"
        process = world.processes[pid - FIRST_PID]
        if not (process.is_alive or process.requests_under_way):  # Its helper finishes what it has begun.
            raise ProcessLookupError
        if number:
            process.end(signal=int(number))
        if number and process is clock.process:
            raise Killed

    def exit_now(code):
        clock.process.end(code=code)
        raise Killed

    def find_command(name, *arguments, **keywords):
        if name not in _COMMANDS:
            return which(name, *arguments, **keywords)
        return f"/usr/bin/{name}" if world.slurm.nodes_have_sbatch or not clock.process.job else None

    return [
        (time, "monotonic", lambda: clock.now),
        (time, "time", clock.time),
        (time, "sleep", clock.sleep),
        (time, "gmtime", lambda seconds=None: gmtime(clock.time() if seconds is None else seconds)),
        (asyncio, "run", world.run_async),
        (os, "urandom", random_bytes),
        (tenacity.wait, "random", chance),
        (os, "getpid", lambda: clock.process.pid),
        (os, "kill", kill),
        (os, "_exit", exit_now),
        (os, "fsync", lambda descriptor: None),
        # Each process has variables of its own, which must not reach the real environment.
        (os, "putenv", lambda name, value: None),
        (os, "unsetenv", lambda name: None),
        (shutil, "which", find_command),
        (logging, "basicConfig", lambda **_: None),
        (concurrent.futures._base, "threading", threads.THREADING),
        (threads, "clock", clock),
    ]
