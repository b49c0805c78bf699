"""slurmfun doctor"""

from __future__ import annotations

import dataclasses
import logging
import textwrap
from typing import Annotated

from rich.text import Text
from typer import Option

from slurmfun._cli import arguments
from slurmfun._cli.arguments import Host, Json, ProfileName, Workdir, cluster_for, given
from slurmfun._cli.checks import Finding, examine
from slurmfun._cli.output import Exit, say, say_json
from slurmfun._log import logger, printable
from slurmfun._options import parse_duration

_STYLES = {"ok": "green", "warning": "yellow", "failed": "red"}


def doctor(
    partition: arguments.Partition = None,
    account: arguments.Account = None,
    qos: arguments.Qos = None,
    sbatch: arguments.Sbatch = None,
    python: arguments.Python = None,
    setup: arguments.Setup = None,
    timeout: Annotated[str, Option("--timeout", metavar="DURATION", help="How long to wait for the test job.")] = "2m",
    json: Json = False,
    host: Host = None,
    profile: ProfileName = None,
    workdir: Workdir = None,
) -> Exit:
    """Check that a cluster is ready, with one tiny job."""
    patience = parse_duration(timeout, "--timeout")
    options = given(partition=partition, account=account, qos=qos, sbatch=sbatch, python=python, setup=setup)
    logger.setLevel(logging.CRITICAL)  # The findings say it all.
    findings = []
    for finding in examine(cluster_for(host, profile, workdir).options(**options), patience):
        findings.append(finding)
        if not json:
            say(_in_words(finding))
    if json:
        say_json(list(map(dataclasses.asdict, findings)))
    return Exit.FAILED if any(finding.result == "failed" for finding in findings) else Exit.OK


def _in_words(finding: Finding) -> Text:
    words = printable(f"{finding.check}: {finding.detail}\n{finding.advice or ''}".strip())
    return Text.assemble((f"{finding.result:9}", _STYLES[finding.result]), textwrap.indent(words, " " * 9).lstrip())
