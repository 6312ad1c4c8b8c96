"""A job in its own image is billed by what Kubernetes saw, whatever its agents say."""

from datetime import timedelta

import pytest

from gardu.protocol.agent import Condition, Failure, Phase
from gardu_server.fleet import pools
from gardu_server.fleet.provisioning import PodTimes
from gardu_server.identity.permissions import SYSTEM
from gardu_server.jobs.ending import repairs
from gardu_worker.providers.base import ProviderError
from tests.support.recovery import on_sqlite
from tests.support.world import PRICE_IDR


class Run:
    """Its image takes 30 seconds to pull, and then its containers start."""

    def __init__(self, new_cloud, clock_error_seconds=0, nodes=1, reserved_seconds=0, **spec):
        self.cloud = cloud = new_cloud(max_restarts=0, node_dead_seconds=5)
        self.world, self.customer = cloud.world, cloud.world.customer()
        cloud.pool("kubernetes", kubernetes={"customer_images": True})
        cloud.boots_at_once = False
        if reserved_seconds:
            spec["reservation"] = self.customer.reserve(duration=reserved_seconds).id
        self.id = self.customer.start(image="own/image", nodes=nodes, **spec)
        [self.machine] = cloud.orders
        cloud.pods[self.machine] = [PodTimes(None, None, False)] * nodes
        self.world.now += timedelta(seconds=29)
        cloud.run_for(1)
        self.started_at = self.world.now + timedelta(seconds=clock_error_seconds)
        self.kubernetes_says(started_at=self.started_at, is_running=True)

    def kubernetes_says(self, **facts):
        self.cloud.pods[self.machine] = [p._replace(**facts) for p in self.cloud.pods[self.machine]]

    def join(self, seconds):
        self.cloud.boot(host="gpu-7")
        self.cloud.run_for(seconds)
        return self.world.nodes[0]

    def ended(self):
        for _ in range(60):
            if (job := self.customer.job(self.id)).finished_at:
                self.world.assert_sound()
                price_idr = job.attempts[0].price_idr_per_gpu_hour
                assert job.cost_idr == job.gpu_seconds * price_idr // 3600
                assert (self.customer.wallet().held_idr, self.cloud.orders) == (0, {})
                return job
            self.cloud.run_for(1)
        pytest.fail("it never ended")


@on_sqlite
def test_an_honest_gang_pays_from_its_containers_start_and_not_for_the_pull(new_cloud):
    run = Run(new_cloud, nodes=2, gpus_per_node=4)
    run.join(20)
    assert run.customer.job(run.id).cost_idr > 0
    run.world.finish(run.id)
    job = run.ended()
    assert (job.state, job.gpu_seconds) == ("succeeded", 20 * 8)
    assert job.attempts[0].started_at == run.started_at


@pytest.mark.parametrize("clock_error_seconds", [0, -3600, 3600])
@on_sqlite
def test_a_container_whose_agent_never_joins_is_billed_for_its_run(new_cloud, clock_error_seconds):
    run = Run(new_cloud, clock_error_seconds)
    run.cloud.run_for(15)
    run.kubernetes_says(is_running=False, finished_at=run.started_at + timedelta(seconds=13))
    run.world.now += timedelta(seconds=900)
    job = run.ended()
    assert (job.reason.code, job.gpu_seconds, job.refunded_idr) == ("provision_failed", 13, 0)


def claim_no_time(node, job_id):
    report = node.process_of(job_id).report
    report.phase, report.elapsed_ms, report.succeeded = Phase.DONE, 0, True


def claim_a_platform_fault(node, job_id):
    report = node.process_of(job_id).report
    failure = Failure(code="gpu_error", message="its GPU broke.", platform_fault=True)
    report.phase, report.failure = Phase.DONE, failure
    node.condition = Condition(fault="GPU 0 no longer answers")


def claim_undelivered_files(node, job_id):
    node.exit(job_id)
    node.process_of(job_id).report.has_undelivered = True


def go_silent(node, job_id):
    node.is_silent = True


@pytest.mark.parametrize(
    ("lie", "seconds"),
    [
        (claim_no_time, 12),
        (claim_a_platform_fault, 12),
        (claim_undelivered_files, 12),
        (go_silent, 17),
    ],
)
def test_nothing_that_its_agent_does_makes_time_free(new_cloud, lie, seconds):
    run = Run(new_cloud)
    run.cloud.boot(host="gpu-7")
    [node] = run.world.nodes
    node.clock_rate = 0
    run.cloud.run_for(12)
    lie(node, run.id)
    job = run.ended()
    assert (job.gpu_seconds, job.refunded_idr) == (seconds, 0)
    assert run.world.read(pools.get, SYSTEM, "p").cordoned_hosts == {}
    if lie in (claim_a_platform_fault, go_silent):
        assert "Kubernetes saw no fault" in job.reason.message


def ignore_orders(node, job_id):
    process = node.process_of(job_id)
    process.follow = lambda assignment, *_: setattr(process, "assignment", assignment)
    return process


@on_sqlite
def test_a_pod_that_will_not_stop_is_deleted_when_its_limit_is_reached(new_cloud):
    run = Run(new_cloud, max_runtime=6, grace_period=4)
    ignore_orders(run.join(1), run.id)
    job = run.ended()
    assert job.reason.code == "max_runtime"
    assert 10 <= job.gpu_seconds <= 12
    assert job.cost_idr - job.refunded_idr == 10 * PRICE_IDR // 3600


@on_sqlite
def test_a_pod_that_delivers_for_ever_does_not_outlast_its_reservation(new_cloud):
    run = Run(new_cloud, reserved_seconds=45, grace_period=2)
    report = ignore_orders(run.join(1), run.id).report
    report.phase, report.failure = Phase.EXITED, Failure(code="job_failed", message="it failed.")
    for _ in range(20):
        report.delivered_bytes += 1
        run.cloud.run_for(1)
    assert run.cloud.orders == {}
    assert 15 <= run.ended().attempts[0].gpu_seconds <= 19


@on_sqlite
def test_a_silence_is_refunded_once_kubernetes_has_lost_the_machine(new_cloud):
    run = Run(new_cloud)
    run.join(20).is_silent = True
    run.cloud.errors["destroy"] = ProviderError("its pods have not ended yet")
    run.cloud.run_for(15)
    assert run.customer.job(run.id).state == "stopping"
    run.kubernetes_says(is_disrupted=True)
    run.cloud.errors.clear()
    job = run.ended()
    assert (job.reason.code, job.refunded_idr) == ("node_lost", job.cost_idr)
    assert 0 < job.gpu_seconds <= 20


def test_a_pod_that_someone_else_deletes_is_refunded(new_cloud):
    run = Run(new_cloud)
    node = run.join(20)
    run.kubernetes_says(is_deleted=True)
    node.fail(run.id, code="node_lost", platform_fault=True)
    job = run.ended()
    assert job.refunded_idr == job.cost_idr > 0


@on_sqlite
def test_a_job_ends_even_if_kubernetes_never_answers_again(new_cloud):
    run = Run(new_cloud)
    run.join(20)
    run.cloud.errors["pod_times"] = ProviderError("away")
    run.world.finish(run.id)
    run.world.now += timedelta(seconds=3601)
    repairs.enforce_deadlines(run.world.platform)
    job = run.customer.job(run.id)
    assert job.state == "succeeded"
    assert 0 < job.gpu_seconds <= 20
