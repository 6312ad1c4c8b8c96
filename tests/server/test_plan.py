from collections import Counter
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gardu_server.scheduling.plan import Allowance, Host, Place, Request, Snapshot, plan
from tests.support.world import START

RICH = Allowance(available_idr=10**9)
GANG = {"job_id": "j", "org_id": "o", "gpu_type": "h200", "nodes": 2, "gpus_per_node": 2}


def host(name, free, gpu_type="h200", region="jakarta"):
    return Host(name, gpu_type, region, 8, tuple(range(free)))


ROOMY = [host("a", 2), host("b", 2)]
CASES = {
    "whole-gang-fits": (ROOMY, {}, RICH, {"a": (0, 1), "b": (0, 1)}),
    "fullest-nodes-first": (
        [host("a", 8), host("b", 3), host("c", 2)],
        {},
        RICH,
        {"c": (0, 1), "b": (0, 1)},
    ),
    "one-gpu-short": ([host("a", 8), host("b", 1)], {}, RICH, "no_capacity"),
    "other-type": ([host("a", 2), host("b", 2, "l4")], {}, RICH, "no_capacity"),
    "split-regions": ([host("a", 2), host("b", 2, region="batam")], {}, RICH, "no_capacity"),
    "pinned-elsewhere": (ROOMY, {"region": "batam"}, RICH, "no_capacity"),
    "gpu-quota": (ROOMY, {}, Allowance(1, gpus=3), "quota_exceeded"),
    "hours-quota": (ROOMY, {"least_gpu_seconds": 5}, Allowance(1, gpu_seconds=4), "quota_exceeded"),
    "one-rupiah-short": (ROOMY, {"hold_idr": 101}, Allowance(100), "insufficient_funds"),
    "just-enough": (ROOMY, {"hold_idr": 100}, Allowance(100, gpus=4), {"a": (0, 1), "b": (0, 1)}),
    "too-early": (ROOMY, {"not_before": START + timedelta(seconds=1)}, RICH, "backoff"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_gang_is_placed_whole_or_told_why_not(case):
    hosts, changes, allowance, expected = CASES[case]
    [decision] = plan(Snapshot(START, hosts, [Request(**GANG | changes)], {"o": allowance}))
    assert (decision.devices_by_host if isinstance(decision, Place) else decision.code) == expected


def test_a_restart_goes_first_avoids_suspect_nodes_and_keeps_room_for_itself():
    def outcome(hosts, **changes):
        small = Request("small", "o", "h200", 1, 1)
        restart = Request(**GANG | changes, is_restarting=True)
        decisions = plan(Snapshot(START, hosts, [small, restart], {"o": RICH}))
        return {d.job_id: list(d.devices_by_host) for d in decisions if isinstance(d, Place)}

    assert outcome(ROOMY) == {"j": ["a", "b"]}
    assert outcome([*ROOMY, host("c", 8)], suspect_hosts={"a"}) == {"j": ["b", "c"], "small": ["a"]}
    assert outcome([host("a", 2), host("b", 1)]) == {}
    assert outcome([host("a", 2)]) == {"small": ["a"]}  # It cannot resume until a node is back.


@given(
    free=st.lists(st.integers(0, 8), max_size=6),
    shapes=st.lists(
        st.tuples(st.sampled_from("xy"), st.integers(1, 3), st.integers(1, 8)), max_size=12
    ),
    max_gpus=st.integers(0, 30),
    available_idr=st.integers(0, 3000),
)
def test_no_plan_overbooks_a_gpu_a_quota_or_a_wallet(free, shapes, max_gpus, available_idr):
    hosts = [host(f"h{n}", count) for n, count in enumerate(free)]
    queue = [
        Request(f"j{n}", org, "h200", nodes, gpus, hold_idr=100 * nodes * gpus)
        for n, (org, nodes, gpus) in enumerate(shapes)
    ]
    snapshot = Snapshot(
        START, hosts, queue, dict.fromkeys("xy", Allowance(available_idr, max_gpus))
    )
    decisions = {decision.job_id: decision for decision in plan(snapshot)}
    assert list(decisions.values()) == plan(snapshot)
    unused, taken = {(h.id, device) for h in hosts for device in h.free_devices}, Counter()
    for job in queue:
        if isinstance(decision := decisions[job.job_id], Place):
            assert [len(d) for d in decision.devices_by_host.values()] == [
                job.gpus_per_node
            ] * job.nodes
            for name, devices in decision.devices_by_host.items():
                for device in devices:
                    unused.remove((name, device))
            taken[job.org_id] += job.gpus
    assert all(gpus <= max_gpus and 100 * gpus <= available_idr for gpus in taken.values())
