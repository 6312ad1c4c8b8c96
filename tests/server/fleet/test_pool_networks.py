"""What a Kubernetes pool does before and after the check of its network."""

from gardu.messages import Message
from gardu_server.fleet import pools
from gardu_server.fleet.pool_networks import Verdict
from gardu_server.identity.permissions import SYSTEM
from gardu_server.jobs import network
from gardu_worker.providers.base import StartFailed
from tests.support.recovery import on_sqlite


def pool_of(cloud):
    return cloud.world.read(pools.get, SYSTEM, "p")


def jobs_with_pods(cloud):
    return {order.job.job_id for order in cloud.orders.values()}


@on_sqlite
def test_no_pod_is_made_until_the_check_has_a_verdict_and_then_organisations_share(cloud):
    cloud.errors["check_network"] = StartFailed("no route")
    cloud.pool("kubernetes")
    jobs = {cloud.world.customer(name=name).start() for name in "AB"}
    cloud.run_for(3)
    assert cloud.orders == {}
    assert "No job starts here" in pool_of(cloud).network_problem
    assert pool_of(cloud).last_error.endswith("will be repeated: no route")
    cloud.errors.clear()
    cloud.run_for(5)
    assert (jobs_with_pods(cloud), pool_of(cloud).network_problem) == (jobs, None)


@on_sqlite
def test_a_network_that_ignores_policies_serves_one_organisation_at_a_time(cloud):
    cloud.verdict = None  # So that both are placed before it is known.
    cloud.pool("kubernetes")
    first, second = (cloud.world.customer(name=name) for name in "AB")
    own = [first.start(), first.start()]
    cloud.run_for(1)
    other = second.start()
    cloud.verdict = Verdict(Message("fleet.policies_ignored"))
    cloud.run_for(4)
    assert jobs_with_pods(cloud) == {*own}
    assert "one organisation at a time" in pool_of(cloud).network_problem
    cloud.world.finish(own[0])
    assert jobs_with_pods(cloud) == {own[1]}
    cloud.world.finish(own[1])
    assert jobs_with_pods(cloud) == {other}


def test_the_hosts_network_needs_no_check_and_a_change_needs_a_new_one(cloud):
    cloud.verdict = None
    cloud.pool("kubernetes", kubernetes={"host_network": True})
    customers = [cloud.world.customer(name=name) for name in "AB"]
    jobs = [customer.start() for customer in customers]
    assert jobs_with_pods(cloud) == {jobs[0]}
    assert customers[1].job(jobs[1]).state == "queued"
    assert "Turn off host_network" in pool_of(cloud).network_problem
    assert "not yet found out" in cloud.pool("kubernetes").network_problem
    cloud.verdict = Verdict(None)
    cloud.run_for(3)
    assert cloud.pool("kubernetes").network_problem is None


def test_turning_outbound_off_reaches_running_pods_or_keeps_the_job_off_the_pool(cloud):
    cloud.pool("kubernetes", allowed_destinations=["10.1.0.0/16"])
    customer, cloud.boots_at_once = cloud.world.customer(), False
    job = customer.start(nodes=2)
    cloud.boot()
    cloud.run_for(1)
    [(machine, order)] = cloud.orders.items()
    assert (order.outbound.is_enabled, order.outbound.allowed) == (True, ["10.1.0.0/16"])
    cloud.world.write(network.set_outbound, customer.caller, is_enabled=False)
    cloud.world.settle()
    assert not cloud.outbound[machine].is_enabled
    cloud.world.finish(job)

    cloud.pool("kubernetes", kubernetes={"host_network": True})
    job = customer.start()
    cloud.run_for(2)
    assert (cloud.orders, customer.job(job).attempts) == ({}, [])
