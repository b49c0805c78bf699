"""The far end of a `Link`: the helper's functions are called in this process, and commands go to the model of Slurm."""

import asyncio
import marshal
import os
import sys
import zlib

from slurmfun._site import processes
from slurmfun._site.channel import UnreachableError
from slurmfun._site.link import Host
from world.clock import Step


class Connection:
    """As with the real helper, a request that has been sent is carried out even if nobody waits for it any more."""

    def __init__(self, world, process):
        process.check_link()
        self._world, self._process = world, process
        self._replies = {}
        self.closed = False
        self.host = Host(os.path.expanduser("~"), 0, dict(os.environ))
        process.connections.append(self)

    async def request(self, function, calls):
        world, process = self._world, self._process
        process.count_request()
        process.check_link()
        if self.closed:
            raise UnreachableError("the connection dropped")
        reply = process.loop.create_future()
        self._replies[reply] = None
        process.requests_under_way += 1
        if function is processes.run:
            answer = Step(world.slurm.start_strand, (lambda: self._answer(reply, self._run, calls),))
        else:
            answer = Step(self._answer_in_process, (reply, function, marshal.loads(marshal.dumps(calls))))
        world.clock.at(world.clock.now + world.latency() + world.delay_request(function.__name__, calls), answer)
        try:
            return await reply
        finally:
            del self._replies[reply]

    def _answer_in_process(self, reply, function, calls):
        self._world.clock.enter(self._process)  # A lease names the process that holds it.
        self._answer(reply, lambda *arguments: self._use_disk(function, arguments), calls)

    def _use_disk(self, function, arguments):
        assert function.__module__ != processes.__name__, "the model has no local jobs"
        for hook in self._world.before_disk:
            hook(self._process, function.__name__, arguments)
        return function(*arguments)

    def _run(self, argv, environment, cwd, timeout, stop_at):
        if argv[0] == "/bin/bash":  # Over SSH, slurmfun asks which Python the cluster has.
            code, out, err = 0, "slurmfun found Python {}.{}".format(*sys.version_info), ""
        else:
            code, out, err = self._world.slurm.answer(argv, environment, cwd)
        return code, zlib.compress(out.encode(), 0), err.encode()

    def _answer(self, reply, function, calls):
        try:
            results = marshal.loads(marshal.dumps([function(*arguments) for arguments in calls]))
        except OSError as error:
            if not reply.done():
                reply.set_exception(OSError(error.errno, error.strerror or str(error), error.filename))
        else:
            if not reply.done():
                reply.set_result(results)
        finally:
            self._process.requests_under_way -= 1

    def close(self):
        self.closed = True
        for reply in self._replies:
            if not reply.done():
                reply.set_exception(
                    UnreachableError("the connection dropped") if self._process.is_alive else asyncio.CancelledError()
                )
