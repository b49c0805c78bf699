"""slurmfun ls"""

from typing import Any

from rich.text import Text

from slurmfun._api.inspection import InspectedRun, Inspector
from slurmfun._cli.arguments import Json
from slurmfun._cli.output import Exit, say, say_json, tell
from slurmfun._core.summary import local_time
from slurmfun._display.tables import Table, one_line
from slurmfun._display.terminal import STYLES
from slurmfun._options import format_size


def ls(inspector: Inspector, json: Json = False) -> Exit:
    """List the runs, oldest first."""
    entries = entries_of(inspector.runs())
    if json:
        say_json(entries)
    elif entries:
        say(listing(entries))
    else:
        tell(f"there are no runs in {inspector.workdir}")
    return Exit.OK


def facts(inspected: InspectedRun) -> dict[str, Any]:
    """What `--json` says of every run."""
    run, snapshot = inspected.run, inspected.snapshot
    about = {"id": run.id, "name": run.name, "state": run.state, "created": local_time(snapshot.manifest["created"])}
    return about | {
        "path": inspected.path,
        "calls": len(run),
        "counts": snapshot.counts,
        "warnings": snapshot.warnings(),
        "waiting_for": snapshot.awaited(),
    }


def entries_of(runs: list[InspectedRun]) -> list[dict[str, Any]]:
    return [facts(run) | {"size": run.size_on_disk()} for run in runs]


def listing(entries: list[dict[str, Any]]) -> Text:
    rows = [
        [
            entry["id"],
            entry["state"],
            f"{entry['counts']['finished']:,}/{entry['calls']:,}",
            f"{entry['counts']['failed']:,}",
            format_size(entry["size"]),
            f"{entry['created']:%Y-%m-%d %H:%M}",
            entry["name"],
        ]
        for entry in entries
    ]
    header, *lines = Table(["ID", "STATE", "FINISHED", "FAILED", "SIZE", "CREATED", "NAME"], rows).text().split("\n")
    texts, column = list(map(Text, lines)), header.index("STATE")
    for text, entry in zip(texts, entries, strict=True):
        text.stylize(STYLES[entry["state"]], column, column + len(entry["state"]))
    for text, entry in zip(texts, entries, strict=True):
        if entry["waiting_for"]:
            text.append(f" (waiting for {one_line(', '.join(entry['waiting_for']))})", style="dim")
    warnings = [(entry["id"], one_line(warning)) for entry in entries for warning in entry["warnings"]]
    texts += [Text(f"Warning: in {id}, {warning}", style="yellow") for id, warning in warnings]
    return Text("\n").join([Text(header, style="bold"), *texts])
