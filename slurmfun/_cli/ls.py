"""slurmfun ls"""

from __future__ import annotations

from typing import Any

from rich.text import Text

from slurmfun._api.run import Run
from slurmfun._cli.arguments import Host, Json, ProfileName, Workdir, cluster_for
from slurmfun._cli.looking import facts, size_on_disk
from slurmfun._cli.output import Exit, say, say_json, tell
from slurmfun._display.tables import Table
from slurmfun._display.terminal import STYLES
from slurmfun._options import format_size


def ls(json: Json = False, host: Host = None, profile: ProfileName = None, workdir: Workdir = None) -> Exit:
    """List the runs, oldest first."""
    cluster = cluster_for(host, profile, workdir)
    entries = entries_of(cluster.runs())
    if json:
        say_json(entries)
    elif entries:
        say(listing(entries))
    else:
        tell(f"there are no runs in {cluster._place.catalog(cluster._defaults).workdir}")
    return Exit.OK


def entries_of(runs: list[Run[Any]]) -> list[dict[str, Any]]:
    return [facts(run) | {"size": size_on_disk(run)} for run in runs]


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
    return Text("\n").join([Text(header, style="bold"), *texts])
