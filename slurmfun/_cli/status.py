"""slurmfun status"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable
from typing import Annotated, Any

from rich.text import Text
from typer import Option

from slurmfun._cli.arguments import Host, Json, ProfileName, RunName, Workdir, cluster_for
from slurmfun._cli.looking import Look, facts, keep_looking, look
from slurmfun._cli.output import Exit, say, say_json
from slurmfun._core import dispatch
from slurmfun._display import terminal, wording
from slurmfun._display.failures import failure_groups
from slurmfun._display.footer import Footer
from slurmfun._display.progress import progress_of
from slurmfun._display.tables import one_line
from slurmfun._log import plural

_MOST_CAUSES = 20


def status(
    name: RunName,
    watch: Annotated[bool, Option("--watch", help="Keep looking until the run ends, and exit as wait does.")] = False,
    json: Json = False,
    host: Host = None,
    profile: ProfileName = None,
    workdir: Workdir = None,
) -> Exit:
    """Show a run's progress, and its failures by cause."""
    cluster = cluster_for(host, profile, workdir)
    latest = look(cluster, name)
    if watch:
        looks = keep_looking(cluster, latest)
        latest = _watch(looks, quietly=json)
    if json:
        say_json(_as_json(latest))
    else:
        say(describe(latest))
    return Exit.after([latest.run.state]) if watch else Exit.OK


def describe(seen: Look) -> Text:
    run, state, progress = seen.run, seen.run._tracker.state, progress_of(seen.run._tracker)
    lines = [
        Text.assemble((run.id, "bold"), ": ", (run.state, terminal.STYLES[run.state])),
        Text.assemble(f"{plural(len(run), 'call')}", ": " if len(run) else "", terminal.counts(progress)),
    ]
    if not state.done and (remarks := wording.remarks(progress)):
        lines.append(Text(one_line(remarks)))
    groups = failure_groups(state)
    for group in groups[:_MOST_CAUSES]:
        calls = f" (call{'s' if len(group.calls) > 1 else ''} {group.some_calls()})"
        lines.append(Text.assemble((f"  {len(group.calls):,} x {one_line(group.cause)}", "red"), calls))
        if group.example:
            lines.append(Text(f"      {one_line(group.example)}", style="dim"))
    if len(groups) > _MOST_CAUSES:
        lines.append(Text(f"  and {plural(len(groups) - _MOST_CAUSES, 'more cause')}; --json has them all"))
    if seen.stalled or (not state.done and not seen.driven and dispatch.unsent(state)):
        lines.append(Text(f"Nothing is driving this run; `slurmfun wait {run.id}` submits the calls that are left."))
    return Text("\n").join(lines)


def _watch(looks: Iterable[Look], *, quietly: bool) -> Look:
    """Show each look but the last, which is the caller's to print."""
    console = terminal.console_on(sys.stdout)
    in_place = console.is_terminal and not console.is_dumb_terminal
    with contextlib.closing(Footer(sys.stdout)) as footer:
        shown = ""
        for latest in looks:
            if quietly or latest.run.done() or latest.stalled:
                continue
            text = describe(latest)
            if in_place:
                footer.show(terminal.lines_of(console, text))
            elif text.plain != shown:
                say(shown := text.plain)
    return latest


def _as_json(seen: Look) -> dict[str, Any]:
    tracker = seen.run._tracker
    progress = progress_of(tracker)
    return facts(seen.run) | {
        "driven": seen.driven,
        "stale": progress.stale,
        "waiting": dict(progress.reasons),
        "expected_start": progress.expected_start,
        "failures": [
            {"cause": group.cause, "count": len(group.calls), "example": group.example, "calls": group.first_calls()}
            for group in failure_groups(tracker.state)
        ],
    }
