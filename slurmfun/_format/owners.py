"""What tells a job from another that has the same id.

Slurm gives an id out again when its ids wrap around, and when slurmctld has lost its state. A script that is run again
then gets the same ids, under the same name. So neither an id nor a name says whose a job is.

A job that slurmfun has laid out is known by the paths of its batch script and of its log, which are in a folder with a
random name. Either is enough, since a site's wrapper around sbatch may replace the script. Only the ends of the paths
count, since a work directory may be moved. Any other job is known by when it was submitted: a job that takes over its
id can only be submitted after it has gone. That also serves for accounting, which has no paths.
"""

import posixpath
from typing import NamedTuple

from slurmfun._format.layout import Layout

_CLOCK_SKEW = 300  # Slurm's authentication fails if the clocks of two machines differ by more seconds than this.


class Owner(NamedTuple):
    """What is known of the job, or the array, that somebody means by an id. Times are on the controller's clock."""

    paths: tuple[str, ...] = ()  # The path of its script or of its log has one of these in it.
    earliest: float = 0  # It was first submitted between these two times.
    latest: float | None = None
    script: str = ""  # The script that the queue has shown for it.

    def since(self, time: float) -> "Owner":
        """The same owner, for a job that did not exist before this time on the login node's clock."""
        return self._replace(earliest=time - _CLOCK_SKEW)

    def until(self, time: float) -> "Owner":
        """The same owner, for a job that existed by this time on the login node's clock."""
        return self._replace(latest=time + _CLOCK_SKEW)

    def may_date_from(self, time: float) -> bool:
        """Whether a job that was first submitted at this time is old enough to be this one."""
        return self.latest is None or time <= self.latest


def of_submission(run: str, submission: int) -> Owner:
    """The owner of one array of the run with this id."""
    layout = Layout(f"/{run}")
    return Owner((layout.script(submission), f"{layout.logs(submission)}/"))


def of_script(script: str) -> Owner:
    """The owner of the array that a run has submitted with the batch script at this path."""
    run, _, name = script.split("/")[-3:]
    return of_submission(run, int(name.removesuffix(".sh")))


def of_folder(folder: str) -> Owner:
    """The owner of the jobs whose script and logs are in this folder, which has a random name."""
    return Owner((f"/{posixpath.basename(folder)}/",))
