"""What nodes are told of a job's network. The agent's tests try the real one."""

import pytest

from gardu import Client
from gardu.errors import ApiError
from gardu.protocol.agent import OutboundPolicy, Protection
from tests.support.world import Node

GB = 10**9


@pytest.fixture
def admin(world):
    return world.keep(Client(world.url, world.admin_key)).admin


def process_of(world, job_id):
    world.settle()
    return next(filter(None, (node.process_of(job_id) for node in world.nodes)))


def test_each_gang_has_a_key_of_its_own_until_it_has_started(world):
    job_ids = [world.customer().submit(nodes=2) for _ in range(2)]
    for node in world.nodes:
        node.is_silent = True
    world.settle()
    told = [[one.gang_network for one in node.link.desired().assignments] for node in world.nodes]
    assert told[0] == told[1]
    assert len({gang.key for gang in told[0]}) == 2
    assert [peer.address for peer in told[0][0].peers] == [n.hello.address for n in world.nodes]
    for node in world.nodes:
        node.is_silent = False
    world.run_for(1)
    assert process_of(world, job_ids[0]).assignment.gang_network is None


def test_a_gang_on_the_hosts_network_installs_from_the_allowed_places(new_world):
    world = new_world(nodes=0, allowed_destinations="mirror.internal:443")
    world.nodes += [Node(world, name, 8, lacks=[Protection.GANG_NETWORK]) for name in "ab"]
    world.customer().submit(nodes=2, gpus_per_node=8)
    for node in world.nodes:
        node.is_silent = True
    world.settle()
    [told] = world.nodes[0].link.desired().assignments
    assert (told.has_private_network, told.outbound.allowed) == (False, ["mirror.internal:443"])


def test_a_running_job_follows_its_pool_its_organisation_and_its_own_cap(new_world):
    world = new_world(nodes=0, allowed_destinations="s3.internal:443")
    admin, customer = world.keep(Client(world.url, world.admin_key)).admin, world.customer()
    pool = {"name": "p", "provider": "manual", "gpu_type": "cpu", "gpus_per_node": 8}
    admin.apply_pool(pool | {"allowed_destinations": "10.1.0.0/16"})
    world.nodes.append(Node(world, "n", 8, token=admin.create_join_token(pool="p").token))
    job_id, other_id = customer.start(), world.customer().start()
    usual = OutboundPolicy(allowed=["s3.internal:443", "10.1.0.0/16"])
    assert process_of(world, job_id).assignment.outbound == usual

    admin.set_network(customer.org_id, max_mbit_per_s=100, mail_allowed=True)
    assert customer.client.set_outbound(False).max_mbit_per_s == 100
    changes = {"is_enabled": False, "allows_mail": True, "max_mbit_per_s": 100}
    assert process_of(world, job_id).assignment.outbound == usual.model_copy(update=changes)
    for cap, rate in (5, 5), (None, 100):
        admin.cap_traffic(job_id, cap)
        assert process_of(world, job_id).assignment.outbound.max_mbit_per_s == rate
    assert process_of(world, other_id).assignment.outbound == usual
    assert process_of(world, other_id).assignment.has_private_network
    assert not admin.set_network(customer.org_id).outbound_enabled  # That one is the owners'.


def test_a_change_that_a_running_job_could_not_obey_is_refused(new_world):
    world = new_world(nodes=0)
    world.nodes.append(Node(world, "n", 8, runtime="process"))
    admin, customer = world.keep(Client(world.url, world.admin_key)).admin, world.customer()
    job_id = customer.start()
    for change in lambda: customer.client.set_outbound(False), lambda: admin.cap_traffic(job_id, 5):
        with pytest.raises(ApiError, match=f"{job_id} cannot be changed"):
            change()
    assert customer.job(job_id).attempts[0].outbound_bytes is None
    world.finish(job_id)
    customer.client.set_outbound(False)
    later_id = customer.start()
    world.run_for(5)
    assert [
        attempt.started_at for attempt in customer.job(later_id).attempts if attempt.started_at
    ] == []


def test_traffic_adds_up_over_nodes_and_attempts_and_a_job_stops_past_its_limit(world, admin):
    customer = world.customer()
    admin.set_network(customer.org_id, max_gb_per_job=5)
    job_id, quiet_id = customer.start(nodes=2, retries=1, command="polite"), customer.start()

    def send(gb):
        for node in world.nodes:
            node.process_of(job_id).report.outbound_bytes = int(gb * GB)
        world.run_for(1)

    send(1)
    send(0.5)  # As an agent reports after a restart.
    world.finish(job_id, exit_code=1)
    world.run_for(60, 10)
    send(1.5)
    listed = [(one.job_id, one.outbound_bytes) for one in admin.traffic()]
    assert (listed, customer.job(job_id).state) == ([(job_id, 5 * GB), (quiet_id, 0)], "running")
    send(1.501)
    job = customer.job(job_id)
    assert (job.state, job.reason.code, job.refunded_idr) == ("failed", "outbound_limit", 0)
    assert "5 GB" in job.reason.message
    assert [attempt.outbound_bytes for attempt in job.attempts] == [2 * GB, 3_002_000_000]


def test_each_organisation_has_a_partition_of_its_own(world, admin):
    first, second = world.customer(), world.customer()
    assert admin.set_network(first.org_id, rdma_pkey="0x8A01").rdma_pkey == 0x0A01
    for pkey, words in (
        (0x0A01, first.org_id),
        ("0xffff", "0x7ffe"),
        ("a01", "0x7ffe"),
        (0, "0x7ffe"),
    ):
        with pytest.raises(ApiError, match=words):
            admin.set_network(second.org_id, rdma_pkey=pkey)
    first.submit(nodes=2)
    for node in world.nodes:
        node.is_silent = True
    world.settle()
    assert [node.link.desired().assignments[0].rdma_pkey for node in world.nodes] == [0x0A01] * 2
