"""Measures slurmfun on a private Slurm cluster, and prints a Markdown table. Progress goes to stderr.

Each trial is a fresh process, and checks its results. It needs strace, and the packages that scripts/test installs.
"""

import argparse
import sys
from pathlib import Path

from _private_cluster import private_cluster

from benchmarks import measuring, replay, table
from benchmarks.model import OURS, Workload
from benchmarks.workloads import groups

DEFAULT_GROUPS = ["races", "nodes", "sizes", "warm", "overheads", "cache", "pipelines", "ssh"]


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return number


def parse_arguments() -> tuple[argparse.Namespace, dict[str, Workload]]:
    listing = "\n".join(
        f"{group}\n" + "\n".join(f"  {name:17}{workload.title}" for name, workload in members.items())
        for group, members in groups(1).items()
    )
    parser = argparse.ArgumentParser(
        "scripts/benchmark", description=__doc__, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "names", nargs="*", default=DEFAULT_GROUPS, help="the groups or workloads below (default: all but scale)"
    )
    usual = f"15 for the short races, mostly 3 otherwise, and 1 for a trial of over {measuring.LONG_TRIAL_SECONDS} s"
    parser.add_argument("--repeats", type=positive, metavar="N", help=f"trials of each contender (default: {usual})")
    parser.add_argument("--only", choices=[OURS], help="leave out what slurmfun is compared with")
    parser.add_argument("--shrink", type=positive, default=1, metavar="N", help="divide the sizes, for a quick check")
    parser.add_argument("--trace", type=Path, metavar="CSV", help='only replay this trace through mem="auto"')
    arguments = parser.parse_args()

    known = groups(arguments.shrink)
    known |= {name: {name: workload} for members in known.values() for name, workload in members.items()}
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"there is no {unknown[0]!r}; choose from {', '.join(known)}")
    return arguments, {name: workload for chosen in arguments.names for name, workload in known[chosen].items()}


def main() -> int:
    arguments, workloads = parse_arguments()
    if arguments.trace:
        print(replay.report(arguments.trace))
        return 0
    measuring.fill_bytecode_caches()
    lines, failed = [table.HEADER], False
    with private_cluster() as cluster:
        for name, workload in workloads.items():
            trials = {
                label: trial for label, trial in workload.trials.items() if not (arguments.only and trial.is_peer)
            }
            repeats = arguments.repeats or workload.repeats
            try:
                samples = measuring.measure(cluster, name, trials, repeats, hurry=not arguments.repeats)
                lines += table.lines(workload, samples)
            except measuring.TrialError as error:
                print(f"{name}: {error}", file=sys.stderr)
                lines.append(table.failure(workload))
                failed = True
        print(*lines, "", table.setting(cluster.run("sinfo", "--version").stdout.strip()), sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
