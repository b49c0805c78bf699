"""Every error that slurmfun raises in its own name."""

from typing import Any

RELAUNCH_ADVICE = (
    "the call has tried to start its script again, as PyTorch Lightning does to add processes, and that cannot work in "
    'a job. Let Slurm start the processes instead, with launch="srun" and ntasks_per_node=.'
)


class SlurmfunError(Exception):
    """The base of slurmfun's own errors. A call's exception keeps its own type instead."""

    def __init_subclass__(cls) -> None:
        # Tracebacks and stored results then name the class as users import it.
        if cls.__module__ == __name__:
            cls.__module__ = "slurmfun"


SlurmfunError.__module__ = "slurmfun"


class OptionError(SlurmfunError, ValueError):
    """An option or input is wrong. Nothing was submitted."""


class SerializationError(SlurmfunError):
    """A function, argument or result could not be pickled, or could not be loaded here."""


class SubmitError(SlurmfunError):
    """Slurm refused the jobs, or the run could not be stored."""


class ConnectError(SlurmfunError):
    """The cluster could not be reached."""


class RunNotFoundError(SlurmfunError):
    """No run has that name or id."""


class RunExistsError(SlurmfunError):
    """An unfinished run already has that name."""


class WaitTimeoutError(SlurmfunError, TimeoutError):
    """A wait ran out of time. The work goes on."""


class RemoteError(SlurmfunError):
    """A call raised something that cannot, or must not, be raised here as itself."""

    def __init__(self, type_name: str, text: str = "", traceback: str = "") -> None:
        super().__init__(type_name, text, traceback)
        self.type_name = type_name
        self.text = text
        self.traceback = traceback

    def __str__(self) -> str:
        return f"{self.type_name}: {self.text}" if self.text else self.type_name


class RemoteTraceback(Exception):
    """The cause of a call's exception, which shows where in the job it was raised."""

    __module__ = "slurmfun"


class JobError(SlurmfunError):
    """A job ended without giving its call a result. `job` is its `Job`, or None if the call never had one."""

    def __init__(self, message: str, job: Any = None, log_tail: str = "") -> None:
        super().__init__(message)
        self.job = job
        self.log_tail = log_tail

    def __reduce__(self) -> tuple[object, ...]:
        # A Job is a live handle: it stays behind when the error leaves a nested map.
        return type(self), self.args, {**vars(self), "job": None}


class OutOfMemoryError(JobError):
    """The job, or the call's slot, was killed for using more memory than it was given."""


class TimeLimitError(JobError):
    """The job reached its time limit, or the call its `time_per_call`."""


class NodeFailureError(JobError):
    """The job's node failed."""


class PreemptedError(JobError):
    """The job was preempted, and Slurm did not requeue it."""


class JobCancelledError(JobError):
    """The call or its job was cancelled."""


class CrashError(JobError):
    """The process died of a signal, or exited, in the middle of the call."""


class SetupError(JobError):
    """The function never started."""


class DependencyError(SlurmfunError):
    """Something that the call needs has failed, was cancelled or has been deleted. Its error is the cause."""
