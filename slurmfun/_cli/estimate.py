"""slurmfun estimate"""

import dataclasses
from datetime import UTC, datetime

from slurmfun._api.inspection import Inspector
from slurmfun._cli import arguments
from slurmfun._cli.arguments import Json, given
from slurmfun._cli.output import Exit, say, say_json
from slurmfun._jobs.scheduler import Estimate
from slurmfun._log import plural
from slurmfun._options import format_duration

_NOW_SECONDS = 5


def estimate(
    inspector: Inspector,
    mem: arguments.Mem = None,
    time: arguments.Time = None,
    cpus: arguments.Cpus = None,
    gpus: arguments.Gpus = None,
    partition: arguments.Partition = None,
    account: arguments.Account = None,
    qos: arguments.Qos = None,
    sbatch: arguments.Sbatch = None,
    json: Json = False,
) -> Exit:
    """Ask whether a job would run, when and where."""
    options = given(mem=mem, time=time, cpus=cpus, gpus=gpus, partition=partition, account=account, qos=qos)
    answer = inspector.cluster.estimate(**options, **given(sbatch=sbatch))
    if json:
        say_json(dataclasses.asdict(answer))
    else:
        say(_in_words(answer))
    return Exit.OK if answer.runnable else Exit.FAILED


def _in_words(answer: Estimate) -> str:
    if not answer.runnable or answer.start is None:
        return f"It would not run: {answer.reason}"
    delay = (answer.start - datetime.now(UTC)).total_seconds()
    when = "now" if delay < _NOW_SECONDS else f"in {format_duration(delay)}, at {answer.start:%Y-%m-%d %H:%M}"
    details = [
        answer.cpus and f"with {plural(answer.cpus, 'CPU')}",
        answer.nodes and f"on {answer.nodes}",
        answer.partition and f"in partition {answer.partition}",
        answer.preempts and f"by preempting {', '.join(answer.preempts)}",
    ]
    return " ".join([f"It would start {when}", *(str(detail) for detail in details if detail)]) + "."
