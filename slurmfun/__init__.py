"""Run Python functions on a Slurm cluster.

results = list(slurmfun.map(simulate, seeds, mem="4G", time="2h"))
"""

from slurmfun._modules import import_hook as _import_hook

# Names load on first use: every job imports this package, and needs almost none of it.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from slurmfun._api.as_completed import as_completed
    from slurmfun._api.cluster import Cluster
    from slurmfun._api.default import (
        attach,
        attach_async,
        earliest,
        earliest_async,
        estimate,
        estimate_async,
        executor,
        map,
        options,
        runs,
        runs_async,
        sbatch,
        starmap,
        submit,
        sweep,
        wait_for_jobs,
        wait_for_jobs_async,
    )
    from slurmfun._api.job import Job
    from slurmfun._api.run import Call, Run
    from slurmfun._core.run.outcomes import State
    from slurmfun._core.run.summary import JobStats
    from slurmfun._display.report import Report
    from slurmfun._errors import (
        ConnectError,
        CrashError,
        DependencyError,
        JobCancelledError,
        JobError,
        NodeFailureError,
        OptionError,
        OutOfMemoryError,
        PreemptedError,
        RemoteError,
        RunExistsError,
        RunNotFoundError,
        SerializationError,
        SetupError,
        SlurmfunError,
        SubmitError,
        TimeLimitError,
        WaitTimeoutError,
    )
    from slurmfun._jobs.scheduler import Estimate
    from slurmfun._options import Options, Retry, from_drmaa
    from slurmfun._program.local_files import File
    from slurmfun._worker.context import Context, Continue, current

__all__ = [
    "Call",
    "Cluster",
    "ConnectError",
    "Context",
    "Continue",
    "CrashError",
    "DependencyError",
    "Estimate",
    "File",
    "Job",
    "JobCancelledError",
    "JobError",
    "JobStats",
    "NodeFailureError",
    "OptionError",
    "Options",
    "OutOfMemoryError",
    "PreemptedError",
    "RemoteError",
    "Report",
    "Retry",
    "Run",
    "RunExistsError",
    "RunNotFoundError",
    "SerializationError",
    "SetupError",
    "SlurmfunError",
    "State",
    "SubmitError",
    "TimeLimitError",
    "WaitTimeoutError",
    "as_completed",
    "attach",
    "attach_async",
    "current",
    "earliest",
    "earliest_async",
    "estimate",
    "estimate_async",
    "executor",
    "from_drmaa",
    "map",
    "options",
    "runs",
    "runs_async",
    "sbatch",
    "starmap",
    "submit",
    "sweep",
    "wait_for_jobs",
    "wait_for_jobs_async",
]

_HOMES = {
    "Call": "_api.run",
    "Cluster": "_api.cluster",
    "Context": "_worker.context",
    "Continue": "_worker.context",
    "Estimate": "_jobs.scheduler",
    "File": "_program.local_files",
    "Job": "_api.job",
    "JobStats": "_core.run.summary",
    "Options": "_options",
    "RemoteTraceback": "_errors",  # It is not public, but pickle must find it.
    "Report": "_display.report",
    "Retry": "_options",
    "Run": "_api.run",
    "State": "_core.run.outcomes",
    "as_completed": "_api.as_completed",
    "current": "_worker.context",
    "from_drmaa": "_options",
}

_import_hook.install()  # From here on, it is known what the script changes in the user's modules.

if not TYPE_CHECKING:  # Otherwise a type checker would accept any name.

    def __getattr__(name: str) -> object:
        if name not in __all__ and name not in _HOMES:
            raise AttributeError(f"module 'slurmfun' has no attribute {name!r}")
        home = _HOMES.get(name, "_errors" if name.endswith("Error") else "_api.default")
        globals()[name] = value = getattr(__import__(f"slurmfun.{home}", fromlist=[name]), name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)
