"""Seeded scenarios with several runs and processes. `scenarios/promises.py` says what must hold in each.

SLURMFUN_TEST_EXAMPLES is how many seeds are played, and SLURMFUN_TEST_FIRST_SEED is the first of them.
"""

import os
from collections import defaultdict

import pytest
from scenarios.scenario import features_of, play

FIRST = int(os.environ.get("SLURMFUN_TEST_FIRST_SEED", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("SLURMFUN_TEST_EXAMPLES", 150)))


@pytest.mark.timeout(300 + len(SEEDS))
def test_the_promises_hold_in_random_scenarios():
    seeds_by_promise, shortest = defaultdict(list), {}
    for seed in SEEDS:
        broken, history = play(seed)
        for first in broken[:1]:  # The others may only follow from it.
            seeds_by_promise[first.promise].append(seed)
            if first.promise not in shortest or len(history) < len(shortest[first.promise][2]):
                shortest[first.promise] = seed, first, history
    for seed, broken, history in shortest.values():
        print(f"\nSeed {seed}, with {features_of(seed)}:", *history, broken.explain(), sep="\n")
        print(f"To play it again, set SLURMFUN_TEST_FIRST_SEED={seed} and SLURMFUN_TEST_EXAMPLES=1.")
    assert not seeds_by_promise, "\n".join(f"{promise}: seeds {seeds}" for promise, seeds in seeds_by_promise.items())


def test_the_scenarios_notice_an_input_that_is_deleted_too_soon(monkeypatch):
    monkeypatch.setattr("slurmfun._core.between.deletion.is_unfinished", lambda stage: False)
    seeds = (seed for seed in range(300) if {"deletion", "pipelines"} <= set(features_of(seed)))
    assert any("input is deleted" in broken.promise for seed in seeds for broken in play(seed)[0])


def test_a_run_that_was_never_read_gives_no_empty_result():
    """In this scenario the link is cut during `attach`, and then the process leaves."""
    assert play(79922)[0] == []


@pytest.mark.parametrize("seed", [200130, 200649])
def test_a_slot_follows_its_worker_from_a_run_that_is_gone(seed):
    assert play(seed)[0] == []


def test_follow_up_jobs_do_not_use_up_each_others_rounds():
    assert play(68251)[0] == []


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_seed_always_takes_the_same_course(seed):
    assert play(seed)[1] == play(seed)[1]
