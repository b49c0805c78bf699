"""slurmfun doctor"""

import contextlib
import dataclasses
import itertools
import logging
import textwrap
from collections.abc import Iterator
from typing import Annotated

from rich.text import Text
from typer import Option

from slurmfun._api.inspection import Finding, Inspector, inspect_node
from slurmfun._cli import arguments
from slurmfun._cli.arguments import Json, given
from slurmfun._cli.output import Exit, say, say_json
from slurmfun._errors import SlurmfunError, SubmitError, WaitTimeoutError
from slurmfun._log import logger, printable
from slurmfun._options import parse_duration

_STYLES = {"ok": "green", "warning": "yellow", "failed": "red"}


def doctor(
    inspector: Inspector,
    partition: arguments.Partition = None,
    account: arguments.Account = None,
    qos: arguments.Qos = None,
    sbatch: arguments.Sbatch = None,
    python: arguments.Python = None,
    setup: arguments.Setup = None,
    packages: arguments.Packages = None,
    timeout: Annotated[str, Option("--timeout", metavar="DURATION", help="How long to wait for the test job.")] = "2m",
    json: Json = False,
) -> Exit:
    """Check that a cluster is ready, with one tiny job."""
    seconds = parse_duration(timeout, "--timeout")
    options = given(partition=partition, account=account, qos=qos, sbatch=sbatch, python=python, setup=setup)
    options |= given(packages=arguments.packages_from(packages))
    logger.setLevel(logging.CRITICAL)  # The findings already say all that the log would.
    findings = []
    inspector = Inspector(inspector.cluster.options(**options))
    for finding in itertools.chain(inspector.check_site(), _test_job(inspector, seconds)):
        findings.append(finding)
        if not json:
            say(_in_words(finding))
        if finding.result == "failed":
            break
    if json:
        say_json(list(map(dataclasses.asdict, findings)))
    return Exit.FAILED if any(finding.result == "failed" for finding in findings) else Exit.OK


def _test_job(inspector: Inspector, seconds: float) -> Iterator[Finding]:
    tiny = inspector.cluster.options(name="slurmfun-doctor", if_exists="new", time="2m", keep=True, progress=False)
    plain = tiny.options(retries=None, checkpoint=None, max_continues=None, cache=None, unattended=None, after=None)
    call, reaches_slurm = plain.submit(inspect_node), False
    try:
        with call.run:
            node, reaches_slurm = call.result(seconds)
            detail, advice = f"ran on {node}, which reads and writes {inspector.workdir}", None
    except WaitTimeoutError:
        detail = f"it had not ended after {seconds:g} s, and was cancelled"
        advice = "Give a longer --timeout, or a less busy --partition."
    except SubmitError as error:
        detail = str(error)
        advice = "Give the --partition, --account or --qos that the site needs."
    except SlurmfunError as error:
        detail = str(error)
        advice = "Give a --workdir on a file system that the nodes share, and a --python or --setup that works there."
    finally:
        with contextlib.suppress(SlurmfunError):  # It may never have been stored.
            call.run.delete()
    yield Finding("test job", "failed" if advice else "ok", detail, advice)
    if reaches_slurm and not inspector.is_local:
        yield Finding("unattended runs", "ok", "the test job could use Slurm's commands")
    elif not inspector.is_local:
        advice = 'They need a partition where jobs can, as in unattended={"partition": "service"}. All else works.'
        yield Finding("unattended runs", "warning", "the test job could not use sbatch and squeue", advice)


def _in_words(finding: Finding) -> Text:
    words = printable(f"{finding.check}: {finding.detail}\n{finding.advice or ''}".strip())
    return Text.assemble((f"{finding.result:9}", _STYLES[finding.result]), textwrap.indent(words, " " * 9).lstrip())
