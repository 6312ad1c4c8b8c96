"""Each fault on each size of gang, with a shared folder and with none, on both databases."""

import pytest
import structlog

from gardu_server.fleet import node_admin
from gardu_server.identity.permissions import SYSTEM
from gardu_server.jobs import logs
from gardu_server.jobs import service as jobs
from gardu_server.jobs.launching import assignments, launch
from gardu_server.jobs.reporting import reports
from tests.support.invariants import assert_nothing_leaks, complaints


def lose(world, node, job_id):
    node.is_silent = True
    world.run_for(15, 3)
    node.connect()


def break_a_gpu(world, node, job_id):
    node.fail(job_id, code="gpu_error", platform_fault=True)


def drain(world, node, job_id):
    world.write(node_admin.drain, SYSTEM, node.name)
    world.run_for(1)
    world.write(node_admin.resume, SYSTEM, node.name)


def preempt(world, node, job_id):
    world.write(jobs.preempt, SYSTEM, job_id)


def crash(world, node, job_id):
    node.exit(job_id, 1)


FAULTS = {lose: "node_lost", break_a_gpu: "gpu_error", drain: "drained"}
FAULTS |= {preempt: "preempted", crash: "job_failed"}


@pytest.mark.parametrize("has_shared_dir", [True, False], ids=["shared", "apart"])
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_job_goes_on_after_each_fault(new_world, nodes, has_shared_dir):
    world = new_world(nodes=nodes + 1, gpus=1, has_shared_dir=has_shared_dir)
    customer = world.customer()
    for fault, reason in FAULTS.items():
        with structlog.testing.capture_logs() as logged:
            job_id = customer.start(command="polite", nodes=nodes, retries=1)
            world.run_for(4, 2)
            fault(world, next(node for node in world.nodes if node.process_of(job_id)), job_id)
            world.run_for(16, 4)
            world.finish(job_id)
        job = customer.job(job_id)
        first, second = job.attempts
        assert (job.state, first.reason.code, second.refunded_idr) == ("succeeded", reason, 0)
        assert first.refunded_idr == (0 if fault is crash else first.cost_idr)
        assert ("Attempt 2" in customer.log(job_id), complaints(logged)) == (True, [])
    world.read(assert_nothing_leaks)
    world.assert_sound()


def failing_for(monkeypatch, module, name, is_cursed):
    real = getattr(module, name)

    def failing(tx, *arguments, **options):
        if is_cursed(*arguments):
            raise RuntimeError("a fault of the server's own")
        return real(tx, *arguments, **options)

    monkeypatch.setattr(module, name, failing)


@pytest.mark.parametrize("where", ["report", "log", "assignment"])
@pytest.mark.every_case_on_postgresql
def test_one_jobs_exception_stops_no_other_report_of_its_node(new_world, monkeypatch, where):
    world = new_world(nodes=1)
    [node], customer = world.nodes, world.customer()
    cursed, sound = customer.start(), customer.start()
    world.run_for(3)
    attempt_id = customer.job(cursed).attempts[0].id
    place = {
        "report": (reports, "_apply", lambda _, report: report.attempt_id == attempt_id),
        "log": (logs, "append", lambda attempt, *_: attempt.id == attempt_id),
        "assignment": (assignments, "_assignment", lambda row: row.attempt_id == attempt_id),
    }
    failing_for(monkeypatch, *place[where])
    with structlog.testing.capture_logs():
        node.print(cursed, "one\n")
        node.print(sound, "two\n")
        world.finish(sound)
    assert (customer.job(sound).state, customer.log(sound)) == ("succeeded", "two\n")
    world.finish(cursed)
    first, _ = customer.job(cursed).attempts
    assert (first.reason.code, first.refunded_idr) == ("server_error", first.cost_idr)
    assert customer.job(cursed).state == "succeeded"
    world.assert_sound()


def test_a_job_that_cannot_be_placed_does_not_block_its_node(new_world, monkeypatch):
    world = new_world(nodes=1, gpus=1)
    customer = world.customer()
    cursed, sound = customer.submit(), customer.submit()
    failing_for(
        monkeypatch, launch, "create_attempts", lambda batch: cursed in [p.job.id for p in batch]
    )
    with structlog.testing.capture_logs():
        world.run_for(2)
    assert [customer.job(job).state for job in (cursed, sound)] == ["queued", "running"]
