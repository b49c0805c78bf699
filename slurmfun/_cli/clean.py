"""slurmfun clean"""

import sys
import time
from typing import Annotated, Any

from typer import Option

from slurmfun._api.inspection import InspectedRun, Inspector
from slurmfun._cli.arguments import Json, age_from
from slurmfun._cli.ls import entries_of, listing
from slurmfun._cli.output import Exit, say, say_json, tell
from slurmfun._errors import OptionError, SlurmfunError
from slurmfun._log import plural
from slurmfun._options import format_size


def clean(
    inspector: Inspector,
    older_than: Annotated[
        str, Option("--older-than", metavar="DURATION", help="How long ago a run must have ended, such as 30d.")
    ],
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="List the runs, and delete nothing.")] = False,
    json: Json = False,
) -> Exit:
    """Delete old runs, with their results and logs.

    A run that has not ended is never touched, and neither is one whose results it needs. Environments and uploaded
    files go once no run uses them.
    """
    age = age_from(older_than, "--older-than")
    runs = [run for run in inspector.runs() if _ended_before(run, age)]
    entries, leftovers = entries_of(runs), inspector.leftovers(age)
    unused = inspector.unused([each.run.id for each in runs] + [path.rpartition("/")[2] for path in leftovers])
    if not json:
        for text in [listing(entries)] * bool(entries) + [f"{path} was left by a killed process" for path in leftovers]:
            say(text)
    if (entries or leftovers or unused) and not dry_run:
        if not yes:
            if not _confirm(_amount(entries, leftovers, unused)):
                tell("nothing was deleted")
                return Exit.FAILED
            # One of them may have been resubmitted while the question was open.
            agreed = {each.run.id for each in runs}
            runs = [each for each in inspector.runs() if each.run.id in agreed and _ended_before(each, age)]
            entries = entries_of(runs)
        entries = [entry for each, entry in zip(runs, entries, strict=True) if _delete(each)]
        for path in leftovers:
            inspector.remove_leftover(path)
        inspector.remove_unused(list(unused))
    if json:
        say_json(entries)
    else:
        say(f"{'Would delete' if dry_run else 'Deleted'} {_amount(entries, leftovers, unused)}.")
    return Exit.OK


def _ended_before(inspected: InspectedRun, age: float) -> bool:
    is_new = time.time() - inspected.snapshot.manifest["created"] < age
    if is_new or not inspected.run.done() or inspected.is_driven() or inspected.seconds_since_change() < age:
        return False
    if not all(job.closed for job in inspected.snapshot.live_jobs):
        inspected.ask_about_jobs()  # A cancelled call's job may have survived.
    return all(job.closed or job.status.over for job in inspected.snapshot.live_jobs) and not inspected.obstacle()


def _delete(inspected: InspectedRun) -> bool:
    """A run that has come to be needed since it was listed is left, and does not keep the others from going."""
    try:
        inspected.run.delete()
    except SlurmfunError:
        if not (obstacle := inspected.obstacle()):
            raise
        tell(str(obstacle))
        return False
    return True


def _amount(entries: list[dict[str, Any]], leftovers: dict[str, int], unused: dict[str, int]) -> str:
    size = sum(entry["size"] for entry in entries) + sum(leftovers.values()) + sum(unused.values())
    environments = sum("/.environments/" in path for path in unused)
    counts = {"leftover folder": len(leftovers), "environment": environments, "upload": len(unused) - environments}
    also = "".join(f" and {plural(count, what)}" for what, count in counts.items() if count)
    return f"{plural(len(entries), 'run')}{also} ({format_size(size)})"


def _confirm(amount: str) -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        raise OptionError(f"there is no terminal to ask on, so nothing was deleted; --yes deletes {amount}")
    print(f"Delete {amount}, with all results and logs? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
