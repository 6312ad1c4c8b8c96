from datetime import timedelta

import pytest

from gardu.protocol.agent import LogPiece, Phase, Report
from gardu_server.core.paging import PageRequest
from gardu_server.fleet import node_admin
from gardu_server.identity.permissions import SYSTEM
from gardu_server.jobs.ending import repairs
from gardu_server.jobs.logs import LogGap
from gardu_server.jobs.scheduling.service import schedule
from gardu_worker.service import reconcile
from tests.support.world import Node


def gpus_in_use(world):
    return sum(
        node.gpus_in_use for node in world.read(node_admin.list_nodes, SYSTEM, PageRequest()).items
    )


def test_a_job_goes_through_every_state_and_says_so(world):
    customer = world.customer()
    job_id = customer.start(nodes=2, gpus_per_node=4)
    assert gpus_in_use(world) == 8
    world.run_for(3)
    world.finish(job_id)
    job = customer.job(job_id)
    assert (job.state, job.exit_code, job.reason) == ("succeeded", 0, None)
    assert job.attempts[0].nodes == ["n0", "n1"]
    states = [state for state, _ in customer.events(job_id)]
    assert states == ["queued", "provisioning", "starting", "running", "succeeded"]
    assert (gpus_in_use(world), customer.wallet().held_idr) == (0, 0)


def test_no_command_starts_or_is_billed_until_every_node_is_ready(world):
    customer = world.customer()
    world.nodes[1].is_silent = True
    job_id = customer.start(nodes=2)
    world.run_for(10, 2)
    assert not world.nodes[0].process_of(job_id).assignment.may_start
    world.nodes[1].is_silent = False
    world.settle()
    world.run_for(2)
    world.finish(job_id)
    assert customer.job(job_id).gpu_seconds == 4


def test_a_waiting_job_says_why_once_and_starts_when_there_is_room(world):
    customer = world.customer()
    first, second = (customer.start(nodes=2, gpus_per_node=8) for _ in range(2))
    world.run_for(3)
    assert customer.events(second) == [("queued", "submitted"), ("queued", "no_capacity")]
    world.finish(first)
    assert (customer.job(second).state, customer.job(second).reason) == ("running", None)


def test_one_nodes_failure_ends_the_gang_with_the_first_exit_code(world):
    customer = world.customer()
    job_id = customer.start(nodes=2)
    world.nodes[1].exit(job_id, 3)
    world.settle()
    assert customer.job(job_id).state == "stopping"
    world.nodes[0].exit(job_id, 1)
    world.settle()
    job = customer.job(job_id)
    assert (job.state, job.exit_code, job.reason.code) == ("failed", 3, "job_failed")
    assert "n1" in job.reason.message


def test_retries_are_bounded_and_each_attempt_is_billed(world):
    customer = world.customer()
    job_id = customer.start(retries=2)
    for exit_code in (7, 8, 9):
        world.run_for(2)
        world.finish(job_id, exit_code)
    job = customer.job(job_id)
    assert (job.state, job.exit_code) == ("failed", 7)
    assert [(attempt.gpu_seconds, attempt.cost_idr) for attempt in job.attempts] == [(2, 41)] * 3
    assert customer.log(job_id) == "[gardu] Attempt 2\n[gardu] Attempt 3\n"


@pytest.mark.parametrize("state", ["queued", "provisioning", "starting"])
def test_a_job_cancelled_before_it_runs_costs_nothing(world, state):
    customer = world.customer(1_000_000)
    job_id = customer.submit(nodes=2)
    for reached, step in (
        ("queued", lambda: schedule(world.platform)),
        ("provisioning", world.deliver_tasks),
    ):
        if reached == state:
            break
        step()
    assert customer.job(job_id).state == state
    world.now += timedelta(seconds=5)
    customer.cancel(job_id)
    world.settle()
    job = customer.cancel(job_id)
    assert (job.state, job.cost_idr, job.gpu_seconds) == ("cancelled", 0, 0)
    assert (customer.wallet().available_idr, gpus_in_use(world)) == (1_000_000, 0)
    world.assert_sound()


def test_a_cancelled_job_gets_its_grace_period_and_is_not_retried(world):
    customer = world.customer()
    job_id = customer.start(grace_period=10, retries=3)
    world.run_for(2)
    assert customer.cancel(job_id).state == customer.cancel(job_id).state == "stopping"
    world.settle()
    world.run_for(12, 2)
    job = customer.job(job_id)
    assert (job.state, job.gpu_seconds, len(job.attempts)) == ("cancelled", 12, 1)


def test_a_job_that_finished_before_the_cancel_reached_it_has_succeeded(world):
    customer = world.customer()
    job_id = customer.start()
    world.nodes[0].exit(job_id)
    customer.cancel(job_id)
    world.settle()
    assert customer.job(job_id).state == "succeeded"


def test_a_lost_task_is_sent_again_and_a_doubled_one_does_nothing(world):
    customer = world.customer()
    job_id = customer.submit(nodes=2)
    schedule(world.platform)
    lost = world.sent_tasks.pop()
    world.now += timedelta(seconds=2)
    reconcile(world.platform)
    assert world.sent_tasks == [lost]
    world.sent_tasks.append(lost)
    world.settle()
    assert [state for state, _ in customer.events(job_id)].count("starting") == 1
    world.now += timedelta(minutes=5)
    reconcile(world.platform)
    assert world.sent_tasks == []


def test_each_log_byte_is_stored_once_and_a_gap_is_refused(world):
    customer, node = world.customer(), world.nodes[0]
    job_id = customer.start()
    first = node.print(job_id, "one\n")
    node.print(job_id, "twö\0\n")
    node.link.receive(first)
    with pytest.raises(LogGap):
        node.link.receive(LogPiece(attempt_id=first.attempt_id, start=99, end=101, text="x\n"))
    assert customer.log(job_id) == "one\ntwö\0\n"


def test_a_job_does_not_end_before_its_last_lines_are_stored(world):
    customer, node = world.customer(), world.nodes[0]
    job_id = customer.start()
    node.exit(job_id)
    early = node.process_of(job_id).report.model_copy(update={"log_bytes": 5})
    node.link.receive(Report(attempts=[early]))
    assert customer.job(job_id).state == "running"
    node.print(job_id, "last\n")
    world.settle()
    assert (customer.job(job_id).state, customer.log(job_id)) == ("succeeded", "last\n")


def test_a_cancel_does_not_shorten_the_time_to_deliver_outputs(world):
    customer, node = world.customer(), world.nodes[0]
    job_id = customer.start()
    node.exit(job_id)
    report = node.process_of(job_id).report
    node.link.receive(Report(attempts=[report.model_copy(update={"phase": Phase.EXITED})]))
    customer.cancel(job_id)
    world.now += timedelta(minutes=30)
    repairs.enforce_deadlines(world.platform)
    node.link.receive(Report(attempts=[report]))
    assert customer.job(job_id).state == "succeeded"


def test_a_node_cannot_speak_for_an_attempt_that_is_not_on_it(world):
    customer = world.customer()
    job_id = customer.start()
    report = world.nodes[0].process_of(job_id).report
    forged = report.model_copy(update={"phase": Phase.DONE, "succeeded": True})
    world.nodes[1].link.receive(Report(attempts=[forged]))
    world.nodes[1].link.receive(LogPiece(attempt_id=report.attempt_id, start=0, end=2, text="x\n"))
    assert (customer.job(job_id).state, customer.log(job_id)) == ("running", "")


def test_a_job_runs_only_in_its_region(world):
    world.nodes.append(Node(world, "far", 8, region="batam"))
    customer = world.customer()
    assert customer.job(customer.start(region="Batam")).attempts[0].nodes == ["far"]


def test_a_job_that_waits_too_long_fails_with_the_reason_it_waited(new_world):
    world = new_world(queue_timeout_seconds=5)
    customer = world.customer()
    _, late = (customer.start(nodes=2, gpus_per_node=8) for _ in range(2))
    world.run_for(5)
    reason = customer.job(late).reason
    assert (customer.job(late).state, reason.code) == ("failed", "queue_timeout")
    assert "2 × 8 cpu" in reason.message


@pytest.mark.parametrize("stuck_in", ["provisioning", "starting", "stopping"])
def test_every_state_has_a_deadline_and_a_way_out(new_world, stuck_in):
    world = new_world(max_restarts=0)
    customer = world.customer()
    job_id = customer.submit(nodes=2)
    schedule(world.platform)
    if stuck_in == "starting":
        world.deliver_tasks()
    if stuck_in == "stopping":
        world.settle()
        customer.cancel(job_id)
    assert customer.job(job_id).state == stuck_in
    for _ in range(2):
        world.now += timedelta(hours=1)
        repairs.enforce_deadlines(world.platform)
    assert customer.job(job_id).state == ("cancelled" if stuck_in == "stopping" else "failed")
    assert (gpus_in_use(world), customer.wallet().held_idr) == (0, 0)
    world.assert_sound()
