"""slurmfun ls"""

import math
import re
import time
from typing import Annotated, Any

from rich.text import Text
from typer import Option

from slurmfun._api.inspection import InspectedRun, Inspector
from slurmfun._cli.arguments import Json, age_from
from slurmfun._cli.output import Exit, say, say_json, tell
from slurmfun._core.run.outcomes import State
from slurmfun._core.run.summary import local_time
from slurmfun._display.tables import Table, one_line
from slurmfun._display.terminal import STYLES
from slurmfun._errors import OptionError
from slurmfun._format.layout import Manifest
from slurmfun._options import format_size

_STATES = [state for state in State if state is not State.unknown]


def ls(
    inspector: Inspector,
    state: Annotated[
        list[str] | None,
        Option("--state", metavar="STATE", help=f"Only runs in this state: {', '.join(_STATES)}. It may be repeated."),
    ] = None,
    name: Annotated[
        str | None, Option("--name", metavar="PATTERN", help="Only runs of this name, in which * stands for any text.")
    ] = None,
    newer_than: Annotated[
        str | None, Option("--newer-than", metavar="DURATION", help="Only runs created since then, such as 2d.")
    ] = None,
    older_than: Annotated[
        str | None, Option("--older-than", metavar="DURATION", help="Only runs created before then.")
    ] = None,
    limit: Annotated[int | None, Option("--limit", "-n", metavar="N", min=1, help="Only the newest N of them.")] = None,
    json: Json = False,
) -> Exit:
    """List the runs, oldest first."""
    states, newest = _states_in(state or []), slice(-limit if limit else None, None)
    since = time.time() - age_from(newer_than, "--newer-than") if newer_than is not None else -math.inf
    until = time.time() - age_from(older_than, "--older-than") if older_than is not None else math.inf
    pattern = re.compile(".*".join(map(re.escape, (name or "*").strip().split("*"))), re.IGNORECASE | re.DOTALL)

    def is_named(manifest: Manifest) -> bool:
        """An id begins with the name too, but spells it with hyphens."""
        return any(map(pattern.fullmatch, (manifest["name"], manifest["id"].rsplit("-", 3)[0])))

    def choose(manifests: list[Manifest]) -> list[Manifest]:
        found = [each for each in manifests if since <= each["created"] <= until and is_named(each)]
        return found if states else found[newest]

    entries = entries_of([each for each in inspector.runs(choose) if not states or each.run.state in states][newest])
    if json:
        say_json(entries)
    elif entries:
        say(listing(entries))
    else:
        tell(f"there are no {'such ' * any([states, name, newer_than, older_than])}runs in {inspector.workdir}")
    return Exit.OK


def _states_in(texts: list[str]) -> list[str]:
    words = " ".join(texts).replace(",", " ").lower().split()
    if unknown := [word for word in words if word not in _STATES]:
        raise OptionError(f"--state takes {', '.join(_STATES)}, and not {unknown[0]!r}")
    return words


def facts(inspected: InspectedRun) -> dict[str, Any]:
    """What `--json` says of every run."""
    run, snapshot = inspected.run, inspected.snapshot
    about = {"id": run.id, "name": run.name, "state": run.state, "created": local_time(snapshot.manifest["created"])}
    return about | {
        "path": inspected.path,
        "calls": len(run),
        "counts": snapshot.counts,
        "warnings": snapshot.warnings(),
        "waiting_for": inspected.awaited(),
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
        if entry["waiting_for"]:
            text.append(f" (waiting for {one_line(', '.join(entry['waiting_for']))})", style="dim")
    warnings = [(entry["id"], one_line(warning)) for entry in entries for warning in entry["warnings"]]
    texts += [Text(f"Warning: in {id}, {warning}", style="yellow") for id, warning in warnings]
    return Text("\n").join([Text(header, style="bold"), *texts])
