"""A job whose command has ended gives up its GPUs while it saves its files."""

from datetime import timedelta

import pytest

from gardu.protocol.agent import DeliveryProgress, Failure, Phase
from gardu_server.core.errors import Conflict
from gardu_server.fleet import node_admin
from gardu_server.identity.permissions import SYSTEM
from tests.support.invariants import assert_nothing_leaks
from tests.support.recovery import on_sqlite
from tests.support.world import Node


def end_command(node, job_id, **progress):
    report = node.process_of(job_id).report
    report.phase, report.succeeded, report.has_undelivered = Phase.EXITED, True, True
    report.delivery = DeliveryProgress(**progress) if progress else None
    node.sync()
    return report


def finish_delivery(world, *reports):
    for report in reports:
        report.phase, report.has_undelivered = Phase.DONE, False
    world.settle()


@on_sqlite
def test_the_next_job_has_the_gpus_quota_and_memory_and_the_bill_is_final(world):
    customer = world.customer()
    customer.set_quota(max_gpus=16)
    whole = {"nodes": 2, "gpus_per_node": 8, "memory": "128GiB"}
    first, second = customer.start(**whole), customer.start(**whole)
    later = customer.start(after=[first])
    world.run_for(10)
    reports = [end_command(world.nodes[0], first, files=10, size_bytes=900, done_files=4)]
    world.run_for(5)
    assert [customer.job(id_).state for id_ in (first, second)] == ["running", "queued"]
    assert customer.job(first).delivery is None

    reports.append(end_command(world.nodes[1], first, files=5, size_bytes=100, done_bytes=70))
    world.run_for(1)
    job = customer.job(first)
    assert (job.state, job.reason.code, job.gpu_seconds) == ("stopping", "delivering", 16 * 15)
    assert dict(job.delivery) == {
        "files": 15,
        "size_bytes": 1000,
        "done_files": 4,
        "done_bytes": 70,
    }
    assert customer.job(second).state == "running"
    world.finish(second)
    assert (customer.wallet().held_idr, customer.job(later).state) == (0, "queued")
    world.assert_sound()

    world.run_for(200, 5)
    finish_delivery(world, *reports)
    done = customer.job(first)
    assert (done.state, done.reason, done.delivery) == ("succeeded", None, None)
    assert (done.cost_idr, done.attempts[0].reason) == (job.cost_idr, None)
    world.finish(later)
    world.assert_sound()
    world.read(assert_nothing_leaks)


def test_a_brief_delivery_leaves_no_trace(world):
    customer = world.customer()
    job_id = customer.start()
    report = end_command(world.nodes[0], job_id)
    world.run_for(0.9)
    finish_delivery(world, report)
    assert [state for state, _ in customer.events(job_id)][-2:] == ["running", "succeeded"]


def test_a_failed_job_keeps_its_reason_and_is_tried_again_only_once_its_files_are_saved(new_world):
    world = new_world(nodes=1)
    customer, [node] = world.customer(), world.nodes
    failing, waiting = customer.start(gpus_per_node=8, retries=1), customer.start()
    node.process_of(failing).report.failure = Failure(code="job_failed", message="it failed.")
    report = end_command(node, failing, files=3)
    world.run_for(2)
    job = customer.job(failing)
    assert (job.state, job.reason.code, job.delivery.files) == ("stopping", "job_failed", 3)
    assert customer.job(waiting).state == "running"
    finish_delivery(world, report)
    assert (customer.job(failing).state, customer.job(failing).delivery) == ("queued", None)


def test_a_cancel_during_the_delivery_changes_the_reason_and_loses_nothing(world):
    customer = world.customer()
    job_id = customer.start()
    report = end_command(world.nodes[0], job_id)
    world.run_for(2)
    assert customer.cancel(job_id).reason.code == "cancelled"
    finish_delivery(world, report)
    assert (customer.job(job_id).state, customer.reason(job_id)) == ("succeeded", None)


@on_sqlite
def test_a_node_that_is_lost_after_its_gpus_were_freed_is_noticed(world):
    customer, node = world.customer(), world.nodes[0]
    job_id = customer.start()
    world.run_for(10)
    end_command(node, job_id)
    world.run_for(2)
    assert world.read(node_admin.get, SYSTEM, "n0").gpus_in_use == 0
    node.is_silent = True
    world.run_for(21, 3)
    lost, again = customer.job(job_id).attempts
    assert (lost.reason.code, again.nodes) == ("node_lost", ["n1"])
    assert lost.refunded_idr == lost.cost_idr > 0
    world.finish(job_id)
    world.assert_sound()
    world.read(assert_nothing_leaks)


def test_a_node_is_not_drained_or_removed_until_it_has_delivered(world):
    customer = world.customer()
    job_id = customer.start()
    report = end_command(world.nodes[0], job_id)
    world.run_for(2)
    assert world.write(node_admin.drain, SYSTEM, "n0").state == "draining"
    world.run_for(2)
    assert world.read(node_admin.list_by_topology, SYSTEM)[0].state == "draining"
    with pytest.raises(Conflict):
        world.write(node_admin.remove, SYSTEM, "n0")
    finish_delivery(world, report)
    assert world.read(node_admin.get, SYSTEM, "n0").state == "drained"
    assert customer.job(job_id).state == "succeeded"


def test_a_machine_for_one_organisation_takes_only_that_ones_jobs_meanwhile(new_world):
    world = new_world(nodes=0)
    world.nodes = [Node(world, "n0", 8, lacks=["memory"])]
    owner, stranger = world.customer(), world.customer()
    first = owner.start(gpus_per_node=8)
    report = end_command(world.nodes[0], first)
    world.run_for(2)
    second = owner.start()
    assert owner.job(second).state == "running"
    world.finish(second)
    strangers = stranger.start()
    world.run_for(2)
    assert stranger.reason(strangers) == "isolation"
    finish_delivery(world, report)
    assert stranger.job(strangers).state == "running"


def test_the_gpus_wait_while_the_files_take_the_next_jobs_disk(new_world):
    world = new_world(nodes=1)
    customer = world.customer()
    first, second = customer.start(gpus_per_node=8), customer.start()
    report = end_command(world.nodes[0], first)
    report.crowds_disk = True
    world.run_for(3)
    assert (customer.reason(first), customer.job(second).state) == ("delivering", "queued")
    report.crowds_disk = False
    world.run_for(1)
    assert customer.job(second).state == "running"


@on_sqlite
def test_progress_in_files_alone_keeps_a_delivery_from_timing_out(new_world):
    world = new_world(nodes=1, collect_timeout_seconds=30, max_grace_seconds=0)
    customer = world.customer()
    job_id = customer.start()
    world.run_for(65, 5)
    report = end_command(world.nodes[0], job_id, files=9)
    for _ in range(3):
        report.delivery.done_files += 1
        world.run_for(25, 5)
    assert customer.reason(job_id) == "delivering"
    world.run_for(15, 5)
    assert customer.reason(job_id) == "collect_timeout"
    world.read(assert_nothing_leaks)


@pytest.mark.parametrize(("provider", "gpus_in_use"), [("command", 0), ("slurm", 1)])
@on_sqlite
def test_a_machine_is_not_ended_while_it_delivers_and_an_allocation_keeps_its_gpus(
    new_cloud, provider, gpus_in_use
):
    cloud = new_cloud()
    cloud.pool(provider, max_nodes=1)
    world, customer = cloud.world, cloud.world.customer()
    job_id = customer.start()
    cloud.run_for(2)
    report = end_command(world.nodes[0], job_id)
    for _ in range(3):
        world.now += timedelta(seconds=1000)
        cloud.run_for(2)
    assert (customer.reason(job_id), len(cloud.orders)) == ("delivering", 1)
    assert customer.client.quota().gpus_in_use == gpus_in_use
    finish_delivery(world, report)
    for _ in range(2):
        world.now += timedelta(seconds=1000)
        cloud.run_for(2)
    assert (customer.job(job_id).state, len(cloud.orders)) == ("succeeded", 0)
    world.read(assert_nothing_leaks)
