import io
import random
import zipfile
from datetime import timedelta

import pytest
from sqlalchemy import text

from gardu import ApiError
from gardu.protocol.agent import Join
from gardu_server.core.paging import PageRequest
from gardu_server.fleet import joining, node_admin, pools
from gardu_server.identity.permissions import SYSTEM
from gardu_worker.providers.base import ProviderError, StartFailed
from gardu_worker.providers.shells import ProgramFailed
from tests.support.invariants import assert_nothing_leaks
from tests.support.recovery import on_sqlite
from tests.support.world import Node


def skip(cloud, seconds):
    """Time passes, and the nodes stay in touch."""
    cloud.world.now += timedelta(seconds=seconds)
    cloud.run_for(2)


def pool_of(cloud):
    return cloud.world.read(pools.get, SYSTEM, "p")


@on_sqlite
def test_a_pool_grows_for_a_job_bills_only_its_run_and_shrinks_to_its_minimum(cloud):
    cloud.pool(min_nodes=1, max_nodes=3)
    cloud.run_for(1)
    assert cloud.states() == {"p-1": "ready", "p-2": "standby", "p-3": "standby"}
    cloud.boots_at_once, customer = False, cloud.world.customer()
    job = customer.start(nodes=2, gpus_per_node=8)
    skip(cloud, 300)
    assert (customer.job(job).state, len(cloud.orders)) == ("provisioning", 2)
    cloud.boot()
    cloud.world.settle()
    cloud.run_for(3)
    cloud.world.finish(job)
    assert (customer.job(job).state, customer.job(job).gpu_seconds) == ("succeeded", 48)
    cloud.run_for(1)
    skip(cloud, 55)
    assert len(cloud.orders) == 2
    skip(cloud, 5)
    assert sorted(cloud.states().values()) == ["ready", "standby", "standby"]
    assert len(cloud.orders) == 1
    cloud.world.assert_sound()


@on_sqlite
@pytest.mark.parametrize("provider", ["command", "kubernetes", "slurm"])
def test_a_pool_of_rented_machines_refuses_a_job_with_no_gpu(cloud, provider):
    cloud.pool(provider, min_nodes=int(provider == "command"))
    cloud.run_for(1)
    cloud.world.price_cpus()
    with pytest.raises(ApiError, match="Kubernetes, Slurm, cloud and exclusive pools take none"):
        cloud.world.customer().client.submit({"command": "x", "gpus_per_node": 0})


@on_sqlite
def test_running_nodes_are_used_first_and_jobs_share_one_that_is_booting(new_cloud):
    cloud = new_cloud(nodes=1)
    cloud.boots_at_once, customer = False, cloud.world.customer()
    cloud.pool(gpus_per_node=4)
    jobs = [customer.start(gpus_per_node=gpus) for gpus in (4, 4, 2, 2, 4, 1)]
    placed = [[a.nodes for a in customer.job(job).attempts] for job in jobs]
    assert placed == [[["n0"]], [["n0"]], [["p-1"]], [["p-1"]], [["p-2"]], []]
    assert len(cloud.orders) == 2


def test_a_cancel_while_the_machine_boots_ends_it_and_its_token(cloud):
    cloud.boots_at_once, customer = False, cloud.world.customer()
    cloud.pool(idle_timeout="1h")
    job = customer.start()
    [order] = cloud.orders.values()
    assert customer.cancel(job).state == "cancelled"
    cloud.run_for(1)
    skip(cloud, 10)
    assert (cloud.orders, customer.wallet().held_idr) == ({}, 0)
    with pytest.raises(ApiError, match="wrong, used or expired"):
        Node(cloud.world, "p-1", 8, token=order.join_tokens[0])
    cloud.world.read(assert_nothing_leaks)


def test_a_worker_that_dies_after_the_create_makes_no_second_machine(cloud):
    cloud.pool()
    cloud.errors["created"], customer = KeyboardInterrupt(), cloud.world.customer()
    job = customer.submit()
    with pytest.raises(KeyboardInterrupt):
        cloud.world.settle()
    cloud.errors, cloud.boots_at_once = {}, False
    skip(cloud, 3)
    cloud.boot()
    cloud.world.settle()
    assert (customer.job(job).state, cloud.creates, len(cloud.orders)) == ("running", 2, 1)


@on_sqlite
def test_machines_that_never_come_up_are_free_and_the_tries_slow_down_and_end(new_cloud):
    cloud = new_cloud(max_restarts=1)
    cloud.boots_at_once, customer = False, cloud.world.customer()
    cloud.pool(boot_timeout=100)
    job = customer.start()
    skip(cloud, 101)
    assert (customer.job(job).state, cloud.orders) == ("queued", {})
    skip(cloud, 10)
    assert customer.job(job).state == "provisioning"
    skip(cloud, 101)
    ended = customer.job(job)
    assert (ended.state, ended.reason.code, ended.cost_idr) == ("failed", "provision_failed", 0)
    assert "did not come up within" in pool_of(cloud).last_error
    cloud.world.read(assert_nothing_leaks)


@on_sqlite
def test_a_full_provider_is_only_a_wait_which_the_queues_timeout_ends(new_cloud):
    cloud = new_cloud(max_restarts=0, queue_timeout_seconds=2000)
    cloud.pool()
    cloud.errors["create"], customer = StartFailed("full", "no_capacity"), cloud.world.customer()
    job = customer.start()
    for _ in range(3):
        skip(cloud, 600)
    assert (customer.job(job).state, len(customer.job(job).attempts)) == ("queued", 4)
    skip(cloud, 600)
    assert (customer.job(job).state, customer.reason(job)) == ("failed", "no_capacity")


@on_sqlite
def test_a_gang_that_cannot_get_its_last_machine_does_not_keep_the_others_rented(cloud):
    cloud.pool(max_nodes=3, idle_timeout="1h")
    cloud.room, customer = 2, cloud.world.customer()
    job, rented_seconds = customer.start(nodes=3), 0
    for _ in range(60):
        skip(cloud, 8)
        rented_seconds += 10 * bool(cloud.orders)
    assert customer.job(job).cost_idr == 0
    assert 0 < rented_seconds < 150


@on_sqlite
def test_an_idle_machine_is_replaced_when_its_pool_changes_its_runtime(cloud):
    cloud.pool(min_nodes=1, max_nodes=1, runtime="process")
    cloud.run_for(2)
    cloud.pool(min_nodes=1, max_nodes=1)
    cloud.run_for(3)
    assert [node.hello.runtime for node in cloud.world.nodes] == ["container"]


@on_sqlite
def test_one_stray_that_cannot_be_ended_does_not_shield_the_next(cloud, monkeypatch):
    cloud.pool(min_nodes=1)
    cloud.run_for(1)
    [order], ended = cloud.orders.values(), []
    strays = [order.machine._replace(id=order.machine.id[:-10] + n * 10) for n in "01"]

    def destroy(machine):
        if machine == strays[0]:
            raise ProviderError("it is protected")
        ended.append(machine)

    monkeypatch.setattr(cloud, "machines", lambda: [*strays, order.machine])
    monkeypatch.setattr(cloud, "destroy", destroy)
    skip(cloud, 301)
    assert (ended, pool_of(cloud).last_error) == (strays[1:], "the sweep failed: it is protected")


@on_sqlite
def test_a_machine_that_cannot_be_ended_is_left_to_the_sweep(cloud):
    cloud.pool(min_nodes=1, credentials={"KEY": "open sesame\n"})
    cloud.run_for(1)
    cloud.errors["destroy"] = ProviderError("open sesame is refused")
    cloud.pool(idle_timeout=0)
    cloud.run_for(3)
    assert cloud.states()["p-1"] == "stopping"
    assert pool_of(cloud).last_error == "p-1: *** is refused"
    skip(cloud, 3600)
    assert cloud.states()["p-1"] == "stopping"
    skip(cloud, 86400)
    assert (cloud.states()["p-1"], len(cloud.orders)) == ("standby", 1)
    cloud.errors = {}
    skip(cloud, 301)
    assert cloud.orders == {}


def test_a_lost_machine_is_asked_for_again_and_then_replaced(cloud):
    cloud.pool(min_nodes=1, max_nodes=1, boot_timeout=30)
    cloud.run_for(1)
    [first], cloud.world.nodes[0].is_silent = cloud.orders, True
    cloud.errors["create"] = ProviderError("busy just now")
    cloud.run_for(17)
    assert (cloud.states(), cloud.creates > 1) == ({"p-1": "lost"}, True)
    cloud.errors = {}
    skip(cloud, 31)
    skip(cloud, 10)
    assert (cloud.states(), first in cloud.orders) == ({"p-1": "ready"}, False)


@on_sqlite
def test_each_attempt_on_an_engine_gets_nodes_and_credentials_of_its_own(cloud):
    cloud.pool("slurm", max_nodes=1)
    world, customers = cloud.world, [cloud.world.customer() for _ in range(2)]
    jobs = [customer.start(gpus_per_node=4) for customer in customers]
    waiting = customers[0].start()
    cloud.run_for(2)
    first, second = world.nodes
    assert [
        node.process_of(job).assignment.devices for node, job in zip(world.nodes, jobs, strict=True)
    ] == [[0, 1, 2, 3]] * 2
    route = f"/v1/agent/attempts/{second.process_of(jobs[1]).report.attempt_id}/output?path=a"
    assert world.http(first.credential).put(route).status_code == 404
    assert customers[0].job(waiting).state == "queued"
    world.finish(jobs[0])
    assert world.http(first.credential).put(route).status_code == 401
    cloud.run_for(1)
    assert (first in world.nodes, customers[0].job(waiting).state) == (False, "running")

    second.is_silent = True
    cloud.run_for(17)
    lost, again = customers[1].job(jobs[1]).attempts
    assert (lost.reason.code, lost.refunded_idr) == ("node_lost", lost.cost_idr)
    assert again.nodes != lost.nodes
    world.assert_sound()


def test_a_pod_that_its_job_ran_out_of_memory_is_not_refunded(cloud):
    cloud.pool("slurm")
    customer = cloud.world.customer()
    job = customer.start()
    cloud.run_for(5)
    [node], cloud.errors["check"] = cloud.world.nodes, StartFailed("killed", "out_of_memory")
    node.is_silent = True
    node.link.close()
    cloud.run_for(2)
    ended = customer.job(job)
    assert (ended.state, ended.reason.code, ended.refunded_idr) == ("failed", "out_of_memory", 0)


@on_sqlite
def test_time_in_an_engines_own_queue_is_no_fault(new_cloud):
    cloud = new_cloud(max_restarts=0)
    cloud.pool("slurm", boot_timeout=100)
    cloud.boots_at_once, cloud.is_queued, customer = False, True, cloud.world.customer()
    job = customer.start()
    skip(cloud, 101)
    found = customer.job(job)
    assert (found.state, found.attempts[0].reason.code, cloud.orders) == (
        "queued",
        "no_capacity",
        {},
    )


def test_a_pool_that_shrinks_or_is_deleted_lets_its_jobs_finish(cloud):
    cloud.pool()
    customer = cloud.world.customer()
    job = customer.start(nodes=2)
    cloud.run_for(1)
    with pytest.raises(ApiError, match="'gpus_per_node' cannot change"):
        cloud.pool(gpus_per_node=4)
    cloud.pool(max_nodes=1)
    assert cloud.states() == {"p-1": "ready", "p-2": "cordoned"}
    cloud.world.write(pools.delete, SYSTEM, "p")
    cloud.run_for(3)
    assert (customer.job(job).state, len(cloud.orders)) == ("running", 2)
    cloud.world.finish(job)
    cloud.run_for(4)
    assert (cloud.orders, cloud.states()) == ({}, {})
    assert cloud.world.read(pools.list_pools, SYSTEM, PageRequest()).items == []
    assert cloud.pool().nodes_by_state == {"standby": 2}


def test_reserved_machines_are_up_when_the_window_opens_and_stay_up(cloud):
    cloud.pool(boot_timeout=100, idle_timeout=0)
    customer = cloud.world.customer()
    customer.reserve(starts_at=cloud.world.now + timedelta(seconds=200), duration=100)
    cloud.run_for(1)
    sizes = [len(cloud.orders)]
    for seconds in (110, 150, 60):
        skip(cloud, seconds)
        sizes.append(len(cloud.orders))
    assert sizes == [0, 1, 1, 0]


def test_credentials_are_encrypted_kept_on_a_change_and_never_shown(cloud):
    world = cloud.world
    spec = {"name": "p", "provider": "command", "gpu_type": "cpu", "gpus_per_node": 1}
    spec |= {"max_nodes": 1, "command": {"program": "x"}}
    shown = world.admin.put("/v1/admin/pools/p", json=spec | {"credentials": {"K": "sesame"}}).text
    shown += world.admin.put("/v1/admin/pools/p", json=spec | {"min_nodes": 1}).text
    cloud.run_for(1)
    setup = cloud.setups["p"]
    assert (setup.credentials, setup.spec["server_url"]) == ({"K": "sesame"}, world.url)
    moved = spec | {"command": {"program": "x", "env": {"URL": "elsewhere"}}}
    assert "must be given again" in world.admin.put("/v1/admin/pools/p", json=moved).text
    shown += "".join(world.admin.get(f"/v1/admin/{what}").text for what in ("pools", "audit-log"))
    [row] = world.read(lambda tx: tx.execute(text("SELECT * FROM pools")).all())
    assert "sesame" not in shown + repr([bytes(c) if isinstance(c, memoryview) else c for c in row])
    assert world.admin.put("/v1/admin/pools/q", json=spec).status_code == 422

    (world.platform.settings.data_dir / "encryption.key").unlink()
    skip(cloud, 301)
    assert "GARDU_ENCRYPTION_KEY" in pool_of(cloud).last_error


@on_sqlite
def test_the_wheel_is_given_only_for_a_token_that_still_works(cloud):
    world = cloud.world
    token = world.write(joining.create_token, SYSTEM).token
    wheel = zipfile.ZipFile(io.BytesIO(world.http(token).get("/v1/agent/wheel").content))
    assert "gardu/locale/id/LC_MESSAGES/agent.po" in wheel.namelist()
    world.write(joining.join, Join(token=token, name="n", credential="x" * 32))
    assert world.http(token).get("/v1/agent/wheel").status_code == 401


def join_manual(cloud, count, **hello):
    for number in range(count):
        token = cloud.world.write(joining.create_token, SYSTEM, pool="p").token
        cloud.world.nodes.append(Node(cloud.world, f"m{number}", 8, token=token, **hello))


def test_placement_keeps_to_a_power_budget_also_when_it_is_lowered_or_a_node_fails(cloud):
    world, customer = cloud.world, cloud.world.customer()
    cloud.pool("manual", power_budget_watts=8500, gpu_watts=700)
    join_manual(cloud, 3)
    with pytest.raises(ApiError, match="more than 1 with 8 × cpu within its power budget"):
        customer.submit(nodes=2, gpus_per_node=8)
    jobs = [customer.start(gpus_per_node=4) for _ in range(5)]

    def running():
        return [job for job in jobs if customer.job(job).state == "running"]

    assert running() == jobs[:3]
    world.write(node_admin.drain, SYSTEM, "m0")
    world.run_for(31)
    assert (running(), pool_of(cloud).gpus_in_use) == (jobs[:3], 12)
    cloud.pool("manual", power_budget_watts=5600, gpu_watts=700)
    world.finish(jobs[0])
    assert running() == jobs[1:3]
    world.finish(jobs[1])
    assert running() == jobs[2:4]


def test_an_exclusive_job_has_whole_nodes_and_an_exclusive_pool_takes_no_others(new_cloud):
    cloud = new_cloud(nodes=1)
    world, customer = cloud.world, cloud.world.customer()
    sharer, whole = customer.start(), customer.start(exclusive=True)
    assert (customer.job(whole).state, customer.job(whole).gpus_per_node) == ("queued", 8)
    with pytest.raises(ApiError, match="whole nodes; make it 8"):
        customer.submit(exclusive=True, gpus_per_node=2)
    cloud.pool("manual", exclusive=True)
    join_manual(cloud, 2)
    small = customer.start(gpus_per_node=7), customer.start()
    assert [customer.job(job).attempts[0].nodes for job in (whole, small[0])] == [["m0"], ["n0"]]
    assert customer.job(small[1]).state == "queued"
    world.finish(sharer)
    assert customer.job(small[1]).attempts[0].nodes == ["n0"]


def test_an_image_goes_only_to_a_node_that_runs_containers(new_cloud):
    cloud = new_cloud(nodes=1)
    customer = cloud.world.customer()
    with pytest.raises(ApiError, match="no cpu node runs containers"):
        customer.submit(image="ubuntu")
    cloud.pool("manual", image="gardu-job")
    join_manual(cloud, 1, runtime="container")
    job = customer.start(image="ubuntu:24.04")
    given = cloud.world.nodes[1].process_of(job).assignment
    assert (given.image, given.pool_image) == ("ubuntu:24.04", "gardu-job")


@on_sqlite
def test_through_seeded_disorder_every_job_ends_and_no_machine_is_left(new_cloud):
    cloud, dice = new_cloud(node_dead_seconds=3, sweep_seconds=60), random.Random(0)
    world, customer, jobs = cloud.world, cloud.world.customer(), []
    cloud.pool(max_nodes=3, idle_timeout=3, boot_timeout=8)
    cloud.pool("slurm", "q", max_nodes=2, boot_timeout=8)
    troubles = [ProviderError("away"), StartFailed("broken"), StartFailed("full", "no_capacity")]
    for _ in range(100):
        roll = dice.random()
        if roll < 0.25:
            shape = {"nodes": dice.randint(1, 2), "gpus_per_node": dice.choice([2, 8])}
            jobs.append(customer.submit(**shape, command="polite", max_runtime=dice.randint(1, 9)))
        elif roll < 0.35 and jobs:
            customer.cancel(dice.choice(jobs))
        elif roll < 0.45 and world.nodes:
            dice.choice(world.nodes).is_silent = True
        elif roll < 0.55:
            step = dice.choice(["create", "created", "check", "destroy"])
            cloud.errors = {step: dice.choice(troubles)}
        elif roll < 0.8:
            cloud.errors, cloud.boots_at_once = {}, dice.random() < 0.7
        cloud.run_for(1)
        assert sum(order.pool == "p" for order in cloud.orders.values()) <= 3
    cloud.errors, cloud.boots_at_once = {}, True
    for _ in range(40):
        if not cloud.orders and all(customer.job(job).finished_at for job in jobs):
            break
        skip(cloud, 300)
        cloud.run_for(3)  # Long enough to miss a silent node.
    skip(cloud, 300)
    assert (cloud.orders, set(cloud.states().values())) == ({}, {"standby"})
    assert any(customer.job(job).cost_idr for job in jobs)
    world.read(assert_nothing_leaks)
    world.assert_sound()


@on_sqlite
def test_a_pools_error_is_translated_but_for_the_providers_own_words(cloud):
    def shown():
        answer = cloud.world.admin.get("/v1/admin/pools/p", headers={"Accept-Language": "id"})
        return answer.json()["last_error"]

    cloud.boots_at_once = False
    cloud.pool(min_nodes=1, max_nodes=1, boot_timeout=60)
    cloud.run_for(1)
    skip(cloud, 61)
    assert shown() == "p-1: node tidak menyala dalam 1 menit"
    cloud.errors["create"] = ProviderError("quota\0 is\n  used up")
    skip(cloud, 20)
    assert shown() == "p-1: quota is used up"
    cloud.pool(min_nodes=1, max_nodes=1, credentials={"KEY": "open sesame"})
    cloud.errors["create"] = ProgramFailed("create", 3, "open sesame is refused")
    skip(cloud, 60)
    assert shown() == "p-1: create berakhir dengan status 3: *** is refused"
