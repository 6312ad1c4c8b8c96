"""The policy, where more than GPUs decides who may share a host."""

import pytest

from gardu_server.jobs.scheduling.policy.forecast import forecast
from gardu_server.jobs.scheduling.policy.plan import plan
from tests.support.snapshots import DAY, HOUR, NOW, booked, hosts, job, outcome, run, snapshot

SIZED = hosts(1, millicpus=8000, memory_mib=8000)
UNSAFE = hosts(1, machine=frozenset("a"))
HOG = run("hog", {0: [0]}, memory_mib=6000, left=HOUR)
SMALL = run("small", {0: range(7)}, millicpus=1000, memory_mib=1000)
PLAIN = run("plain", {0: [0]})
OWN = PLAIN._replace(job_id="own", org_id="o")
CASES = {
    "just-fits": (SIZED, [HOG], {"memory_mib": 2000}, {0: [1]}),
    "one-mib-short": (SIZED, [HOG], {"memory_mib": 2001}, "RESOURCES"),
    "its-share-fits": (SIZED, [HOG], {"gpus": 2}, {0: [1, 2]}),
    "its-share-does-not": (SIZED, [HOG], {"gpus": 3}, "RESOURCES"),
    "others-take-their-share": (SIZED, [PLAIN], {"millicpus": 7001}, "RESOURCES"),
    "what-others-leave": (SIZED, [SMALL], {"millicpus": 7000}, {0: [7]}),
    "the-emptier-host": (SIZED * 2, [HOG], {"gpus": 3}, {1: [0, 1, 2]}),
    "the-larger-host": (SIZED + hosts(1, memory_mib=9000), [], {"memory_mib": 9000}, {1: [0]}),
    "agent-does-not-say": (hosts(1, millicpus=0), [], {"millicpus": 100}, "CAPACITY"),
    "has-never-booted": (hosts(1), [PLAIN], {"millicpus": 10**6}, {0: [1]}),
    "unpowered-gpus-have-a-share": (
        hosts(1, 2, unpowered_gpus=6, memory_mib=8000),
        [PLAIN],
        {"memory_mib": 7000},
        {0: [1]},
    ),
    "beside-its-own": (UNSAFE, [OWN], {}, {0: [1]}),
    "beside-a-stranger": (UNSAFE, [PLAIN], {}, "OTHER_ORG"),
    "on-its-machine": (UNSAFE * 2, [PLAIN], {}, "OTHER_ORG"),
    "on-another-machine": (UNSAFE + hosts(1, machine=frozenset("b")), [PLAIN], {}, {1: [0]}),
    "two-are-there-already": (UNSAFE * 2, [OWN, run("r", {1: [0]})], {}, "OTHER_ORG"),
    "on-a-cordoned-node-there": (
        UNSAFE,
        [run("r", {}, also_on=((0, 0),))._replace(gpus=1)],
        {},
        "OTHER_ORG",
    ),
    "while-it-stops": (UNSAFE, [PLAIN._replace(is_stopping=True)], {}, "OTHER_ORG"),
    "kept-for-the-first": (hosts(1, machine=frozenset("a"), only_org_id="x"), [], {}, "FIRST_ORG"),
    "mixed-gang": (hosts(1) + hosts(1, has_gang_network=False), [], {"nodes": 2}, "MIXED_NETWORKS"),
    "unmixed-gang": (
        hosts(1) + hosts(2, has_gang_network=False),
        [],
        {"nodes": 2},
        {1: [0], 2: [0]},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_job_joins_others_only_where_it_may(case):
    fleet, running, fields, expected = CASES[case]
    assert outcome(fleet, [job("j", **{"gpus": 1} | fields)], running) == {"j": expected}


def test_one_pass_counts_the_jobs_that_it_has_placed():
    queue = [job("a", gpus=1, org="x", waited=9), job("b", gpus=1), job("c", gpus=1, org="x")]
    answers = outcome(UNSAFE, queue)
    assert (answers["a"], answers["b"]) == ({0: [0]}, "OTHER_ORG")
    queue = [job(name, gpus=1, memory_mib=3000) for name in "abc"]
    assert outcome(SIZED, queue) == {"a": {0: [0]}, "b": {0: [1]}, "c": "RESOURCES"}


@pytest.mark.parametrize(("limit_s", "expected"), [(HOUR, {0: [2]}), (HOUR + 1, "SET_ASIDE")])
def test_a_machine_empties_for_the_second_organisation(limit_s, expected):
    queue = [job("second", gpus=2, waited=DAY), job("more", gpus=1, org="other", limit_s=limit_s)]
    running = [run("first", {0: [0, 1]}, left=HOUR)]
    assert outcome(UNSAFE, queue, running) == {"second": "OTHER_ORG", "more": expected}
    assert plan(snapshot(UNSAFE, queue, running)).starts_s["second"] == NOW + HOUR


def test_also_behind_jobs_that_have_no_limit():
    queue = [job("second", gpus=1, waited=DAY), job("more", gpus=1, org="other")]
    assert outcome(UNSAFE, queue, [PLAIN]) == {"second": "OTHER_ORG", "more": "SET_ASIDE"}


@pytest.mark.parametrize(("limit_s", "expected"), [(HOUR, {0: [1]}), (HOUR + 1, "SET_ASIDE")])
def test_backfill_leaves_the_memory_that_is_promised(limit_s, expected):
    queue = [job("large", gpus=1, memory_mib=7500, waited=DAY), job("j", gpus=1, limit_s=limit_s)]
    assert outcome(SIZED, queue, [HOG]) == {"large": "RESOURCES", "j": expected}


def test_the_forecast_counts_memory_and_other_organisations():
    queue = [job(name, gpus=1, memory_mib=6000, limit_s=HOUR) for name in "abc"]
    taken = snapshot(SIZED, queue, [HOG])
    assert [at_s - NOW for _, at_s in forecast(taken, plan(taken))] == [HOUR, 2 * HOUR, 3 * HOUR]
    running = [run("short", {0: [0]}, left=60), run("long", {0: [1]}, left=HOUR)]
    taken = snapshot(UNSAFE, [job(name, gpus=1, limit_s=DAY) for name in "ab"], running)
    assert [at_s - NOW for _, at_s in forecast(taken, plan(taken))] == [HOUR, HOUR]


def spot(name, devices_by_host, **fields):
    return run(name, devices_by_host, is_spot=True, grace_s=30, **fields)


PREEMPTIONS = {
    "the-one-with-the-memory": (
        SIZED,
        [spot("cheap", {0: [0]}, unsaved=1), spot("hog", {0: [1]}, memory_mib=6000)],
        {"memory_mib": 4000},
        {"hog"},
    ),
    "all-strangers-on-the-machine": (
        UNSAFE * 2,
        [spot("a", {0: [0]}), spot("b", {1: [0]})],
        {},
        {"a", "b"},
    ),
    "none-beside-an-on-demand-stranger": (UNSAFE, [PLAIN, spot("a", {0: [1]})], {}, set()),
    "none-if-memory-stays-short": (SIZED, [HOG, spot("a", {0: [1]})], {"memory_mib": 2001}, set()),
}


@pytest.mark.parametrize("case", PREEMPTIONS)
def test_spot_jobs_give_way_for_more_than_gpus(case):
    fleet, running, fields, expected = PREEMPTIONS[case]
    decided = plan(snapshot(fleet, [job("j", gpus=1, **fields)], running))
    assert (set(decided.stops), decided.places) == (expected, [])


def test_a_reservation_has_its_share_and_no_more():
    reservations = [booked({0: range(4)})]
    for org, fields in ("o", {"reservation_id": "res"}), ("x", {}):
        for memory_mib, starts in (4000, True), (4001, False):
            queue = [job("j", gpus=1, org=org, memory_mib=memory_mib, **fields)]
            assert bool(plan(snapshot(SIZED, queue, reservations=reservations)).places) == starts
    outside = [run("r", {0: [7]}, memory_mib=4000)]
    assert outcome(SIZED, [job("j", gpus=4)], outside, reservations=reservations) == {
        "j": {0: [0, 1, 2, 3]}
    }


@pytest.mark.parametrize(("fleet", "asks"), [(UNSAFE, {}), (SIZED, {"memory_mib": 5000})])
def test_what_would_keep_a_reservations_owner_out_ends_in_time(fleet, asks):
    soon, later = ([booked({0: range(4)}, starts_in=s, ends_in=DAY)] for s in (30, HOUR))
    for limit_s, starts in (HOUR - 60, True), (HOUR, False):
        queue = [job("j", gpus=1, org="x", limit_s=limit_s, **asks)]
        assert bool(plan(snapshot(fleet, queue, reservations=later)).places) == starts

    def stops(running, reservations):
        decided = plan(snapshot(fleet, [], [running], reservations=reservations))
        return [cause.name for cause in decided.stops.values()]

    assert stops(spot("r", {0: [7]}, **asks), later) == []
    assert stops(spot("r", {0: [7]}, **asks), soon) == ["PREEMPTED"]
    assert stops(run("r", {0: [7]}, age=0, left=HOUR, **asks), soon) == ["RESERVATION_BEGINS"]
    assert stops(run("r", {0: [7]}, age=HOUR, **asks), soon) == []
