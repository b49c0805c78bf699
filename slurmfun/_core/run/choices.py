"""The line that says what a run's "auto" sizes have come to, and why."""

from collections.abc import Iterable

from slurmfun._core.run.limits import asked_for
from slurmfun._core.run.model import Submission
from slurmfun._core.run.retries import in_words
from slurmfun._core.run.sizes import Sizes, learned_in
from slurmfun._core.run.state import RunState
from slurmfun._log import plural
from slurmfun._options import cpus_on_node


def describe(state: RunState, submissions: list[Submission], now: float) -> tuple[str, bool]:
    """The words for what these arrays ask for, if any of it is learned, and whether that costs more CPUs."""
    parts = []
    for option in ("mem", "time"):
        if its := [each for each in submissions if option in learned_in(state.manifest, each.pool)]:
            parts.append(f'{option}="auto" {_choice(state, its, option, now)}')
    billing = _billing(state, submissions)
    if billing and not parts:
        parts.append(f"a retry asks for {_span('mem', submissions)}")
    return "; ".join(parts) + billing, bool(billing)


def _choice(state: RunState, submissions: list[Submission], option: str, now: float) -> str:
    largest = max(submissions, key=lambda each: asked_for(each.resources, option) or 0)
    sizes = Sizes(state, largest.pool, largest.batch, state.known_limits(largest.pool), now)
    if option not in sizes.options:
        return "asks for nothing, as this site refuses the option"
    need, default = sizes.need(option), sizes.default(option)
    if not (amount := asked_for(largest.resources, option)):
        why = "too few calls have ended" if need.own else "nothing is known of the function yet"
        figure = f" of {in_words(option, default)}" if default else ""
        return f"takes the site's default{figure}, as {why}"
    sources = [f"{plural(need.own, 'job')} of this run"] if need.own else []
    sources += [f"{plural(need.earlier, 'job')} of earlier runs"] if need.earlier else []
    why = f"judging by {' and '.join(sources)}" if sources else "as nothing is known of the function yet"
    other_kill = need.is_guess and state.figures.most_that_was_too_little(option)
    if had := (sizes.least(option) >= amount and sizes.exceeded(option)) or other_kill:
        why = f"as a call ran out of {'memory' if option == 'mem' else option} with {in_words(option, had)}"
    ceiling = " (the most that is allowed)" if amount >= sizes.ceiling(option) else ""
    return f"asks for {_span(option, submissions)}{ceiling}, {why}"


def _span(option: str, submissions: Iterable[Submission]) -> str:
    amounts = sorted(filter(None, (asked_for(each.resources, option) for each in submissions)))
    return " to ".join(dict.fromkeys(in_words(option, each) for each in (amounts[0], amounts[-1])))


def _billing(state: RunState, submissions: list[Submission]) -> str:
    """Some sites give memory only together with CPUs."""
    for each in sorted(submissions, key=lambda each: asked_for(each.resources, "mem") or 0, reverse=True):
        is_grown = "mem" in learned_in(state.manifest, each.pool) or any(it.request.retries for it in each.batches())
        mem, asked = asked_for(each.resources, "mem") or 0, cpus_on_node(each.resources)
        if (
            is_grown
            and (cpus := state.known_limits(each.pool).cpus_for(mem)) > asked
            and not each.resources.get("exclusive")
        ):
            return (
                f". This site gives memory by the CPU, so a job with {in_words('mem', mem)} is given and billed for "
                f"{cpus} CPUs, where it asks for {asked}. Retry's max_mem puts a limit on that"
            )
    return ""
