"""Where each file of a run lives, and what the files that workers read contain.

The names of folders and JSON keys are part of the format, so a few are older than the words that the code uses:
a pool is stored as a "lane", and settings as an "edition".

Every job imports this. Its annotations are not postponed, since `TypedDict` would then compile each of them.
"""

from typing import NotRequired, TypedDict

from slurmfun._format import archive
from slurmfun._format.slots import Slots

FORMAT = 3

# How a worker exits, besides 0.
EXIT_RAISED = 81
EXIT_BROKEN = 82
EXIT_CANNOT_STORE = 83
EXIT_INTERRUPTED = 84  # Its call has raised, perhaps only because the job is being ended.
# Under srun the exit code may be that of another rank, so a rank whose call has raised also logs this line.
RAISED_LINE = "slurmfun: the call above raised an exception"
OOM_KILL_LINE = "the kernel has killed one of the job's processes for lack of memory"
PREEMPTED_LINE = "slurmfun: Slurm has chosen this job for preemption"
PROGRAM_VARIABLE = "SLURMFUN_PROGRAM"  # A worker sets this, for the processes that its call starts.
SCRIPT_VARIABLE = "SLURMFUN_SCRIPT"  # And this, which is the command line of the script that the call came from.
INPUTS_VARIABLE = "SLURMFUN_INPUTS"  # And this, in a stage of a pipeline.
RUN_VARIABLE = "SLURMFUN_RUN_DIRECTORY"  # And this, by which they find the copies of the user's files.
TRAIL_VARIABLE = "SLURMFUN_TRAIL"  # And this, with `cache=`, so that they can tell it what they read.
STEP_VARIABLE = "SLURMFUN_IN_STEP"  # The batch script sets this where srun starts a worker on each node.
ALLOCATION_VARIABLE = "SLURMFUN_ALLOCATION"  # Among a driver's variables, the job in which its calls are to run.
AUTO_SLOTS_VARIABLE = "SLURMFUN_AUTO_SLOTS"  # In such a job, whether "auto" counts its "gpus" or its "cpus".
COPY_NOTE = "file-"  # The names of such notes start so.
COPY_FILES = "/files"  # The folder in a copy that has the user's files, and nothing of ours.

Files = dict[str, bytes | bytearray]  # New files for a run, by their paths in `RELATIVE`.


class CacheKey(TypedDict):
    family: str  # A digest of the function's name, which names its folder in the cache's index.
    key: str  # A digest of its code and data.


class Manifest(TypedDict):
    format: int
    id: str
    name: str
    created: float
    calls: int  # How many it had when it was created.
    calls_per_pickle: int  # How many calls share one pickle of arguments.
    scheduler: str
    executor: bool  # If so, the run grows, and each call's arguments name its own function.
    function: str  # Its name, or nothing if the run has no descriptions of its calls.
    parameters: list[str]  # The names of its positional parameters. That of `*args` keeps its star.
    inputs: list[str]  # First a checksum of the calls' descriptions or, in an executor's run, of its initializer.
    digests: NotRequired[dict[str, str]]  # In a run with `name=`, those of its "function" and its "arguments".
    cache: CacheKey | None
    columns: dict[str, str]  # For each position at which `map` was given a run, that run's name.


class CacheFile(TypedDict):
    facts: dict[str, str]  # A short digest of each thing that went into the key, to explain a miss.
    classes: dict[str, list[str]]  # By key, the module and qualified name of each class, even if it is a local one.
    modules: dict[str, str] | None  # By its path, a digest of each of the run's modules. Release 0.2.0 has stored none.
    files: dict[str, int]  # For the path of each `File`, how many equal ones have come before it.


class RecordingPlan(TypedDict):
    """What a job needs in order to record the dependencies of its calls."""

    counts_code: bool  # It does not under a label.
    directory: str
    variables: dict[str, str]  # The state of each one that the job is submitted with.
    commands: list[str]  # The texts of the options that may name files and variables, such as `setup`.
    path: list[str]
    packages: bool  # Whether the job runs in an environment that slurmfun has built.
    container: bool  # Whether it may run in a container.
    is_local: bool


class Assignment(TypedDict):
    """What the jobs of one submission are to do. Workers of earlier releases read it too."""

    lane: int
    batch: int | None  # None means that they claim slices from every batch of the pool.
    calls: list[int]  # The edges of ranges. Task n of the array runs the nth of these calls.
    first_batch: int  # The earlier batches of the pool are done with.
    calls_per_pickle: int
    executor: bool
    function: int | None  # None means that each call runs its own.
    code: int | None
    path: list[str]
    shared_disk: bool
    ranked: bool
    max_continues: int | None  # None unless the run has `checkpoint=`.
    fs_timeout: float
    detects_interruptions: bool  # This is always true. Only the workers of earlier releases read it.
    guesses_from_text: bool  # Whether the text of an exception is enough to take it for interrupted.
    takes_reports: bool  # The same as for `detects_interruptions` goes for this.
    cpus: int | None
    is_local: bool
    has_dependency: bool
    columns: dict[str, str]
    inputs: dict[str, str] | None  # Those of one of the batches, for the handles that the function holds.
    stops_on_error: bool  # Whether an exception must stop the run, and no driver may be there to see to that.
    needs_sbatch: bool  # Whether the run is unattended, so that a node without sbatch should be reported.
    idle: float  # For how many seconds a worker waits for another batch, if one is expected.
    has_inbox: bool
    gives_back: bool  # Whether a worker gives back the rest of a slice that turns out to be slow.
    adopted: list[str]  # The workers of an executor's earlier run that are to move here.
    recording: RecordingPlan | None  # None unless the run has `cache=`.
    foreign_variables: list[str]  # Those that another process has given otherwise than the calls were to have them.
    is_watched: bool  # Whether a job with one call has a parent too, to time or to measure it.
    slots: Slots | None
    most_calls: int | None  # No more slots than this can be busy. It is None in a run that can grow.
    asked_for_gpus: bool
    env_names: list[str]  # The variables that `env=` has given.
    mem: int | None  # In MiB. Only a local job goes by this, since Slurm says what a job has.
    shares_nodes: bool  # Whether it runs in the user's allocation, where other runs may have slots too.


class BatchFile(TypedDict):
    calls: list[int]  # The edges of ranges.
    slices: list[int]  # The first call of each slice. It is empty when each call has a job.
    attempt: int
    continues: int
    inputs: dict[str, str] | None
    is_last: bool  # Whether the pool had no calls still to come when it was written.
    time_per_call: float | None
    mem_per_call: int | None  # In MiB.


def forwarding_beside(script: str) -> str:
    """The file that names the run, and the submission there, which has last adopted the jobs of this batch script."""
    return f"{script.removesuffix('.sh')}.next"


class Layout:
    """Paths are plain strings, because they may belong to another machine."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.workdir = root.rpartition("/")[0]
        self.draft = f"{self.workdir}/.draft-{root.rpartition('/')[2]}"  # Where the run is until it is whole.
        self.packages = f"{self.workdir}/.packages"
        self.environments = f"{self.workdir}/.environments"
        self.contents = f"{self.workdir}/.uploads/contents"
        self.copies = f"{self.workdir}/.uploads/copies"
        self.manifest = f"{root}/manifest.json"
        self.arguments = f"{root}/arguments"
        self.argument_index = f"{root}/arguments.index"
        self.descriptions = f"{root}/descriptions"
        self.description_index = f"{root}/descriptions.index"
        self.fingerprints = f"{root}/fingerprints"
        self.cache = f"{root}/cache.json"
        self.reused = f"{root}/reused"
        self.inputs = f"{root}/inputs"
        self.follow_up = f"{root}/follow-up"
        self.needed_by = f"{root}/needed-by"
        self.calls = f"{root}/calls"
        self.call_functions = f"{root}/functions"
        self.programs = f"{root}/editions"
        self.ledger = f"{root}/ledger"
        self.all_journals = f"{root}/journals"
        self.archives = root + archive.FOLDER
        self.lease = f"{root}/lease"
        self.mirrored = f"{root}/mirrored.json"

    def entry(self, number: int) -> str:
        return f"{self.ledger}/{number:06}.json"

    def function(self, folder: int) -> str:
        return f"{self.programs}/{folder}/function"

    def classes(self, folder: int) -> str:
        return f"{self.programs}/{folder}/classes"

    def code(self, folder: int) -> str:
        return f"{self.programs}/{folder}/code"

    def origins(self, folder: int) -> str:
        return f"{self.programs}/{folder}/origins.json"

    def skipped(self, folder: int) -> str:
        return f"{self.programs}/{folder}/skipped.json"

    def written(self, folder: int) -> str:
        return f"{self.programs}/{folder}/written"

    def pool(self, pool: int) -> str:
        return f"{self.root}/lanes/{pool}"

    def inbox(self, pool: int) -> str:
        return f"{self.pool(pool)}/inbox"

    def batch(self, pool: int, batch: int) -> str:
        return f"{self.pool(pool)}/{batch}.json"

    def skips(self, pool: int, batch: int) -> str:
        return f"{self.pool(pool)}/{batch}.skip"

    def claims(self, batch: int) -> str:
        return f"{self.root}/claims/{batch}"

    def script(self, submission: int) -> str:
        return f"{self.root}/submissions/{submission}.sh"

    def assignment(self, submission: int) -> str:
        return f"{self.root}/submissions/{submission}.json"

    def submission_claim(self, submission: int) -> str:
        return f"{self.root}/submissions/{submission}.job"

    def start_claim(self, submission: int, start: str) -> str:
        return f"{self.root}/submissions/{submission}.{start}"

    def journals(self, submission: int) -> str:
        return f"{self.all_journals}/{submission}"

    def journal(self, submission: int, job: str, restart: int, rank: int) -> str:
        return f"{self.journals(submission)}/{job}.{restart}.{rank}"

    def logs(self, submission: int) -> str:
        return f"{self.root}/logs/{submission}"

    def log(self, submission: int, job: str) -> str:
        return f"{self.logs(submission)}/{job}.log"

    def reports(self, start: str) -> str:
        return f"{self.root}/reports/{start}"

    def signals(self, start: str) -> str:
        return f"{self.root}/signals/{start}"

    def call_dir(self, index: int) -> str:
        return f"{self.calls}/{index}"

    def of_run(self, place: str) -> str:
        """The path of another run, from its id if it is in the same work directory."""
        return place if place.startswith("/") else f"{self.workdir}/{place}"

    def cache_index(self, family: str) -> str:
        return f"{self.workdir}/.cache-index/{family}"

    def history(self, function: str) -> str:
        return f"{self.workdir}/.histories/{function}.json"

    def uses(self, name: str) -> str:
        """A list of the environments or copies of files that the run needs."""
        return f"{self.root}/uses/{name}"

    def copy_note(self, mark: str) -> str:
        """The name of the copy that has one of the user's files, and on the next line what that was made from."""
        return self.uses(COPY_NOTE + mark)

    def lock(self, packages: str) -> str:
        return f"{self.root}/locks/{packages}.json"

    def resolution(self, request: str) -> str:
        """What some requirements were resolved to, for any run of the work directory."""
        return f"{self.environments}/.resolved/{request}.json"


RELATIVE = Layout("")  # Its paths are added to the root of a run, or to that of its mirror.
