"""Asks the user for a password or a one-time code while asyncssh logs in."""

import asyncio
import getpass
import os
import sys
from collections.abc import Sequence

import asyncssh

from slurmfun._log import printable


class Prompter(asyncssh.SSHClient):
    """Asks for a password or a one-time code, if anybody is there to answer."""

    def __init__(self, who: str, passwords: dict[str, str], max_tries: int, deadline: asyncio.Timeout) -> None:
        self._who = who
        self._passwords = passwords  # Kept in memory, so that reconnecting need not ask again.
        self._max_tries = max_tries
        self._deadline = deadline
        self._tries = 0

    async def password_auth_requested(self) -> str | None:
        return await self._ask(f"{self._who}'s password: ", remember=True) if self._may_try() else None

    def kbdint_auth_requested(self) -> str | None:
        return "" if self._may_try() else None

    async def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> list[str] | None:
        heading = "".join(f"{line}\n" for line in (name, instructions) if line)
        return [
            await self._ask(f"{heading}({self._who}) {prompt}", remember=prompt.strip().lower() == "password:")
            for prompt, _ in prompts
        ]

    def _may_try(self) -> bool:
        self._tries += 1
        return self._tries <= self._max_tries and ("ipykernel" in sys.modules or os.isatty(0))

    async def _ask(self, prompt: str, *, remember: bool) -> str:
        if self._tries == 1 and prompt in self._passwords:
            return self._passwords[prompt]
        if not self._deadline.expired():
            self._deadline.reschedule(None)  # ConnectTimeout does not limit the time for typing.
        try:
            answer = await asyncio.to_thread(getpass.getpass, printable(prompt))
        except (EOFError, RuntimeError):  # A notebook takes input only while a cell runs.
            raise asyncssh.PermissionDenied(f"nobody answered {prompt!r}") from None
        if remember:
            self._passwords[prompt] = answer
        return answer
