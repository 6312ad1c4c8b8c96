"""The server's side of files that a node could not deliver."""

from datetime import timedelta

import pytest

from gardu import ApiError
from gardu.protocol.agent import Failure, Phase
from gardu_server.core.errors import NotFound
from gardu_server.jobs import service
from gardu_server.jobs.ending import undelivered
from tests.support.invariants import assert_nothing_leaks
from tests.support.recovery import on_sqlite


def exit_with_outputs(node, job_id):
    report = node.process_of(job_id).report
    report.phase, report.succeeded, report.has_undelivered = Phase.EXITED, True, True
    node.sync()
    return report


def leave_outputs(node, job_id):
    report = exit_with_outputs(node, job_id)
    report.phase = Phase.DONE
    report.failure = Failure(code="outputs_too_large", message="too much.", retriable=False)
    node.sync()


def kept_by(node):
    return [kept.attempt_id for kept in node.link.desired().undelivered]


def test_the_default_limits_hold_a_405b_model_in_fp32_and_a_million_images(world):
    limits = world.customer().http.get("/v1/limits").json()
    assert limits["max_output_bytes"] > 405e9 * 4
    assert limits["max_output_files"] > 2 * 10**6  # Each with a label.


def test_a_delivery_that_gets_on_is_never_timed_out_and_one_that_stalls_is_kept(new_world):
    world = new_world(nodes=1, collect_timeout_seconds=30, max_grace_seconds=0)
    [node], customer = world.nodes, world.customer()
    job_id = customer.start()
    world.run_for(65, 5)
    report = exit_with_outputs(node, job_id)
    for _ in range(4):
        report.delivered_bytes += 1
        world.run_for(25, 5)
    assert customer.reason(job_id) == "delivering"
    world.run_for(15, 5)
    job, [kept] = customer.job(job_id), customer.client.undelivered(job_id)
    assert (job.reason.code, job.gpu_seconds) == ("collect_timeout", 65)
    assert f"kept until 2027-01-22 10:02 WIB. Fetch them with 'gardu download {job_id}'" in (
        job.reason.message
    )
    assert "stay on n0 for 7d" in customer.log(job_id)
    assert (kept.node, kept_by(node)) == ("n0", [report.attempt_id])
    world.go_to(kept.expires_at)
    assert (list(customer.client.undelivered(job_id)), kept_by(node)) == ([], [])


def test_a_node_that_is_lost_while_it_delivers_keeps_the_files_when_it_is_back(world):
    customer, node = world.customer(), world.nodes[0]
    job_id = customer.start()
    report = exit_with_outputs(node, job_id)
    node.is_silent = True
    world.run_for(21, 3)
    node.connect()
    assert (len(customer.job(job_id).attempts), kept_by(node)) == (2, [report.attempt_id])


@on_sqlite
def test_a_dead_node_of_an_earlier_attempt_does_not_fail_a_successful_jobs_download(
    world, tmp_path
):
    customer, node = world.customer(), world.nodes[0]
    job_id = customer.start()
    exit_with_outputs(node, job_id)
    node.is_silent = True
    world.run_for(21, 3)
    with pytest.raises(ApiError, match="n0 is not answering"):
        customer.client.download(job_id, tmp_path)
    world.finish(job_id)
    with pytest.warns(UserWarning, match="what attempt 1 left on its node is missing"):
        assert customer.client.download(job_id, tmp_path) == []


def test_asking_again_and_again_cannot_keep_the_files_for_ever(new_world):
    world = new_world(nodes=1, undelivered_kept_seconds=60)
    customer = world.customer()
    job_id = customer.start()
    report = exit_with_outputs(world.nodes[0], job_id)
    customer.cancel(job_id)
    report.phase, report.succeeded = Phase.DONE, False
    world.nodes[0].sync()
    assert "Cancelled on request. The files" in customer.job(job_id).reason.message
    [kept], began = customer.client.undelivered(job_id), world.now
    job = world.read(service.find, customer.caller, job_id)
    with pytest.raises(NotFound):  # noqa: PT012
        for _ in range(100):
            undelivered.ask_node(world.platform, job, kept.id, 0)
            world.now += timedelta(minutes=4)
    assert world.now - began == timedelta(hours=6, minutes=4)


@on_sqlite
def test_a_rented_machine_or_an_allocation_stays_for_the_stated_hour(new_cloud):
    for provider in ("command", "slurm"):
        cloud = new_cloud()
        cloud.pool(provider, max_nodes=1)
        world, customer = cloud.world, cloud.world.customer()
        job_id = customer.start()
        cloud.run_for(2)
        leave_outputs(world.nodes[0], job_id)
        assert "for 1h" in customer.log(job_id)
        for seconds, machines in ((1, 1), (3500, 1), (100, None), (100, 0)):
            world.now += timedelta(seconds=seconds)
            cloud.run_for(2)
            assert machines in (None, len(cloud.orders)), provider
        world.read(assert_nothing_leaks)


@on_sqlite
def test_a_file_that_is_sent_again_counts_once(new_world):
    world = new_world(max_output_files=2, max_output_bytes=10)
    customer = world.customer()
    job_id = customer.start()
    attempt_id = customer.job(job_id).attempts[0].id
    http = world.http(world.nodes[0].credential)

    def put(path, size_bytes):
        route = f"/v1/agent/attempts/{attempt_id}/output?path={path}"
        return http.put(route, content=bytes(size_bytes)).status_code

    sent = [put("a", 6), put("a", 7), put("b", 4), put("b", 3), put("c", 0), put("a", 1)]
    assert sent == [204, 204, 413, 204, 413, 204]
