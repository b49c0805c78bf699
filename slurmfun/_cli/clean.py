"""slurmfun clean"""

from __future__ import annotations

import sys
import time
from typing import Annotated, Any

from typer import Option

from slurmfun._api.run import Run
from slurmfun._cli.arguments import Host, Json, ProfileName, Workdir, cluster_for
from slurmfun._cli.looking import ask_about_jobs, is_driven
from slurmfun._cli.ls import entries_of, listing
from slurmfun._cli.output import Exit, say, say_json, tell
from slurmfun._errors import OptionError
from slurmfun._log import plural
from slurmfun._loop import block
from slurmfun._options import format_size, parse_duration
from slurmfun._site import files


def clean(
    older_than: Annotated[
        str, Option("--older-than", metavar="DURATION", help="How long ago a run must have ended, such as 30d.")
    ],
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="List the runs, and delete nothing.")] = False,
    json: Json = False,
    host: Host = None,
    profile: ProfileName = None,
    workdir: Workdir = None,
) -> Exit:
    """Delete old runs, with their results and logs.

    A run that has not ended is never touched.
    """
    if older_than.strip().isdecimal() and int(older_than):
        raise OptionError(f"--older-than {older_than} has no unit: write {older_than.strip()}d for days")
    age = parse_duration(older_than, "--older-than")
    cluster = cluster_for(host, profile, workdir)
    runs = [run for run in cluster.runs() if _ended_before(run, age)]
    entries = entries_of(runs)
    if entries and not json:
        say(listing(entries))
    if entries and not dry_run:
        if not yes:
            if not _confirm(_amount(entries)):
                tell("nothing was deleted")
                return Exit.FAILED
            # One of them may have been resubmitted while the question was open.
            agreed = {run.id for run in runs}
            runs = [run for run in cluster.runs() if run.id in agreed and _ended_before(run, age)]
            entries = entries_of(runs)
        for run in runs:
            run.delete()
    if json:
        say_json(entries)
    else:
        say(f"{'Would delete' if dry_run else 'Deleted'} {_amount(entries)}.")
    return Exit.OK


def _ended_before(run: Run[Any], age: float) -> bool:
    state, directory = run._tracker.state, run._tracker.view.directory
    if not run.done() or time.time() - state.manifest["created"] < age or is_driven(run):
        return False
    journals = [directory.journal(worker) for job in state.jobs.values() for worker in job.workers]
    ages = block(directory.link.each(files.age, [(path,) for path in (directory.layout.ledger, *journals)]))
    if any(seconds is not None and seconds < age for seconds in ages):
        return False
    if not all(job.closed() for job in state.live_jobs()):
        ask_about_jobs(run)  # A cancelled call's job may have survived.
    return all(job.closed() or job.status.over for job in state.live_jobs())


def _amount(entries: list[dict[str, Any]]) -> str:
    return f"{plural(len(entries), 'run')} ({format_size(sum(entry['size'] for entry in entries))})"


def _confirm(amount: str) -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        raise OptionError(f"there is no terminal to ask on, so nothing was deleted; --yes deletes {amount}")
    print(f"Delete {amount}, with all results and logs? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
