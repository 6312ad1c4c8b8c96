import pytest

from gardu_server.jobs.scheduling.policy.snapshot import Allowance
from tests.support.snapshots import NOW, hosts, job, outcome, run

PAIR = {0: [0, 1], 1: [0, 1]}
TWO = hosts(2, gpus=2)
CASES = {
    "whole-gang-fits": (TWO, {}, None, PAIR),
    "one-gpu-short": (hosts(1) + hosts(1, gpus=1), {}, None, "CAPACITY"),
    "other-type": (hosts(1) + hosts(1, gpu_type="l4"), {}, None, "CAPACITY"),
    "split-regions": (hosts(1) + hosts(1, region="batam"), {}, None, "TOPOLOGY"),
    "split-fabrics": (hosts(1) + hosts(1, fabric="b"), {}, None, "TOPOLOGY"),
    "pinned-elsewhere": (TWO, {"region": "batam"}, None, "CAPACITY"),
    "pinned": (hosts(2, region="batam") + TWO, {"region": "batam"}, None, PAIR),
    "no-leaf-is-known": (TWO, {"topology": "leaf"}, None, "TOPOLOGY"),
    "gpu-quota": (TWO, {}, Allowance(1, gpus=3), "MAX_GPUS"),
    "hours-quota": (TWO, {"least_gpu_seconds": 5}, Allowance(1, gpu_seconds=4), "MONTHLY_HOURS"),
    "one-rupiah-short": (TWO, {"hold_idr": 101}, Allowance(100), "FUNDS"),
    "just-enough": (TWO, {"hold_idr": 100}, Allowance(100, gpus=4), PAIR),
    "too-early": (TWO, {"not_before_s": NOW + 1}, None, "BACKOFF"),
    "after-another": (TWO, {"after": ["first"]}, None, "DEPENDENCY"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_gang_is_placed_whole_or_told_why_not(case):
    fleet, fields, allowance, expected = CASES[case]
    allowances = {"o": allowance} if allowance else {}
    assert outcome(fleet, [job("j", 2, 2, **fields)], [], allowances) == {"j": expected}


def test_small_jobs_fill_the_fullest_nodes_so_that_one_stays_whole():
    busy = [run("a", {1: range(3)}), run("b", {2: range(6)})]
    queue = [
        job(name, gpus=gpus, waited=waited) for name, gpus, waited in [("x", 2, 99), ("y", 4, 9)]
    ]
    assert outcome(hosts(3), [*queue, job("whole")], busy) == {
        "x": {2: [6, 7]},
        "y": {1: [3, 4, 5, 6]},
        "whole": {0: list(range(8))},
    }


def groups(*members):
    return tuple(sum(1 << device for device in group) for group in members)


# Bridges join 0 with 4, and 6 with 7; switches have two GPUs, and sockets four.
LINKS = (
    groups((0, 4), (6, 7), (1,), (2,), (3,), (5,)),
    groups((0, 1), (2, 3), (4, 5), (6, 7)),
    groups(range(4), range(4, 8)),
)


@pytest.mark.parametrize(
    ("free", "gpus", "expected"),
    [
        pytest.param([0, 1, 2, 3, 4], 2, [0, 4], id="nvlink-before-a-switch"),
        pytest.param([1, 2, 3, 4], 2, [2, 3], id="a-switch-before-a-socket"),
        pytest.param([1, 5, 6], 2, [5, 6], id="a-socket-before-any"),
        pytest.param([1, 5], 2, [1, 5], id="any"),
        pytest.param([0, 1, 4, 5, 6, 7], 4, [4, 5, 6, 7], id="a-whole-socket"),
        pytest.param([0, 4, 5], 1, [5], id="one-gpu-spares-a-pair"),
    ],
)
def test_inside_a_node_the_closest_gpus_are_taken(free, gpus, expected):
    busy = [run("a", {0: set(range(8)) - set(free)})]
    assert outcome(hosts(1, links=LINKS), [job("j", gpus=gpus)], busy) == {"j": {0: expected}}


def test_a_job_that_requires_nvlink_waits_for_a_joined_pair():
    busy = [run("a", {0: [0]}, left=60), run("b", {0: [7]}, left=600)]
    queue = [job("j", gpus=2, topology="nvlink", waited=10**4), job("long", gpus=6)]
    assert outcome(hosts(1, links=LINKS), queue, busy) == {"j": "TOPOLOGY", "long": "SET_ASIDE"}


RACKS = [
    *hosts(3, leaf="a", nvlink_domain="big"),
    *hosts(2, leaf="a", nvlink_domain="small"),
    *hosts(4, leaf="b"),
    *hosts(1, leaf="c"),
]


@pytest.mark.parametrize(
    ("nodes", "topology", "expected"),
    [
        pytest.param(2, "fabric", [3, 4], id="the-smallest-domain"),
        pytest.param(3, "nvlink", [0, 1, 2], id="a-domain"),
        pytest.param(4, "nvlink", "TOPOLOGY", id="no-domain-is-so-large"),
        pytest.param(4, "fabric", [5, 6, 7, 8], id="the-smallest-leaf"),
        pytest.param(6, "leaf", "TOPOLOGY", id="no-leaf-is-so-large"),
        pytest.param(6, "fabric", [0, 1, 2, 3, 4, 9], id="as-few-leaves-as-will-do"),
    ],
)
def test_across_nodes_the_tightest_level_is_taken(nodes, topology, expected):
    found = outcome(RACKS, [job("j", nodes, 1, topology=topology)])["j"]
    assert (found if isinstance(found, str) else list(found)) == expected


def test_a_restart_goes_first_avoids_suspect_nodes_and_keeps_room_for_itself():
    def placed(fleet, busy=(), **fields):
        queue = [job("small", gpus=1, waited=99), job("j", 2, 2, is_restarting=True, **fields)]
        found = outcome(fleet, queue, busy).items()
        return {name: list(where) for name, where in found if isinstance(where, dict)}

    assert placed(TWO) == {"j": [0, 1]}
    assert placed(TWO + hosts(1), suspect_hosts=1) == {"j": [1, 2], "small": [0]}
    assert placed(TWO, [run("a", {1: [0]})]) == {}
    assert placed(TWO[:1]) == {"small": [0]}  # It cannot resume until a node is back.


@pytest.mark.parametrize(("limit_s", "host"), [(60, 0), (10**5, 1)])
def test_a_long_job_joins_other_long_ones_so_that_a_node_can_empty(limit_s, host):
    busy = [run("a", {0: range(6)}, left=600), run("b", {1: [0]}, left=10**5)]
    assert list(outcome(hosts(3), [job("j", gpus=1, limit_s=limit_s)], busy)["j"]) == [host]
