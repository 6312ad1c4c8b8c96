"""Where jobs with no GPU go, and that jobs with GPUs never notice them."""

import random

import pytest

from gardu_server.fleet import spare
from gardu_server.jobs.scheduling.policy.forecast import forecast
from gardu_server.jobs.scheduling.policy.plan import plan
from tests.support.snapshots import HOUR, booked, hosts, job, outcome, run, snapshot


def nodes(count=1, spare_cpus=0, **traits):
    """Each has 8 GPUs, with a share of 2 processors and 2 GiB."""
    aside = {"spare_millicpus": spare_cpus * 1000, "spare_memory_mib": spare_cpus * 1024}
    return hosts(count, millicpus=16_000, memory_mib=16 * 1024, **aside | traits)


def waiting(name, cpus, count=1, **fields):
    return job(name, count, 0, millicpus=cpus * 1000, memory_mib=1024, **fields)


def running(name, cpus, host=0, **fields):
    asks = {"millicpus": cpus * 1000, "memory_mib": 1024, "quota_millicpus": cpus * 1000}
    return run(name, {host: []}, **asks, **fields)


FULL, HALF = run("g", {0: range(8)}), run("g", {0: range(4)})
CASES = {
    "idle-gpus-lend-their-share": (nodes(), [HALF], 8, {0: []}),
    "and-no-more": (nodes(), [HALF], 9, "SPARE"),
    "busy-gpus-lend-nothing": (nodes(), [FULL], 1, "SPARE"),
    "what-a-job-did-not-ask-for": (
        nodes(),
        [FULL._replace(millicpus=1000, memory_mib=1024)],
        15,
        {0: []},
    ),
    "set-aside": (nodes(1, 2), [FULL], 2, {0: []}),
    "set-aside-before-borrowing": (nodes(1, 2) + nodes(), [FULL], 2, {0: []}),
    "the-host-that-gpu-jobs-take-last": (nodes(3), [], 2, {2: []}),
    "not-beside-an-exclusive-job": (nodes(1, 2), [FULL._replace(is_exclusive=True)], 1, "SPARE"),
    "nor-in-an-exclusive-pool": (nodes(is_exclusive=True), [], 1, "SPARE"),
    "one-that-stops-still-counts": (nodes(), [running("c", 16, is_stopping=True)], 1, "SPARE"),
    "another-organisations-machine": (nodes(machine=frozenset({"n0"})), [HALF], 1, "OTHER_ORG"),
}


@pytest.mark.parametrize(("fleet", "runs", "cpus", "expected"), CASES.values(), ids=CASES)
def test_where_it_goes(fleet, runs, cpus, expected):
    assert outcome(fleet, [waiting("j", cpus)], runs) == {"j": expected}


def test_only_as_many_give_way_as_must_and_the_earliest_stay():
    runs = [
        running("old", 6, age=900, unsaved=1),
        running("new", 6, age=10),
        running("small", 2, age=5),
    ]
    assert plan(snapshot(nodes(), [job("g", gpus=4)], runs)).stops.keys() == {"new"}
    assert plan(snapshot(nodes(1, 14), [job("g")], runs)).stops == {}


def test_a_share_that_is_about_to_be_needed_is_not_lent():
    queue = [job("g"), waiting("j", 1)]
    assert outcome(nodes(), queue, [run("a", {0: [0]}, left=60)])["j"] == "SPARE"
    assert outcome(nodes(), queue, [run("a", {0: [0]}, left=HOUR)])["j"] == {0: []}


def test_a_dedicated_machine_is_its_owners():
    queue = [waiting("own", 1), waiting("stranger", 1, org="x")]
    found = snapshot(nodes(1, 4), queue, [running("c", 1)], reservations=[booked({0: range(8)})])
    decided = plan(found)
    assert ([p.job.job_id for p in decided.places], list(decided.stops)) == (["own"], ["c"])


def test_organisations_take_turns():
    queue = [waiting(f"a{n}", 8, org="a", waited=99) for n in range(2)] + [waiting("b", 8, org="b")]
    assert outcome(nodes(), queue) == {"a0": {0: []}, "b": {0: []}, "a1": "SPARE"}


@pytest.mark.parametrize(("waited", "small"), [(599, {0: []}), (600, "SPARE")])
def test_small_jobs_do_not_pass_a_large_one_for_ever(waited, small):
    queue = [waiting("large", 16, waited=waited), waiting("small", 1)]
    assert outcome(nodes(), queue, [running("c", 1, left=HOUR)])["small"] == small


@pytest.mark.parametrize("seed", range(40))
def test_the_plan_for_gpus_is_the_same_without_them_and_no_host_is_overbooked(seed):
    pick = random.Random(seed).choice
    fleet = nodes(2, pick([0, 4])) + nodes(2)
    runs = [run(f"r{h}", {h: range(pick([1, 4]))}, left=pick([60, HOUR])) for h in range(3)]
    queue = [job(f"g{n}", pick([1, 2]), pick([1, 4, 8]), org=pick("ab")) for n in range(3)]
    more_runs = [running(f"c{n}", pick([1, 4, 8]), n % 4) for n in range(6)]
    more = [waiting(f"w{n}", pick([1, 4]), pick([1, 2]), org=pick("ac")) for n in range(4)]
    bare, mixed = snapshot(fleet, queue, runs), snapshot(fleet, more + queue, more_runs + runs)
    alone, together = plan(bare), plan(mixed)
    assert [place for place in together.places if place.job.shape.gpus] == alone.places
    assert together.waits[: len(alone.waits)] == alone.waits
    assert forecast(mixed, together)[: len(alone.waits)] == forecast(bare, alone)
    staying = [one for one in mixed.running if one.job_id not in together.stops]
    staying += [place.job.started(0, place.allocation) for place in together.places]
    left = list(map(spare.whole, fleet))
    for one in staying:
        for host, gpus in one.allocation:
            taken = spare.taken_by(fleet[host], gpus.bit_count(), one.millicpus, one.memory_mib)
            left[host] = left[host].less([taken])
    assert all(room.is_enough for room in left)
