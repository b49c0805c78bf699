"""One map under test: its plan, and the drivers that take it to its end, one after another."""

import json
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

from _private_cluster import PrivateCluster

from soaks import checks, driver, processes
from soaks.disk import Disk

_HANG_SECONDS = 180
_LEAVING_SECONDS = 60
_UNATTENDED_SECONDS = 60  # After this, a driver comes back, whether or not the follow-up jobs are done.
_KILLS_EACH = 3  # Or the next kill would always come to the rescue of a driver that hangs.


class Map:
    def __init__(self, cluster: PrivateCluster, directory: Path, number: int, chance: random.Random) -> None:
        self.over_ssh, packed = bool(number & 1), bool(number & 2)
        self.has_stages = number % 3 == 2  # Then it is unattended too, and its first driver leaves at once.
        self.name = f"{number}-{'ssh' if self.over_ssh else 'login'}-{'packed' if packed else 'jobs'}"
        has_slots = packed and bool(number & 4 or number == 2)
        self.name += "-slots" * has_slots + "-stages" * self.has_stages
        self.calls = chance.randint(40, 120) if packed else chance.randint(3, 12)
        self._cluster, self._directory = cluster, directory / self.name
        self._driver: subprocess.Popen[bytes] | None = None
        self._kills_left = _KILLS_EACH
        self._abandoned = False
        self.was_folded = False

        width = {"workers": chance.randint(2, 4)} if packed else {"max_running": chance.choice([None, 3])}
        width |= (
            {"workers": chance.randint(1, 2), "nodes": chance.randint(1, 2), "cpus": 2, "slots": 2} if has_slots else {}
        )
        plan = {
            "calls": self.calls,
            "has_stages": self.has_stages,
            "seconds": chance.uniform(0.05, 0.4) if packed else chance.uniform(1, 5),
            "cluster": {"host": cluster.host, "ssh": cluster.ssh, "python": sys.executable} if self.over_ssh else {},
            "options": {"retries": chance.choice([0, 1, 3]), "poll_interval": chance.choice([None, 1]), **width},
        }
        (self._directory / "records").mkdir(parents=True)
        (self._directory / "plan.json").write_text(json.dumps(plan))
        self.disk = Disk(self._directory)

    def see_through(self) -> list[str]:
        """Drive the map to its end, and say what is wrong."""
        try:
            complaints = self._drive_to_the_end()
            self.disk.calm_down()
            if complaints:
                return complaints
            jobs = checks.no_job_left(self._cluster, self._directory, _LEAVING_SECONDS)
            self.was_folded = any(self.disk.workdir.glob("*/archives/*.zip"))
            harmed, hidden = self.disk.harmed_jobs, self.disk.hidden_jobs
            return [*jobs, *checks.calls(self._directory, self.calls, 1 + self.has_stages, harmed, hidden)]
        finally:
            self.disk.unmount()

    def _drive_to_the_end(self) -> list[str]:
        passing = [-signal.SIGKILL, driver.DISK_WAS_FULL, *[driver.COULD_NOT_CONNECT] * self.over_ssh]
        if self.has_stages and self._drive("leave") == 0:
            list(checks.no_job_left(self._cluster, self._directory, _UNATTENDED_SECONDS))
        started = time.time()
        while (code := self._drive()) in passing and not self._abandoned:
            if code != -signal.SIGKILL and self._is_stuck(since=started):
                break
        if code is None:
            return [f"it hangs: nothing has run for {_HANG_SECONDS} s; driver.log ends with the driver's stacks"]
        return [f"its driver exited with {code}; see driver.log"] if code else []

    def kill_driver(self) -> bool:
        if not self._kills_left or not self._driver or self._driver.poll() is not None:
            return False
        self._kills_left -= 1
        self._driver.kill()
        return True

    def abandon(self) -> None:
        self._abandoned = True

    def _drive(self, *arguments: str) -> int | None:
        """The exit code of one driver, or None if it hung."""
        environment = self._cluster.environment(self._directory) | {processes.OF_A_DRIVER: self.name}
        command, started = [sys.executable, "-m", "soaks.driver", str(self._directory), *arguments], time.time()
        with (self._directory / "driver.log").open("ab") as log:
            self._driver = process = subprocess.Popen(
                command, cwd=self._directory, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        while process.poll() is None:
            time.sleep(0.2)
            if self._abandoned or self._is_stuck(since=started):
                process.send_signal(driver.DUMP_STACKS)
                time.sleep(1)
                process.kill()
                process.wait()
                return None
        return process.returncode

    def _is_stuck(self, since: float) -> bool:
        began = [path.stat().st_mtime for path in (self._directory / "records").iterdir()]
        return time.time() > max([since, *began]) + _HANG_SECONDS
