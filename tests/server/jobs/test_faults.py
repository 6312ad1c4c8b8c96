from datetime import timedelta
from functools import partial

import pytest

from gardu.protocol.agent import Report
from gardu_server.billing.metering import refunds, usage
from gardu_server.core.errors import Conflict
from gardu_server.core.paging import PageRequest
from gardu_server.fleet import node_admin
from gardu_server.identity.permissions import SYSTEM
from gardu_server.jobs import service as jobs
from gardu_server.jobs.agents.watchdog import Watchdog
from gardu_server.jobs.launching import assignments
from tests.support.recovery import on_sqlite
from tests.support.world import PRICE_IDR


def cost(gpu_seconds):
    return gpu_seconds * PRICE_IDR // 3600


# For the tests that save checkpoints, which nodes with no shared folder must upload.
on_both_kinds_of_fleet = pytest.mark.parametrize("has_shared_dir", [True, False])


@pytest.fixture
def has_shared_dir():
    return True


@pytest.fixture
def new_world(new_world, has_shared_dir):
    return partial(new_world, has_shared_dir=has_shared_dir)


@pytest.fixture
def world(new_world):
    world = new_world(nodes=3)
    yield world
    world.assert_sound()


def lose(world, node):
    node.is_silent = True
    world.run_for(15, 3)


def node_states(world):
    return [node.state for node in world.read(node_admin.list_nodes, SYSTEM, PageRequest()).items]


@on_sqlite
def test_a_lost_node_is_noticed_in_time_and_the_job_restarts_ahead_of_the_queue(world):
    customer = world.customer()
    whole = {"nodes": 2, "gpus_per_node": 8}
    older = world.customer()
    waiting = older.submit(**whole)
    older.set_quota(max_gpus=0)
    job_id = customer.start(**whole)
    older.set_quota()
    world.run_for(20, 5)
    world.nodes[1].is_silent = True
    world.run_for(13, 3)
    assert node_states(world) == ["ready"] * 3
    world.run_for(2)
    assert node_states(world) == ["ready", "lost", "ready"]
    first, second = customer.job(job_id).attempts
    assert (first.reason.code, first.gpu_seconds, second.nodes) == (
        "node_lost",
        16 * 20,
        ["n0", "n2"],
    )
    assert (customer.job(job_id).state, older.job(waiting).state) == ("running", "queued")


@on_both_kinds_of_fleet
@pytest.mark.parametrize(
    ("checkpoint_at", "age_seconds", "paid_seconds"), [(None, 0, 0), (30, 0, 30), (30, 4.5, 25)]
)
@on_sqlite
def test_the_gangs_time_since_the_last_snapshot_is_refunded(
    world, checkpoint_at, age_seconds, paid_seconds
):
    customer = world.customer(10**6)
    job_id = customer.start(nodes=2, gpus_per_node=3)
    world.run_for(30, 5)
    if checkpoint_at:
        world.nodes[0].save(job_id, age_seconds=age_seconds)
    world.run_for(10, 5)
    lose(world, world.nodes[1])
    first = customer.job(job_id).attempts[0]
    assert (first.cost_idr, first.cost_idr - first.refunded_idr) == (
        cost(240),
        cost(6 * paid_seconds),
    )
    [entry] = [entry for entry in customer.entries() if entry.kind == "refund"]
    assert (entry.amount_idr, entry.job_id) == (first.refunded_idr, job_id)
    assert entry.note == f"node_lost: {40 - paid_seconds} s of work was lost"
    assert ("stopping", "refunded") in customer.events(job_id)
    assert (
        world.read(usage.report, customer.org_id, None, None, None).refunded_idr == entry.amount_idr
    )


@on_sqlite
def test_a_refund_stops_at_the_operators_cap(new_world):
    world = new_world(refund_cap_seconds=10)
    customer = world.customer()
    job_id = customer.start()
    world.run_for(25, 5)
    lose(world, world.nodes[0])
    assert customer.job(job_id).refunded_idr == cost(25) - cost(15)


def test_time_that_was_written_off_is_not_refunded_again(world):
    customer = world.customer()
    job_id = customer.start(max_cost_idr=cost(40))
    world.now += timedelta(seconds=100)
    world.nodes[0].fail(job_id, code="gpu_error", platform_fault=True)
    job = customer.job(job_id)
    assert job.refunded_idr == job.cost_idr == cost(100)


def test_past_the_daily_cap_an_admin_decides(new_world):
    world = new_world(refund_daily_cap_idr=250, node_dead_seconds=86400)
    customer = world.customer()

    def fault():
        job_id = customer.start(command="polite")
        world.run_for(9, 9)
        world.nodes[0].fail(job_id, code="gpu_error", platform_fault=True)
        customer.cancel(job_id)
        return customer.http.get("/v1/refunds").json()["items"][0]

    paid, partly, none = fault(), fault(), fault()
    assert [(r["state"], r["paid_idr"]) for r in (paid, partly, none)] == [
        ("paid", 185),
        ("pending", 65),
        ("pending", 0),
    ]
    assert len(world.admin.get("/v1/admin/refunds?state=pending").json()["items"]) == 2
    for _ in range(2):
        answer = world.admin.post(
            f"/v1/admin/refunds/{partly['id']}/decision", json={"approve": True}
        )
        assert answer.json()["paid_idr"] == 185
    world.write(refunds.decide, SYSTEM, none["id"], False, "Third today")
    with pytest.raises(Conflict, match="declined already"):
        world.write(refunds.decide, SYSTEM, none["id"], True, "")
    assert [customer.job(r["job_id"]).refunded_idr for r in (partly, none)] == [185, 0]
    world.now = world.now.replace(hour=17)  # Midnight in Jakarta.
    assert fault()["state"] == "paid"
    world.assert_sound()


@on_sqlite
def test_a_crash_that_a_dead_peer_caused_is_the_platforms_fault(world):
    customer = world.customer()
    job_id = customer.start(nodes=2)
    world.run_for(10, 5)
    world.nodes[1].is_silent = True
    world.nodes[0].exit(job_id, 1)
    world.run_for(15, 3)
    job = customer.job(job_id)
    assert (job.state, job.exit_code, job.attempts[0].reason.code) == ("running", None, "node_lost")
    assert job.attempts[0].refunded_idr == cost(20)


def test_a_cancel_of_a_job_whose_node_had_died_still_earns_the_refund(world):
    customer = world.customer()
    job_id = customer.start()
    world.run_for(10, 5)
    world.nodes[0].is_silent = True
    customer.cancel(job_id)
    world.run_for(15, 3)
    assert (customer.job(job_id).state, customer.job(job_id).refunded_idr) == (
        "cancelled",
        cost(10),
    )


@pytest.mark.parametrize("code", ["job_failed", "out_of_memory", "disk_full"])
@on_sqlite
def test_a_jobs_own_failure_earns_nothing_even_if_a_node_dies_afterwards(world, code):
    customer = world.customer()
    job_id = customer.start(nodes=2)
    world.run_for(10, 5)
    world.nodes[0].fail(job_id, code=code)
    world.settle()
    world.run_for(4, 4)
    lose(world, world.nodes[1])
    job = customer.job(job_id)
    assert (job.state, job.reason.code, job.refunded_idr) == ("failed", code, 0)


@on_both_kinds_of_fleet
@pytest.mark.every_case_on_postgresql
def test_a_node_lost_during_the_grace_period_is_refunded_and_the_limit_stands(world):
    customer = world.customer()
    job_id = customer.start(max_runtime=6)
    world.run_for(2)
    world.nodes[0].save(job_id)
    world.run_for(18, 2)
    lose(world, world.nodes[0])
    job = customer.job(job_id)
    assert (job.state, job.reason.code, job.cost_idr - job.refunded_idr) == (
        "failed",
        "max_runtime",
        cost(2),
    )


def test_a_job_that_smothers_its_node_earns_nothing(world):
    customer = world.customer()
    job_id = customer.start()
    world.nodes[0].process_of(job_id).report.hogs_memory = True
    world.run_for(10, 5)
    lose(world, world.nodes[0])
    job = customer.job(job_id)
    assert (job.state, job.reason.code, job.refunded_idr) == ("failed", "out_of_memory", 0)


def test_the_rank_that_failed_first_replaces_one_that_only_lost_its_peer(world):
    customer = world.customer()
    job_id = customer.start(nodes=2)
    world.nodes[0].fail(job_id, code="job_failed", exit_code=1, is_secondary=True)
    world.nodes[1].fail(job_id, code="out_of_memory", exit_code=137)
    job = customer.job(job_id)
    assert (job.reason.code, job.exit_code, job.reason.message[:5]) == (
        "out_of_memory",
        137,
        "On n1",
    )


def test_restarts_back_off_from_the_second_on_and_are_bounded(new_world):
    world = new_world(nodes=1, max_restarts=3)
    customer = world.customer()
    job_id, pauses = customer.start(), []
    for _ in range(4):
        world.nodes[0].fail(job_id, code="gpu_error", platform_fault=True)
        failed_at = world.now
        world.settle()
        while customer.job(job_id).state == "queued":
            world.run_for(5, 5)
        pauses.append((world.now - failed_at).total_seconds())
    job = customer.job(job_id)
    assert (pauses, job.state, job.reason.code) == ([0, 10, 20, 0], "failed", "gpu_error")
    assert world.read(assignments.node_mtbf_seconds) == 30 * 86400
    world.now += timedelta(minutes=10)
    assert world.read(assignments.node_mtbf_seconds) == 30 * 86400 / 5


@on_both_kinds_of_fleet
@on_sqlite
def test_an_hour_of_saved_work_renews_the_budget_of_restarts(new_world):
    world = new_world(nodes=1, max_restarts=1)
    customer, states = world.customer(), []
    job_id = customer.start()
    for seconds in (10, 3600, 3599):
        world.run_for(seconds, seconds)
        world.nodes[0].save(job_id)
        world.nodes[0].fail(job_id, code="gpu_error", platform_fault=True)
        world.settle()
        states.append(customer.job(job_id).state)
    assert states == ["running", "running", "failed"]


def test_a_rank_that_crashes_during_a_stop_does_not_shorten_the_grace_period(world):
    customer = world.customer()
    job_id = customer.start(nodes=2, grace_period=60)
    customer.cancel(job_id)
    world.nodes[0].fail(job_id, code="job_failed", is_secondary=True)
    world.settle()
    assert world.nodes[1].process_of(job_id).assignment.stop_grace_seconds == 60


@on_sqlite
def test_a_node_that_comes_back_drops_its_replaced_attempt_and_changes_nothing(world):
    customer, node = world.customer(), world.nodes[0]
    job_id = customer.start()
    world.run_for(5, 5)
    lose(world, node)
    before = customer.job(job_id)
    node.exit(job_id)
    node.connect()
    node.link.receive(Report(attempts=[node.process_of(job_id).report]))
    node.print(job_id, "late\n")
    node.sync()
    assert (node.processes, node_states(world)[0]) == ({}, "ready")
    assert (customer.job(job_id), "late" in customer.log(job_id)) == (before, False)


@pytest.mark.parametrize("outage", ["restart", "freeze"])
@on_sqlite
def test_the_servers_own_downtime_loses_no_node(world, outage):
    customer = world.customer()
    job_id = customer.start(nodes=3, hang_timeout=20)
    world.run_for(20, 5)
    world.nodes[2].step(job_id)
    world.now += timedelta(seconds=300)
    if outage == "restart":
        world.watchdog = Watchdog(world.platform)
    for node in world.nodes:
        node.is_silent = True
    world.run_for(10, 5)
    for node in world.nodes:
        node.connect()
        node.listen()
        if node is world.nodes[2]:
            node.step(job_id)
        node.sync()
    world.run_for(10, 5)
    world.finish(job_id)
    assert [attempt.gpu_seconds for attempt in customer.job(job_id).attempts] == [3 * 340]


@on_sqlite
def test_a_job_is_hung_only_after_it_has_reported_progress_and_then_stopped(world):
    customer = world.customer()
    job_id = customer.start(nodes=2, hang_timeout=10, retries=1)
    world.run_for(30, 5)
    for node in (1, 0, 0):
        world.nodes[node].step(job_id)
        world.run_for(10, 5)
    assert customer.job(job_id).state == "running"
    world.run_for(1)
    assert all(node.process_of(job_id).assignment.wants_stacks for node in world.nodes[:2])
    world.run_for(5, 5)
    job = customer.job(job_id)
    assert (job.state, job.attempts[0].reason.code, job.refunded_idr) == ("running", "hung", 0)


@on_both_kinds_of_fleet
@pytest.mark.parametrize("how", ["drained", "preempted"])
def test_the_operator_moves_a_job_gracefully_without_using_its_budget(new_world, how):
    world = new_world(max_restarts=0)
    customer = world.customer()
    job_id = customer.start(grace_period=20)
    world.run_for(5, 5)
    if how == "drained":
        assert world.write(node_admin.drain, SYSTEM, "n0").state == "draining"
        world.watchdog.look()
    else:
        world.write(jobs.preempt, SYSTEM, job_id)
    world.settle()
    world.run_for(17, 5)
    world.nodes[0].save(job_id)
    world.run_for(13, 3)
    first, second = customer.job(job_id).attempts
    assert (first.reason.code, first.gpu_seconds, first.refunded_idr) == (
        how,
        25,
        cost(25) - cost(22),
    )
    if how == "drained":
        assert (second.nodes, node_states(world)) == (["n1"], ["drained", "ready"])
        assert world.write(node_admin.resume, SYSTEM, "n0").state == "ready"


@on_both_kinds_of_fleet
def test_goodput_accounts_for_every_billed_second(world):
    customer = world.customer()
    job_id = customer.start()
    for node, working_seconds in ((world.nodes[0], 20), (world.nodes[1], 30)):
        world.run_for(4, 4)
        node.step(job_id)
        world.run_for(working_seconds, 5)
        node.save(job_id, stall_seconds=1.5)
        world.run_for(6, 6)
        if node is world.nodes[0]:
            node.fail(job_id, code="gpu_error", platform_fault=True)
            world.settle()
    world.finish(job_id)
    assert customer.job(job_id).gpu_seconds == 70
    assert dict(customer.job(job_id).goodput) == {
        "computing_seconds": 53,
        "starting_seconds": 8,
        "checkpointing_seconds": 3,
        "lost_seconds": 6,
        "refunded_seconds": 6,
    }


def test_a_crowded_server_writes_every_other_heartbeat_and_all_news(world):
    customer = world.customer()
    job_id, node = customer.start(), world.nodes[0]
    world.watchdog.connections = 500

    def written_step(step):
        node.process_of(job_id).report.progress = {"step": step}
        node.sync()
        return customer.job(job_id).progress["step"]

    assert [written_step(step) for step in range(1, 6)] == [1, 1, 3, 3, 5]
    node.process_of(job_id).report.milestones.snapshot_ms = 0
    assert written_step(6) == 6
    node.exit(job_id)
    node.sync()
    assert customer.job(job_id).state == "succeeded"


@on_both_kinds_of_fleet
@on_sqlite
def test_a_snapshot_after_the_lost_nodes_last_heartbeat_leaves_nothing_to_refund(world):
    customer = world.customer()
    job_id = customer.start(nodes=2)
    world.run_for(10, 5)
    world.nodes[1].is_silent = True
    world.run_for(0.5)
    world.nodes[0].save(job_id)
    lose(world, world.nodes[1])
    first, _ = customer.job(job_id).attempts
    assert (first.reason.code, first.cost_idr, first.refunded_idr) == ("node_lost", cost(20), 0)
    assert world.read(refunds.list_own, customer.caller, PageRequest()).items == []
    assert ("stopping", "refunded") not in customer.events(job_id)
