"""A job that reports no steps is judged by the life that its nodes see."""

from datetime import timedelta

import pytest

from gardu_server.jobs.agents.watchdog import Watchdog
from tests.support.recovery import on_sqlite


def be_quiet(world, job_id, nodes, seconds):
    """These nodes see no life. The others, like a 0.1.0 agent, never say so."""
    for _ in range(seconds // 5):
        for node in nodes:
            node.process_of(job_id).report.quiet_ms += 5000
        world.run_for(5, 5)


@on_sqlite
def test_a_job_is_hung_once_every_node_has_been_quiet_for_the_timeout(world):
    customer = world.customer()
    job_id = customer.start(nodes=2, hang_timeout=20)
    be_quiet(world, job_id, world.nodes, 20)
    world.nodes[1].process_of(job_id).report.quiet_ms = 0
    be_quiet(world, job_id, world.nodes, 20)
    assert customer.job(job_id).state == "running"
    be_quiet(world, job_id, world.nodes, 5)
    assert all(node.process_of(job_id).assignment.wants_stacks for node in world.nodes)
    world.run_for(5, 5)
    job = customer.job(job_id)
    assert (job.state, job.reason.code, job.refunded_idr) == ("failed", "hung", 0)
    assert "no life for 20s" in job.reason.message


@pytest.mark.parametrize("quiet_nodes", [0, 1])
def test_one_node_that_works_or_cannot_tell_keeps_the_gang_going(world, quiet_nodes):
    customer = world.customer()
    job_id = customer.start(nodes=2, hang_timeout=10)
    be_quiet(world, job_id, world.nodes[:quiet_nodes], 30)
    assert customer.job(job_id).state == "running"


def test_a_node_that_is_left_alone_hangs_from_when_its_peer_ended(world):
    customer = world.customer()
    job_id = customer.start(nodes=2, hang_timeout=10)
    be_quiet(world, job_id, world.nodes[:1], 20)
    world.nodes[1].exit(job_id)
    be_quiet(world, job_id, world.nodes[:1], 10)
    assert customer.job(job_id).state == "running"
    be_quiet(world, job_id, world.nodes[:1], 5)
    assert customer.reason(job_id) == "hung"


def test_time_in_which_a_node_was_unheard_does_not_count(world):
    customer = world.customer()
    job_id = customer.start(hang_timeout=20)
    nodes = [node for node in world.nodes if node.process_of(job_id)]
    be_quiet(world, job_id, nodes, 10)
    world.now += timedelta(seconds=300)
    world.watchdog = Watchdog(world.platform)
    nodes[0].process_of(job_id).report.quiet_ms += 300_000
    for node in world.nodes:
        node.connect()
        node.sync()
    be_quiet(world, job_id, nodes, 10)
    assert customer.job(job_id).state == "running"
    be_quiet(world, job_id, nodes, 5)
    assert customer.reason(job_id) == "hung"


def test_an_idle_notebook_is_not_hung(world):
    customer = world.customer()
    job_id = customer.start(kind="notebook", command=None, hang_timeout=10)
    be_quiet(world, job_id, [node for node in world.nodes if node.process_of(job_id)], 30)
    assert customer.job(job_id).state == "running"
