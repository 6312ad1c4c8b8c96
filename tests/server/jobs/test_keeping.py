"""`keep_on_failure`, as the server sees it."""

import pytest

from gardu.money import format_idr
from gardu.protocol.agent import Failure
from gardu_server.identity.permissions import SYSTEM
from gardu_server.jobs import service
from tests.support.recovery import on_sqlite
from tests.support.world import PRICE_IDR

pytestmark = on_sqlite
KEPT = ("running", "kept_after_failure")
GANG = {"nodes": 2, "gpus_per_node": 8, "grace_period": 5}


def fail(node, job_id, exit_code=3, **more):
    process = node.process_of(job_id)
    process.report.is_kept = process.assignment.keep_seconds is not None
    message = f"it exited with {exit_code}."
    process.report.failure = Failure(
        code="job_failed", message=message, exit_code=exit_code, **more
    )
    node.sync()


def status(customer, job_id):
    return customer.job(job_id).state, customer.reason(job_id)


def assert_failed_by_itself(world, customer, job_id):
    job = customer.job(job_id)
    assert (job.state, job.reason.code, job.exit_code) == ("failed", "job_failed", 3)
    assert job.reason.message.endswith("it exited with 3.")
    assert (len(job.attempts), job.refunded_idr) == (1, 0)
    world.assert_sound()


def test_a_gang_is_kept_whole_on_the_meter_and_then_fails_for_its_root_cause(world):
    customer = world.customer()
    job_id = customer.start(keep_on_failure=60, hang_timeout=20, command="polite", **GANG)
    world.nodes[0].step(job_id)
    world.run_for(10, 5)
    fail(world.nodes[0], job_id, exit_code=1, is_secondary=True)
    fail(world.nodes[1], job_id)
    world.run_for(55, 5)
    assert status(customer, job_id) == KEPT
    assert {n.process_of(job_id).assignment.stop_grace_seconds for n in world.nodes} == {None}
    job = customer.job(job_id)
    terms, cause = job.reason.message.splitlines()
    assert f"Rp{16 * job.price_idr_per_gpu_hour:,} an hour".replace(",", ".") in terms
    assert (f"gardu cancel {job_id}" in terms, cause.endswith("exited with 3.")) == (True, True)
    assert customer.log(job_id) == f"[gardu] {terms}\n"
    assert customer.events(job_id).count(KEPT) == 2
    world.run_for(10, 5)
    assert_failed_by_itself(world, customer, job_id)
    assert customer.job(job_id).gpu_seconds == 70 * 16


@pytest.mark.parametrize("end", ["cancel", "max_runtime", "wallet", "preempt", "spot", "lost node"])
def test_whatever_stops_a_job_ends_its_keeping_and_leaves_its_failure(new_world, end):
    world = new_world(hold_seconds=10)
    customer = world.customer(40 * 16 * PRICE_IDR // 3600 if end == "wallet" else 10**7)
    limits = {"max_runtime": {"max_runtime": 30}, "spot": {"tier": "spot"}}.get(end, {})
    job_id = customer.start(keep_on_failure="1h", **GANG, **limits)
    fail(world.nodes[0], job_id)
    world.run_for(10, 5)
    assert status(customer, job_id) == KEPT
    if end == "cancel":
        customer.cancel(job_id), customer.cancel(job_id)
    elif end == "preempt":
        world.write(service.preempt, SYSTEM, job_id)
    elif end == "spot":
        world.customer().start(**GANG)
    elif end == "lost node":
        world.nodes[1].is_silent = True
    world.run_for(40, 5)
    assert_failed_by_itself(world, customer, job_id)


def test_a_failure_that_is_tried_again_or_that_a_lost_node_caused_is_not_kept(world):
    customer = world.customer()
    job_id = customer.start(keep_on_failure="1h", retries=1, command="polite", **GANG)
    assert world.nodes[0].process_of(job_id).assignment.keep_seconds is None
    fail(world.nodes[0], job_id)
    world.settle()
    assert len(customer.job(job_id).attempts) == 2
    world.run_for(5, 5)
    world.nodes[1].is_silent = True
    fail(world.nodes[0], job_id)
    assert status(customer, job_id) == KEPT
    world.run_for(25, 5)
    job = customer.job(job_id)
    assert (job.state, job.attempts[1].reason.code) == ("queued", "node_lost")


@pytest.mark.parametrize(("lost_a_peer", "code"), [(True, "gpu_error"), (False, "job_failed")])
def test_a_gpu_that_a_slow_probe_finds_broken_explains_a_lost_peer(world, lost_a_peer, code):
    customer = world.customer()
    job_id = customer.start(keep_on_failure="1h", command="polite", **GANG)
    fail(world.nodes[0], job_id, is_secondary=lost_a_peer)
    world.run_for(15, 5)
    world.nodes[1].fail(job_id, code="gpu_error", platform_fault=True)
    world.run_for(10, 5)
    job = customer.job(job_id)
    assert (job.attempts[0].reason.code, job.refunded_idr > 0) == (code, lost_a_peer)


def test_a_kept_job_with_no_gpu_states_its_price_and_gives_way(new_world):
    world = new_world(gpus=2)
    world.price_cpus()
    customer = world.customer()
    job_id = customer.start(keep_on_failure="1h", gpus_per_node=0, cpus=4)
    [node] = [node for node in world.nodes if node.process_of(job_id)]
    fail(node, job_id)
    job = customer.job(job_id)
    assert f"at {format_idr(job.price_idr_per_hour)} an hour" in job.reason.message
    world.customer().start(nodes=2, gpus_per_node=2)
    world.run_for(20, 5)
    assert_failed_by_itself(world, customer, job_id)


def test_a_hung_job_is_kept_as_it_is_and_a_cancelled_one_is_not(world):
    customer = world.customer()
    hung, cancelled = (customer.start(keep_on_failure=30, hang_timeout=10) for _ in range(2))
    [node] = [node for node in world.nodes if node.process_of(hung)]
    node.step(hung)
    customer.cancel(cancelled)
    world.run_for(35, 5)
    assert (status(customer, hung), customer.job(cancelled).state) == (KEPT, "cancelled")
    assert not node.process_of(hung).assignment.wants_stacks
    world.run_for(25, 5)
    assert status(customer, hung) == ("failed", "hung")
