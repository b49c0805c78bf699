"""slurmfun status"""

import contextlib
import sys
from typing import Annotated, Any

from rich.text import Text
from typer import Option

from slurmfun._api.inspection import InspectedRun, Inspector
from slurmfun._cli.arguments import Json, RunName
from slurmfun._cli.ls import facts
from slurmfun._cli.output import Exit, finite, say, say_json
from slurmfun._cli.watching import is_stalled, updates
from slurmfun._display import terminal, wording
from slurmfun._display.failures import failure_groups
from slurmfun._display.footer import Footer
from slurmfun._display.tables import one_line
from slurmfun._log import plural

_MOST_CAUSES = 20
_MOST_REPORTS, _MOST_REPORTS_IN_JSON = 10, 1000


def status(
    inspector: Inspector,
    name: RunName,
    watch: Annotated[bool, Option("--watch", help="Keep looking until the run ends, and exit as wait does.")] = False,
    json: Json = False,
) -> Exit:
    """Show a run's progress, and its failures by cause."""
    inspected = inspector.open(name)
    if watch:
        _watch(inspector, inspected, quietly=json)
    if inspected.snapshot.live:
        inspected.ask_about_jobs()
    driven = not inspected.run.done() and inspected.is_driven()
    if json:
        say_json(_as_json(inspected, driven=driven))
    else:
        say(describe(inspected, driven=driven))
    return Exit.after([inspected.run.state]) if watch else Exit.OK


def describe(inspected: InspectedRun, *, driven: bool) -> Text:
    run, snapshot, progress = inspected.run, inspected.snapshot, inspected.progress()
    lines = [
        Text.assemble((run.id, "bold"), ": ", (run.state, terminal.STYLES[run.state])),
        Text.assemble(f"{plural(len(run), 'call')}", ": " if len(run) else "", terminal.counts(progress)),
    ]
    if reused := sum(len(calls) for calls, _ in snapshot.reused):
        lines[-1].append(f" ({reused:,} reused)")
    if why := snapshot.why_run_again():
        lines.append(Text(f"Cache: {one_line(why)}"))
    if not snapshot.done and (remarks := wording.remarks(progress)):
        lines.append(Text(one_line(remarks)))
    groups, reports = failure_groups(snapshot), inspected.reports(_MOST_REPORTS)
    names = inspected.names([*reports, *(index for group in groups[:_MOST_CAUSES] for index in group.first_calls())])
    lines += [Text(f"  {words}") for words in wording.report_lines(reports, names)]
    lines += [Text(f"Warning: {one_line(warning)}", style="yellow") for warning in snapshot.warnings()]
    for group in groups[:_MOST_CAUSES]:
        calls = f" (call{'s' if len(group.calls) > 1 else ''} {group.some_calls()})"
        lines.append(Text.assemble((f"  {len(group.calls):,} x {one_line(group.cause)}", "red"), calls))
        others = [names[index] for index in group.first_calls()[1:] if index in names]
        lines += [
            Text(f"      {one_line(each)}", style="dim") for each in (group.named_example(names), *others) if each
        ]
    if len(groups) > _MOST_CAUSES:
        lines.append(Text(f"  and {plural(len(groups) - _MOST_CAUSES, 'more cause')}; --json has them all"))
    follow_up = None if driven else inspected.follow_up()
    if follow_up and follow_up.problem:
        words = f"Warning: {one_line(follow_up.problem)}. The follow-up jobs' logs are in {follow_up.folder}."
        lines.append(Text(words, style="yellow"))
    if follow_up and not follow_up.problem:
        lines.append(Text(f"It is unattended, and follow-up job {follow_up.job} will carry it on."))
    elif not snapshot.done and not driven and (inspected.count_unsent() or is_stalled(inspected)):
        lines.append(
            Text(f"Nothing is driving this run. To submit the calls that are left, run `slurmfun wait {run.id}`.")
        )
    return Text("\n").join(lines)


def _watch(inspector: Inspector, inspected: InspectedRun, *, quietly: bool) -> None:
    """Show the run for as long as it is under way. Its last state is the caller's to print."""
    console = terminal.console_on(sys.stdout)
    in_place = console.is_terminal and not console.is_dumb_terminal
    with contextlib.closing(Footer(sys.stdout)) as footer:
        shown = ""
        for is_under_way in updates(inspector, inspected):
            if is_under_way and not quietly:
                text = describe(inspected, driven=inspected.is_driven())
                if in_place:
                    footer.show(terminal.lines_of(console, text))
                elif text.plain != shown:
                    say(shown := text.plain)


def _as_json(inspected: InspectedRun, *, driven: bool) -> dict[str, Any]:
    progress, reports = inspected.progress(), inspected.reports(_MOST_REPORTS_IN_JSON)
    groups = failure_groups(inspected.snapshot)
    names = inspected.names([*reports, *(index for group in groups for index in group.first_calls())])
    return facts(inspected) | {
        "driven": driven,
        "follow_up": (follow_up := inspected.follow_up()) and follow_up._asdict(),
        "run_again": inspected.snapshot.why_run_again() or None,
        "stale": progress.stale,
        "waiting": dict(progress.reasons),
        "expected_start": progress.expected_start,
        "progress": [{"call": index, "values": finite(values)} for index, values in reports.items()],
        "failures": [
            {"cause": group.cause, "count": len(group.calls), "example": group.example, "calls": group.first_calls()}
            for group in groups
        ],
        "names": names,
    }
