"""Learning how a run stands without driving it. What is found out stays in memory."""

from __future__ import annotations

import time

from slurmfun._core import verdicts
from slurmfun._core.plan import Plan
from slurmfun._format import claims
from slurmfun._format.events import Accepted
from slurmfun._runs import sending
from slurmfun._runs.view import View
from slurmfun._site import files


async def read(view: View) -> None:
    await view.refresh(verify=False)
    for id in list(view.state.unconfirmed):
        if receipt := await view.site.link.call(claims.holder_of, view.directory.layout.receipt(id)):
            answer = sending.from_receipt(receipt)
            view.state.apply([Accepted(id, answer.array, answer.cluster)] if answer.array else [])
            await view.read_journals(verify=False)


async def observe(view: View) -> None:
    """Ask the scheduler once, and judge the jobs that have ended while nobody drove the run."""
    state, site = view.state, view.site
    if state.manifest["scheduler"] == "local" and (
        site.host or await site.link.call(files.is_leased, view.directory.layout.lease, "")
    ):
        return
    try:
        view.watch_jobs(lambda: None, within=0.05)
        view.hurry_accounting()
        await view.hear_from_scheduler()
        view.take_statuses()
    finally:
        view.unwatch()
    await judge(view)


async def judge(view: View) -> None:
    state = view.state
    await view.read_journals(verify=False)
    while True:
        # Accounting has had the one chance that a look gives it.
        verdicts.judge_jobs(state, plan := Plan(), time.monotonic(), wait_for_steps=False)
        state.apply(plan.events)
        await view.directory.inspect(plan.inspect)
        if not plan.events and not plan.inspect:
            return
