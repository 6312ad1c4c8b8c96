"""The scheduler through the services: order, reasons, topology, regions and spot."""

from datetime import timedelta

import pytest
import structlog

from gardu.protocol.agent import Wiring
from gardu_server.billing.metering import usage
from gardu_server.core.errors import Invalid
from gardu_server.jobs.scheduling import service as scheduler
from tests.support.invariants import complaints
from tests.support.recovery import on_sqlite
from tests.support.world import PRICE_IDR, Node

WHOLE = {"gpus_per_node": 8}
ALL = {"nodes": 2, "gpus_per_node": 8}


def test_a_waiting_job_says_why_where_and_when_and_nothing_of_others(world):
    other, customer = world.customer(), world.customer()
    running = other.start(name="rahasia", max_runtime=600, grace_period=10, **ALL)
    ahead = other.start(name="rahasia", max_runtime=60, grace_period=0, **ALL)
    waiting = customer.start(after=customer.submit(max_runtime=300, grace_period=0, **ALL))
    first, second = reversed(customer.http.get("/v1/jobs").json()["items"])
    start = world.now.replace(microsecond=0) + timedelta(seconds=611)

    assert (first["reason"]["code"], second["reason"]["code"]) == ("no_capacity", "dependency")
    places = [customer.job(first["id"]).queue, other.job(ahead).queue, customer.job(waiting).queue]
    assert [(p.position, (p.estimated_start_at - start).seconds) for p in places] == [
        (1, 0),
        (2, 300),
        (3, 360),
    ]
    shown = str([first, second, customer.http.get(f"/v1/jobs/{first['id']}/events").json()])
    assert not [word for word in ("rahasia", other.org_id, running, ahead) if word in shown]
    customer.cancel(first["id"])
    world.settle()
    assert (other.job(ahead).queue.position, customer.job(first["id"]).queue) == (1, None)


def test_past_use_counts_against_an_organisation_and_fades(new_world):
    world = new_world(nodes=1, node_dead_seconds=86400)
    heavy, light, third = (world.customer(10**9) for _ in range(3))
    used = heavy.start(**WHOLE)
    world.run_for(6000, 300)
    world.finish(used)
    third.start(**WHOLE)
    theirs = heavy.submit(**WHOLE)
    world.run_for(1)
    mine = light.start(**WHOLE)
    world.run_for(60, 60)
    assert (light.job(mine).queue.position, heavy.job(theirs).queue.position) == (1, 2)
    before = world.read(usage.recent_gpus_by_account)[heavy.org_id, "cpu", False]
    world.now += timedelta(days=1)
    after = world.read(usage.recent_gpus_by_account)[heavy.org_id, "cpu", False]
    assert (before, after) == pytest.approx((8 * (1 - 0.5 ** (6000 / 86400)), before / 2), rel=0.01)


@on_sqlite
def test_a_gang_keeps_its_turn_between_passes_while_short_jobs_fill_in(world):
    customer, other = world.customer(), world.customer()
    first = customer.start(max_runtime=100, grace_period=0, **WHOLE)
    gang = customer.start(max_runtime="2d", **ALL)
    long, short = (other.submit(max_runtime=s, grace_period=0, **WHOLE) for s in (101, 50))
    world.run_for(20, 10)
    assert [other.job(job).state for job in (long, short)] == ["queued", "running"]
    world.run_for(82, 2)
    assert [customer.job(job).state for job in (first, gang)] == ["failed", "running"]


def test_an_operators_topology_decides_where_gangs_may_go(new_world):
    world = new_world(nodes=0)
    world.nodes = [Node(world, name, 1, leaf=name[0]) for name in ("a1", "b1", "b2", "c1")]
    customer = world.customer()
    with pytest.raises(Invalid, match="topology: no InfiniBand leaf has 3 × 1 cpu"):
        customer.submit(nodes=3, topology="leaf")
    assert customer.job(customer.start(nodes=2)).attempts[0].nodes == ["b1", "b2"]
    waiting = customer.start(nodes=2, topology="Leaf")
    assert customer.reason(waiting) == "topology"
    assert world.admin.put("/v1/admin/nodes/c1/topology", json={"leaf": "A"}).json()["leaf"] == "a"
    world.settle()
    assert customer.job(waiting).attempts[0].nodes == ["a1", "c1"]
    world.admin.put("/v1/admin/nodes/c1/topology", json={"fabric": "other"})
    with pytest.raises(Invalid, match="nodes: no region or fabric has more than 3"):
        customer.submit(nodes=4)


def test_a_job_gets_the_gpus_that_its_node_says_are_joined(new_world):
    world = new_world(nodes=0)
    wiring = Wiring(nvlink=[0, 1, 2, 1], pcie_switch=[0, 0, 2, 2], numa=[0] * 4)
    world.nodes = [node := Node(world, "a", 4, wiring=wiring)]
    customer = world.customer()
    assert node.process_of(customer.start(gpus_per_node=2)).assignment.devices == [1, 3]
    with pytest.raises(Invalid, match="no NVLink domain has 1 × 3"):
        customer.submit(gpus_per_node=3, topology="nvlink")


def test_a_jobs_checkpoints_and_outputs_stay_in_its_region(new_world, tmp_path):
    world = new_world(nodes=0, region_stores={"batam": str(tmp_path)})
    world.nodes = batam, _ = [Node(world, name, 1, region=name) for name in ("batam", "jakarta")]
    customer = world.customer()
    pinned = customer.start(region="batam")
    route = f"/v1/agent/attempts/{batam.process_of(pinned).assignment.attempt_id}/output?path=a"
    world.http(batam.credential).put(route, content=b"private")
    world.finish(pinned)
    [output] = customer.http.get(f"/v1/jobs/{pinned}/outputs").json()["items"]
    assert customer.http.get(f"/v1/jobs/{pinned}/outputs/{output['id']}").content == b"private"
    roots = tmp_path, world.platform.settings.data_dir
    assert [len(list(root.rglob(output["sha256"] + ".*"))) for root in roots] == [1, 0]

    roaming = customer.start()
    world.run_for(2)
    batam.checkpoint(roaming)
    batam.is_silent = True
    world.run_for(20)
    assert (customer.job(roaming).state, customer.reason(roaming)) == ("queued", "no_capacity")


def test_spot_has_its_own_price(world):
    def prices(**body):
        answer = world.admin.put("/v1/admin/gpu-types/cpu/price", json=body)
        estimate = customer.http.post("/v1/estimates", json={"command": "x", "tier": "spot"})
        return answer.status_code, estimate.json()["price_idr_per_hour"]

    customer = world.customer()
    assert prices(price_idr_per_gpu_hour=1001) == (200, 500)
    assert prices(price_idr_per_gpu_hour=1000, spot_price_idr_per_gpu_hour="Rp300") == (200, 300)
    assert prices(price_idr_per_gpu_hour=1000, spot_price_idr_per_gpu_hour=1001) == (422, 300)
    [listed] = customer.http.get("/v1/gpu-types").json()["items"]
    assert listed["spot_price_idr_per_gpu_hour"] == 300


def test_the_freshest_spot_job_gives_way_with_its_grace_period_and_comes_back(world):
    thrifty, customer = world.customer(), world.customer()
    stale, fresh = (thrifty.start(tier="spot", grace_period=5, **WHOLE) for _ in range(2))
    world.run_for(10)
    world.nodes[1].checkpoint(fresh)
    urgent = customer.start(**WHOLE)
    assert (thrifty.job(fresh).state, thrifty.reason(fresh)) == ("stopping", "preempted")
    world.run_for(4)
    assert customer.job(urgent).state == "queued"
    world.run_for(1)
    assert [customer.job(urgent).state, thrifty.job(fresh).state] == ["running", "queued"]
    world.finish(urgent)
    first, second = thrifty.job(fresh).attempts
    assert (first.cost_idr, first.refunded_idr) == (15 * 8 * (PRICE_IDR // 2) // 3600, 0)
    assert (second.reason, len(thrifty.job(stale).attempts), thrifty.reason(stale)) == (
        None,
        1,
        None,
    )
    world.assert_sound()


@on_sqlite
def test_a_spot_job_may_be_preempted_any_number_of_times(new_world):
    world = new_world(nodes=1, max_restarts=0)
    customer = world.customer()
    spot = customer.start(tier="spot", command="polite", **WHOLE)
    for _ in range(3):
        world.finish(customer.start())
    assert (customer.job(spot).state, len(customer.job(spot).attempts)) == ("running", 4)


@pytest.mark.parametrize("change", ["cancel", "quota", "drain", "reserve", "other leader"])
@pytest.mark.every_case_on_postgresql
def test_a_stale_plan_places_nothing_wrongly(new_world, monkeypatch, change):
    world = new_world(nodes=1)
    customer, other = world.customer(), world.customer()
    job_id, real_plan = customer.submit(**WHOLE), scheduler.plan
    changes = {
        "cancel": lambda: customer.cancel(job_id),
        "quota": lambda: customer.set_quota(max_gpus=1),
        "drain": lambda: world.admin.post("/v1/admin/nodes/n0/drain"),
        "reserve": other.reserve,
        "other leader": lambda: other.start(max_runtime=1),
    }

    def plan_slowly(snapshot):
        monkeypatch.undo()
        changes[change]()
        return real_plan(snapshot)

    monkeypatch.setattr(scheduler, "plan", plan_slowly)
    with structlog.testing.capture_logs() as logged:
        scheduler.schedule(world.platform)
    assert (customer.job(job_id).attempts, complaints(logged)) == ([], [])


def test_a_launch_that_fails_amid_a_batch_spares_the_others(world):
    customer = world.customer()
    assert customer.http.put("/v1/secrets/TOKEN", json={"value": "a-long-token"}).is_success
    jobs = [customer.submit(), customer.submit(secrets="TOKEN"), customer.submit()]
    follower = customer.submit(after=jobs[1])
    assert customer.http.delete("/v1/secrets/TOKEN").is_success
    with structlog.testing.capture_logs() as logged:
        world.settle()
    assert [customer.job(job).state for job in jobs] == ["running", "failed", "running"]
    reasons = customer.reason(jobs[1]), customer.reason(follower)
    assert (reasons, complaints(logged)) == (("secret_missing", "dependency_failed"), [])
    world.assert_sound()
