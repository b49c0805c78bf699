"""The `slurmfun` command, in a process of the world. It is used as the `cli` of `tests/slurm` is."""

import io
import json
import logging
import sys
from types import SimpleNamespace

from slurmfun import _cli


class _Output(io.StringIO):
    encoding = "utf-8"


class Command:
    def __init__(self, world):
        self._world = world

    def run(self, *words, code=0):
        """Gives its `stdout` and its `stderr`."""
        out, err, logger = _Output(), _Output(), logging.getLogger("slurmfun")
        handlers, ended_with = logger.handlers.copy(), None
        with self._world.script(SLURMFUN_WORKDIR=str(self._world.workdir)) as process:
            sys.argv, sys.stdout, sys.stderr = ["slurmfun", *map(str, words)], out, err
            process.has_handlers = True
            try:
                _cli.main()
            except SystemExit as exit:
                ended_with = exit.code
            finally:
                logger.handlers = handlers
        assert ended_with == code, out.getvalue() + err.getvalue()
        return SimpleNamespace(stdout=out.getvalue(), stderr=err.getvalue())

    def __call__(self, *words, code=0):
        return self.run(*words, code=code).stdout

    def json(self, *words, code=0):
        return json.loads(self(*words, "--json", code=code))

    def error(self, *words):
        done = self.run(*words, code=2)
        assert (done.stdout, done.stderr.count("\n")) == ("", 1), done.stderr
        return done.stderr
