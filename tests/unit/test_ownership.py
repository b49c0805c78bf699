"""A job is taken for ours, cancelled or changed only if the queue shows it to be the one that was meant."""

import asyncio
import time

import pytest

from slurmfun._format import owners
from slurmfun._format.owners import Owner
from slurmfun._format.status import UNKNOWN, JobStatus
from slurmfun._jobs.scheduler import Listing, UnavailableError
from slurmfun._jobs.site import Site
from slurmfun._jobs.slurm.parsers import SEPARATOR, parse_account
from slurmfun._jobs.watch import Watch

RUN, SAME_NAME = "fit-20270101-120000-aaaaaa", "fit-20270101-120100-bbbbbb"
OURS = owners.of_submission(RUN, 1).since(1000).until(1001)


def listing(run=RUN, submission=1, *, workdir="/work", script=None, job="7_0", **status):
    script = script or f"{workdir}/{run}/submissions/{submission}.sh"
    log = f"{workdir}/{run}/logs/{submission}/%A_%a.log"
    return Listing("fit", script, log, "/", jobs={job: JobStatus(**{"submitted": 1000} | status)})


def watch_of(owner, job="7_0"):
    return Watch("7", "", {job: JobStatus()}, lambda: None, owner)


@pytest.mark.parametrize(
    ("listed", "is_ours"),
    [
        pytest.param(listing(), True, id="as submitted"),
        pytest.param(listing(workdir="/moved"), True, id="in another work directory"),
        pytest.param(listing(script="/tmp/wrapped"), True, id="with a wrapper's script"),
        pytest.param(listing(submitted=9000, restarts=1), True, id="requeued"),
        pytest.param(listing(SAME_NAME), False, id="a run of the same name"),
        pytest.param(listing(SAME_NAME, script="/tmp/wrapped"), False, id="that with a wrapper's script"),
        pytest.param(listing(submission=11), False, id="a later array of the same run"),
    ],
)
@pytest.mark.parametrize("seen_before", [False, True])
def test_a_runs_job_is_known_by_its_paths(listed, is_ours, seen_before):
    watch = watch_of(OURS)
    if seen_before:
        watch.take_queue({"7": listing()}, 300)
    watch.take_queue({"7": listed}, 300)
    assert watch.statuses["7_0"].state == ("PENDING" if is_ours else UNKNOWN)


def test_adopted_workers_are_known_by_the_paths_of_the_run_that_submitted_them():
    assert listing(script="/tmp/wrapped").belongs_to(owners.of_script(f"/elsewhere/{RUN}/submissions/1.sh"))


@pytest.mark.parametrize(
    ("later", "is_ours"),
    [
        pytest.param({}, True, id="unchanged"),
        pytest.param({"submitted": 1005, "restarts": 1}, True, id="requeued"),
        pytest.param({"submitted": 1005}, False, id="the same script again"),
        pytest.param({"submitted": 1005, "restarts": 1, "script": "/other"}, False, id="another that is requeued"),
    ],
)
def test_any_other_job_is_known_by_when_it_was_submitted(later, is_ours):
    watch = watch_of(Owner(), "7")
    watch.take_queue({"7": listing(job="7")}, 300)
    watch.take_queue({"7": listing(job="7", **later)}, 300)
    assert watch.statuses["7"].state == ("PENDING" if is_ours else UNKNOWN)


def accounting(*starts):
    lines = []
    for state, submitted in starts:
        figures = f"7 {state} 0:0 {submitted} {submitted} {submitted} 1 00:01 0 0 0 0 mem=1G 60 n1 - fit /"
        lines += [f"7_0 {figures}", f"7_0.batch {figures.replace('REQUEUED', 'CANCELLED')}"]
    return parse_account("\n".join(lines).replace(" ", SEPARATOR))["7"]


@pytest.mark.parametrize(
    ("starts", "was_listed", "is_ours"),
    [
        pytest.param([("COMPLETED", 1000)], False, True, id="its own"),
        pytest.param([("FAILED", 10), ("COMPLETED", 1000)], False, True, id="after an older job's"),
        pytest.param([("REQUEUED", 1000), ("COMPLETED", 9000)], True, True, id="requeued unseen"),
        pytest.param([("COMPLETED", 10)], False, False, id="an older job's"),
        pytest.param([("COMPLETED", 990)], True, False, id="one that is only just older"),
        pytest.param([("CANCELLED", 1000), ("COMPLETED", 9000)], False, False, id="a later job's"),
        pytest.param([("CANCELLED", 1000), ("COMPLETED", 1010)], True, False, id="one that is only just later"),
    ],
)
def test_only_its_own_row_in_accounting_says_how_a_job_has_ended(starts, was_listed, is_ours):
    watch = watch_of(OURS)
    if was_listed:
        watch.take_queue({"7": listing()}, 0)
    watch.take_queue({}, 0)
    watch.take_record("7_0", accounting(*starts), time.monotonic())
    assert watch.statuses["7_0"].state == ("COMPLETED" if is_ours else UNKNOWN)


class Scheduler:
    """Gives these listings in turn, and then the last for ever. An exception among them is raised."""

    def __init__(self, *answers, failing_cancels=0):
        self.answers, self.failing_cancels = list(answers), failing_cancels
        self.asked, self.cancelled = 0, []

    async def submit(self, request):
        return "7", ""

    async def queue(self, cluster, others):
        self.asked += 1
        await asyncio.sleep(0)
        if isinstance(answer := self.answers[min(self.asked, len(self.answers)) - 1], Exception):
            raise answer
        return answer

    async def cancel(self, cluster, jobs):
        if self.failing_cancels:
            self.failing_cancels -= 1
            raise UnavailableError("it is down")
        self.cancelled += jobs


@pytest.fixture
def site_with(monkeypatch):
    def make(scheduler):
        monkeypatch.setattr("slurmfun._jobs.site.SlurmAndAllocations", lambda link: scheduler)
        monkeypatch.setattr("slurmfun._jobs.site.sites", set())
        monkeypatch.setattr("slurmfun._jobs.site._BETWEEN_SEARCHES", 0)
        monkeypatch.setattr("slurmfun._jobs.monitor.Monitor.ask_within", lambda self, seconds: None)
        return Site(None)

    return make


async def test_cancellations_share_one_listing_and_spare_the_jobs_of_others(site_with):
    site = site_with(scheduler := Scheduler({"7": listing(), "8": listing(SAME_NAME, job="8_0")}))
    await asyncio.gather(*(site.cancel("", [(id, OURS)]) for id in ["7_0", "8", "8_0"] + ["7"] * 20))
    assert (set(scheduler.cancelled), scheduler.asked) == ({"7_0", "7"}, 1)
    await asyncio.gather(*(site.cancel("", [(str(gone), OURS)]) for gone in range(10, 30)))
    assert (set(scheduler.cancelled), scheduler.asked <= 3) == ({"7_0", "7"}, True)


@pytest.mark.parametrize(("afterwards", "cancelled"), [(listing(), ["7"]), (listing(SAME_NAME), [])])
async def test_a_cancellation_outlasts_an_outage_and_then_looks_again(site_with, monkeypatch, afterwards, cancelled):
    monkeypatch.setattr("slurmfun._jobs.listings._FRESH_SECONDS", 0)
    scheduler = Scheduler({"7": listing()}, UnavailableError("it is down"), {"7": afterwards}, failing_cancels=1)
    await site_with(scheduler).cancel("", [("7", OURS)])
    assert scheduler.cancelled == cancelled


async def test_a_new_job_is_cancelled_once_a_cached_squeue_has_it(site_with):
    site = site_with(scheduler := Scheduler({}, {}, {"7": listing()}))
    await site.submit(None)
    await site.cancel("", [("7", OURS)])
    assert scheduler.cancelled == ["7"]


async def test_a_task_is_cancelled_by_its_plain_id(site_with):
    site = site_with(scheduler := Scheduler({"7": listing(raw_id="9")}))
    await site.cancel("", [("9", Owner())])
    assert scheduler.cancelled == ["9"]
