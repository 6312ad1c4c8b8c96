"""`launch: head`, and what a gang's nodes are told so that they can reach each other."""

import pytest

from gardu import InputError
from gardu.spec.loading import build_spec
from tests.support.recovery import on_sqlite


def start(world, **spec):
    customer = world.customer()
    return customer, customer.start(nodes=2, launch="head", command="polite", **spec)


def test_the_job_ends_with_node_0_and_every_node_is_billed_until_then(world):
    customer, job_id = start(world)
    world.run_for(5)
    world.nodes[0].exit(job_id)
    world.settle()
    job = customer.job(job_id)
    assert (job.state, job.exit_code, job.gpu_seconds) == ("succeeded", 0, 10)


@on_sqlite
def test_the_job_fails_as_node_0_does(world):
    customer, job_id = start(world)
    world.nodes[0].exit(job_id, 7)
    world.settle()
    assert (customer.job(job_id).state, customer.job(job_id).exit_code) == ("failed", 7)


@on_sqlite
def test_the_other_nodes_go_on_while_node_0_uses_its_grace_period(world):
    customer = world.customer()
    job_id = customer.start(nodes=2, launch="head", grace_period=20)
    customer.cancel(job_id)
    world.run_for(10, 5)
    graces = [node.process_of(job_id).assignment.stop_grace_seconds for node in world.nodes[:2]]
    assert graces == [20, None]
    world.run_for(20, 5)
    assert customer.job(job_id).state == "cancelled"


@on_sqlite
def test_a_lost_worker_is_a_lost_node(world):
    customer, job_id = start(world)
    world.run_for(4, 2)
    world.nodes[1].is_silent = True
    world.run_for(24, 3)
    job = customer.job(job_id)
    assert (job.attempts[0].reason.code, job.state) == ("node_lost", "queued")
    assert job.refunded_idr > 0


@on_sqlite
def test_each_gang_has_a_key_of_its_own_and_one_node_has_none(world):
    customer = world.customer()
    keys = []
    for nodes in 2, 2, 1:
        job_id = customer.start(nodes=nodes)
        processes = filter(None, (node.process_of(job_id) for node in world.nodes))
        keys += {process.assignment.ssh_key for process in processes}
    assert (len(keys), len(set(keys)), keys[2]) == (3, 3, None)


def test_a_recipe_has_no_head():
    with pytest.raises(InputError, match="launch: head needs a command"):
        build_spec({"launch": "head", "recipe": {"name": "pretrain", "model": "debug"}})
