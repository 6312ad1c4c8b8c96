from datetime import timedelta

import pytest

from gardu.protocol.agent import GpuSample, Telemetry
from gardu_server.billing import prices
from gardu_server.fleet.telemetry import advice, service
from gardu_server.identity.permissions import SYSTEM
from tests.support.world import Node

BUSY = {"utilisation_percent": 100, "clock_fraction": 1}
HOT = BUSY | {"clock_fraction": 0.9, "hot_fraction": 1}


def report(node, job, *figures, seconds=10):
    attempt_id = job and node.process_of(job).report.attempt_id
    samples = [
        GpuSample(device=device, attempt_id=attempt_id, seconds=seconds, **figure)
        for device, figure in enumerate(figures)
    ]
    node.link.receive(Telemetry(samples=samples))


def busy(percent):
    return BUSY | {"utilisation_percent": percent}


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        ([BUSY] * 4, {}),
        ([busy(85)] * 4, {}),
        ([{}] * 4, {}),  # A MIG slice reports no utilisation.
        ([BUSY, *[busy(0)] * 3], {"gpus_idle": 3000}),
        ([busy(40)] * 4, {"starved_for_data": 2400}),
        ([HOT] * 4, {"throttled": 400}),
        ([busy(75), *[BUSY] * 3], {"straggler": 750}),
        ([HOT | {"clock_fraction": 0.5}, *[BUSY] * 3], {"straggler": 1500, "throttled": 500}),
    ],
)
def test_the_advice_and_its_price(gpus, expected):
    tallies = {("a", device): advice.Tally() for device in range(4)}
    for count in range(10):
        assert count > 5 or advice.advise([advice.Run(tallies, 4000, True, True)], "en") == []
        for tally, figures in zip(tallies.values(), gpus, strict=True):
            tally.add(GpuSample(device=0, seconds=10, **figures))
    found = advice.advise([advice.Run(tallies, 4000, True, True)], "en")
    assert {one.code: one.wasted_idr for one in found} == pytest.approx(expected, abs=1)
    assert all(" on GPU 0 of a," in one.message for one in found if one.code == "straggler")
    apart = advice.advise([advice.Run(tallies, 4000, is_gang=False, has_gpus=True)], "en")
    assert "straggler" not in [one.code for one in apart]


def test_a_job_shows_its_samples_energy_and_waste_and_no_other_node_can_add_to_them(world):
    world.write(prices.set_price, SYSTEM, "h100", 36_000)
    world.nodes.append(node := Node(world, "g", 2, "h100"))
    customer = world.customer()
    job = customer.start(gpu_type="h100", gpus_per_node=2)
    working = busy(90) | {"energy_joules": 6000, "temperature_c": 71, "memory_used_mib": 900}
    for _ in range(6):
        world.run_for(10, 10)
        report(node, job, working, busy(0))
    forged = GpuSample(device=0, attempt_id=customer.job(job).attempts[0].id, seconds=9, **working)
    world.nodes[0].link.receive(Telemetry(samples=[forged]))
    world.finish(job)

    found = customer.job(job)
    assert (found.energy_kwh, found.cost_idr) == (0.01, 1200)
    assert [(one.code, one.wasted_idr) for one in found.advice] == [("gpus_idle", 600)]
    assert "50% of the time" in found.advice[0].message
    translated = customer.http.get(f"/v1/jobs/{job}", headers={"Accept-Language": "id"}).json()
    assert "menganggur selama 50%" in translated["advice"][0]["message"]
    samples = customer.http.get(f"/v1/jobs/{job}/telemetry").json()["items"]
    figures = ["device", "utilisation_percent", "power_watts", "temperature_c", "memory_used_mib"]
    assert len(samples) == 12
    assert [[sample[name] for name in figures] for sample in samples[:2]] == [
        [1, 0, None, None, None],
        [0, 90, 600, 71, 900],
    ]


def test_idle_timeout_needs_every_gpu_of_every_node_idle_without_a_break(world):
    customer = world.customer()
    job = customer.start(nodes=2, idle_timeout=20, command="polite")
    world.run_for(1)
    for first, second in (0, 50), (0, 0), (50, 0), (0, 0):
        for node, percent in zip(world.nodes, (first, second), strict=True):
            report(node, job, busy(percent))
        assert customer.job(job).state == "running"
    report(world.nodes[0], job, busy(1))
    world.settle()
    assert (customer.job(job).state, customer.reason(job)) == ("failed", "idle")


def test_old_samples_are_merged_without_losing_energy_and_then_expire(world):
    def stored():
        while service.downsample(world.platform):
            pass
        items = world.admin.get("/v1/admin/nodes/n0/telemetry?limit=200").json()["items"]
        return len(items), round(sum(item["energy_kwh"] for item in items), 6), items

    for minute in range(20):
        report(world.nodes[0], None, busy(minute * 5) | {"energy_joules": 36_000}, seconds=60)
        world.now += timedelta(minutes=1)
    assert stored()[:2] == (20, 0.2)
    world.now += timedelta(hours=6)
    count, kwh, items = stored()
    assert (count, kwh, [item["utilisation_percent"] for item in items]) == (
        4,
        0.2,
        [85, 60, 35, 10],
    )
    world.now += timedelta(days=7)
    assert stored()[:2] == (1, 0.2)
    world.now += timedelta(days=83)
    assert stored()[0] == 0
