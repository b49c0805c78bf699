"""Failing a call that reads a variable which it has from the wrong process.

A job inherits the variables of whoever submits it, and after `attach` that is not who asked for the call. The right
values may be secrets, and were never stored, so the call cannot be given them.
"""

from __future__ import annotations

import os

from slurmfun._worker.dependencies import callers, variable_hook
from slurmfun._worker.process import Refusal


def refuse(foreign: list[str]) -> None:
    given = {name: os.environ.get(name) for name in foreign}

    def check(name: str, value: str | None) -> None:
        if (
            name in given
            and value == given[name]
            and not callers.is_slurmfun()
            and callers.find().who is callers.Who.USER
        ):
            raise Refusal(
                f"the call reads the variable {name}, and its job was submitted by a process in which that differs "
                "from what it was when the call was made. Resubmit the call from a process with the right value, or "
                "give that with env=, which is stored with the run."
            )

    variable_hook.install(check, lambda: None)
