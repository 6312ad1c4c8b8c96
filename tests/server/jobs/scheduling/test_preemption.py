from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gardu_server.jobs.scheduling.policy.plan import plan
from gardu_server.jobs.scheduling.policy.snapshot import Allowance
from tests.support.snapshots import DAY, HOUR, hosts, job, outcome, run, snapshot


def spot(name, devices_by_host, unsaved=100, **fields):
    return run(name, devices_by_host, age=DAY, unsaved=unsaved, is_spot=True, grace_s=30, **fields)


def victims(fleet, queue, running, *allowances):
    return sorted(plan(snapshot(fleet, queue, running, *allowances)).stops)


WHOLE = range(8)
CASES = {
    "the-most-recently-saved": (1, [spot("a", {0: WHOLE}, 600), spot("b", {1: WHOLE}, 5)], ["b"]),
    "one-before-two-fresher": (
        1,
        [spot("a", {0: range(4)}, 1), spot("b", {0: range(4, 8)}, 1), spot("c", {1: WHOLE}, 999)],
        ["c"],
    ),
    "one-gang-before-two-jobs": (
        2,
        [spot("a", {0: WHOLE}, 1), spot("b", {1: WHOLE}, 1), spot("c", {2: WHOLE, 3: WHOLE}, 999)],
        ["c"],
    ),
    "never-on-demand": (1, [run("a", {0: WHOLE}), spot("b", {1: WHOLE}, 999)], ["b"]),
    "not-in-vain": (2, [run("a", {0: [0]}), spot("b", {1: WHOLE})], []),
    "not-while-one-is-leaving": (
        1,
        [spot("a", {0: WHOLE}), spot("b", {1: WHOLE}, is_stopping=True)],
        [],
    ),
    "not-if-a-job-is-about-to-end": (1, [spot("a", {0: WHOLE}), run("b", {1: WHOLE}, left=30)], []),
    "a-grace-period-ahead": (2, [spot("a", {0: WHOLE}), run("b", {1: WHOLE}, left=30)], ["a"]),
    "and-no-sooner": (2, [spot("a", {0: WHOLE}), run("b", {1: WHOLE}, left=31)], []),
}


@pytest.mark.parametrize("case", CASES)
def test_who_is_preempted(case):
    nodes, running, expected = CASES[case]
    fleet = hosts(1 + max(host for found in running for host, _ in found.allocation))
    assert victims(fleet, [job("j", nodes)], running) == expected


def test_nobody_is_preempted_for_spot_or_for_a_job_that_could_not_start():
    running = [spot("a", {0: WHOLE}), spot("b", {1: WHOLE}, 999)]
    assert victims(hosts(2), [job("j", is_spot=True)], running) == []
    assert victims(hosts(2), [job("j", hold_idr=1)], running, {"o": Allowance(0)}) == []
    assert victims(hosts(2), [job("j"), job("k")], running, {"o": Allowance(0, gpus=8)}) == ["a"]


def test_one_victim_makes_room_for_several_jobs():
    running = [spot("a", {0: WHOLE}), spot("b", {1: WHOLE}, 999)]
    assert victims(hosts(2), [job(f"j{n}", gpus=1) for n in range(8)], running) == ["a"]


def test_gpus_that_are_being_cleared_go_to_nobody_else():
    queue = [job("j", waited=HOUR), job("late", gpus=1), job("s", gpus=1, is_spot=True)]
    found = outcome(hosts(1), queue, [spot("a", {0: range(4)}, is_stopping=True)])
    assert (found["j"], {type(why) for why in found.values()}) == ("MAKING_ROOM", {str})


@pytest.mark.parametrize(("left", "expected"), [(HOUR, {1: list(WHOLE)}), (60, "SET_ASIDE")])
def test_spot_fills_gpus_that_are_kept_for_a_gang_unless_it_needs_them_soon(left, expected):
    queue = [job("gang", 2), job("s", is_spot=True)]
    assert outcome(hosts(2), queue, [run("a", {0: WHOLE}, left=left)])["s"] == expected


@given(
    st.lists(st.tuples(st.integers(0, 1), st.integers(1, 4), st.integers(1, 50)), max_size=9),
    st.integers(1, 8),
)
def test_for_one_node_no_other_victims_are_fewer_or_lose_less(jobs, wanted):
    used, running = [0, 0], []
    for number, (host, gpus, unsaved) in enumerate(jobs):
        if used[host] + gpus <= 8:
            running.append(spot(str(number), {host: range(used[host], used[host] + gpus)}, unsaved))
            used[host] += gpus

    def cost(leaving):
        return len(leaving), sum(found.gpus * jobs[int(found.job_id)][2] for found in leaving)

    def suffices(leaving):
        staying = [found for found in running if found not in leaving]
        return any(
            sum(f.gpus for f in staying if f.allocation[0][0] == h) <= 8 - wanted for h in (0, 1)
        )

    every = [some for count in range(len(running) + 1) for some in combinations(running, count)]
    chosen = victims(hosts(2), [job("j", gpus=wanted)], running)
    leaving = [found for found in running if found.job_id in chosen]
    assert suffices(leaving)
    assert cost(leaving) == min(map(cost, filter(suffices, every)))


def test_a_spot_job_that_has_made_room_is_not_put_straight_back():
    running = [run("a", {0: WHOLE}, left=DAY), run("b", {1: WHOLE}, is_stopping=True)]
    queue = [job("all", 3, waited=DAY), job("two", 2, limit_s=60), job("s", is_spot=True)]
    found = outcome(hosts(3), queue, running)
    assert (found["two"], found["s"]) == ("MAKING_ROOM", "CAPACITY")
