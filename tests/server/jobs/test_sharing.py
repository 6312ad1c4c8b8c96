"""Who shares a node: processors and memory, and one organisation at a time."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier

import pytest

from gardu import ApiError
from gardu.models import NetworkSettings
from gardu.protocol.agent import Allocatable
from gardu_server.core.errors import Conflict, Invalid
from gardu_server.fleet import node_admin, outbound, pools
from gardu_server.identity.permissions import SYSTEM
from gardu_server.jobs.scheduling import placing, snapshot_reader
from gardu_server.jobs.scheduling.policy.plan import plan
from tests.support.dashboard import operators_link, signed_in
from tests.support.recovery import on_sqlite
from tests.support.world import Node

SMALL = Allocatable(cpus=8, memory_mib=8192)


def add(world, name="n", gpus=8, **traits):
    world.nodes.append(Node(world, name, gpus, **traits))
    return world.nodes[-1]


def refusal(customer, **spec):
    with pytest.raises(Invalid) as caught:
        customer.submit(**spec)
    return caught.value.field, str(caught.value.problem)


def states(*pairs):
    return [customer.job(job_id).state for customer, job_id in pairs]


@on_sqlite
def test_a_job_gets_what_it_asks_for_and_the_next_waits_for_it(new_world):
    world = new_world(nodes=0)
    node, customer = add(world, allocatable=SMALL), world.customer()
    first = customer.start(cpus="1,5", memory="6 GB")
    second = customer.start(gpus_per_node=3)
    third = customer.start(memory="3Gi")
    given = node.process_of(first).assignment
    assert (given.cpus, given.memory_mib) == (1.5, 6144)
    assert (customer.job(first).cpus, customer.job(first).memory) == (1.5, "6GiB")
    assert customer.job(second).reason.message.startswith("Waiting for processors or memory")
    assert customer.job(third).reason.message.endswith("It asks for 3 GiB of memory on each node.")
    world.run_for(2)
    world.finish(first)
    assert states((customer, second), (customer, third)) == ["running", "running"]
    assert customer.job(first).gpu_seconds == 2


@on_sqlite
def test_more_than_is_on_offer_is_refused_with_the_most(new_world):
    world = new_world(nodes=0, max_share_multiple=4)
    add(world, allocatable=SMALL)
    add(world, "large", allocatable=Allocatable(cpus=16, memory_mib=16_000))
    customer = world.customer()
    with pytest.raises(ApiError, match="the most on offer for each node is 16000MiB") as caught:
        customer.client.submit({"command": "x", "memory": "16GB"})
    assert (caught.value.status, caught.value.code) == (422, "unschedulable")
    assert refusal(customer, cpus=9, nodes=2) == ("cpus", "the most on offer for each node is 8")
    assert "with this many GPUs is 8;" in refusal(customer, cpus=8.5)[1]
    assert customer.job(customer.start(cpus=16, gpus_per_node=2)).attempts[0].nodes == ["large"]
    booked = customer.reserve(gpus_per_node=2).id
    assert (
        "inside this reservation is 2GiB" in refusal(customer, memory="3GB", reservation=booked)[1]
    )


@on_sqlite
def test_an_agent_that_does_not_say_what_it_has_takes_only_jobs_that_do_not_ask(new_world):
    world = new_world(nodes=0)
    add(world, allocatable=None, lacks=None)
    customer = world.customer()
    assert "upgrade their agents" in refusal(customer, memory="1GB")[1]
    assert customer.job(customer.start()).state == "running"


@on_sqlite
@pytest.mark.parametrize(
    "key",
    [{"setup": "make"}, {"python": "3.12"}, {"keep_on_failure": 9}, {"launch": "head"}],
    ids=min,
)
def test_an_older_agent_is_not_given_a_key_that_it_would_ignore(new_world, key):
    world = new_world(nodes=0)
    old, customer = add(world, "old", lacks=None), world.customer()
    job_id = customer.start(**key)
    [attempt] = customer.job(job_id).attempts
    assert f"The agent on old is too old for '{min(key)}'." in attempt.reason.message
    assert (old.processes, attempt.cost_idr) == ({}, 0)
    add(world, "new", address="10.0.0.2")
    world.run_for(120, step_seconds=5)
    job = customer.job(job_id)
    assert (job.state, job.attempts[-1].nodes) == ("running", ["new"])


@pytest.mark.parametrize(
    ("traits", "expected"),
    [
        pytest.param([{}], "running", id="protected"),
        pytest.param([{"lacks": ["scratch"]}], "queued", id="lacks-one"),
        pytest.param([{"lacks": None}], "queued", id="older-agent"),
        pytest.param([{"lacks": None, "runtime": "process"}], "running", id="waived"),
        pytest.param([{"lacks": None}, {}], "queued", id="same-address"),
        pytest.param([{"lacks": None}, {"address": "10.0.0.2"}], "running", id="two-machines"),
        pytest.param(
            [{"lacks": None, "host": "h"}, {"address": "10.0.0.2", "host": "h"}],
            "queued",
            id="same-host",
        ),
    ],
)
@on_sqlite
def test_whether_a_second_organisation_joins_the_first(new_world, traits, expected):
    world = new_world(nodes=0)
    for number, own in enumerate(traits):
        add(world, f"n{number}", **own)
    first, second = world.customer(), world.customer()
    first.start()
    assert second.job(second.start()).state == expected


@on_sqlite
def test_the_second_organisation_starts_once_the_firsts_processes_are_gone(new_world):
    world = new_world(nodes=0)
    add(world, lacks=["network"])
    first, second = world.customer(), world.customer()
    running = first.start(grace_period=10)
    waiting = second.start(kind="notebook", command=None)
    assert second.reason(waiting) == "isolation"
    world.run_for(5, 5)
    later = first.start()
    first.cancel(running)
    world.settle()
    world.run_for(9, 9)
    jobs = (first, running), (second, waiting), (first, later)
    assert states(*jobs) == ["stopping", "queued", "queued"]
    world.run_for(2)
    assert states(*jobs) == ["cancelled", "running", "queued"]


@on_sqlite
def test_a_lost_or_cordoned_agents_job_still_holds_its_machine(new_world):
    world = new_world(nodes=0, cut_off_seconds=60, max_grace_seconds=30, max_restarts=0)
    lost = add(world, "a", lacks=["cpu"])
    first, second = world.customer(), world.customer()
    running = first.start()
    add(world, "b")
    world.write(node_admin.cordon, SYSTEM, "a")
    waiting = second.start()
    lost.is_silent = True
    world.run_for(90, 5)
    assert states((first, running), (second, waiting)) == ["failed", "queued"]
    world.run_for(30, 30)
    assert second.job(waiting).state == "running"


@on_sqlite
def test_an_agent_that_returns_with_less_keeps_its_jobs_and_gets_no_more(new_world):
    world = new_world(nodes=0)
    node, first, second = add(world), world.customer(), world.customer()
    jobs = [(first, first.start()), (second, second.start())]
    node.lack(["memory"])
    node.connect()
    jobs.append((first, first.start()))
    assert states(*jobs) == ["running", "running", "queued"]
    world.finish(jobs[1][1])
    assert states(*jobs) == ["running", "succeeded", "running"]


@pytest.mark.parametrize("cause", ["organisation", "memory"])
@pytest.mark.every_case_on_postgresql
def test_of_two_leaders_placements_that_cannot_both_stand_one_does(new_world, cause):
    world = new_world(nodes=0)
    if cause == "memory":
        add(world, allocatable=SMALL)
    else:
        add(world, "a", lacks=["network"]), add(world, "b")
    jobs = [(one, one.submit(memory="5GB")) for one in (world.customer(), world.customer())]
    taken, barrier = world.read(snapshot_reader.take).snapshot, Barrier(2)

    def lead(number):
        [place] = plan(replace(taken, queue=[taken.queue[number]])).places
        host = number % len(world.nodes)
        barrier.wait()
        placing.apply(world.platform, taken, [place._replace(allocation=((host, 1 << number),))])

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lead, range(2)))
    assert sorted(states(*jobs)) == ["queued", "starting"]


@on_sqlite
def test_nobody_reserves_gpus_beside_another_organisation(new_world):
    world = new_world(nodes=0)
    add(world, lacks=["network"])
    first, second = world.customer(), world.customer()
    running = first.start()
    with pytest.raises(Conflict):
        second.reserve(gpus_per_node=2)
    world.finish(running)
    second.reserve(gpus_per_node=2)
    assert first.reason(first.start()) == "isolation"
    with pytest.raises(Conflict):
        first.reserve(gpus_per_node=2)


@on_sqlite
def test_a_gang_that_could_only_be_a_mix_is_refused_or_waits(new_world):
    world = new_world(nodes=1)
    add(world, "plain", lacks=["gang_network"], address="10.0.0.2")
    customer = world.customer()
    assert "would mix nodes" in refusal(customer, nodes=2)[1]
    add(world, "other")
    world.write(node_admin.cordon, SYSTEM, "other")
    job = customer.start(nodes=2)
    assert "would mix nodes" in customer.job(job).reason.message
    world.write(node_admin.resume, SYSTEM, "other")
    world.settle()
    assert sorted(customer.job(job).attempts[0].nodes) == ["n0", "other"]


@on_sqlite
def test_with_outbound_traffic_off_a_job_goes_only_where_that_is_enforced(new_world):
    world = new_world(nodes=0)
    add(world, "a", lacks=["network", "gang_network"])
    customer = world.customer()
    world.write(outbound.store, customer.org_id, NetworkSettings(outbound_enabled=False))
    job = customer.start()
    assert customer.reason(job) == "isolation"
    add(world, "b", lacks=["gang_network"])
    gang = customer.start(nodes=2)
    assert customer.job(job).attempts[0].nodes == ["b"]
    assert "outbound traffic" in customer.job(gang).reason.message


@on_sqlite
def test_a_pool_learns_what_its_machines_have_from_the_first_that_boots(cloud):
    cloud.pool()
    cloud.boots_at_once, customer = False, cloud.world.customer()
    jobs = [customer.start(memory="5GB"), customer.start(memory="5GB")]
    assert len(cloud.orders) == 1
    cloud.boot(allocatable=SMALL)
    cloud.world.settle()
    assert [[a.nodes[0] for a in customer.job(job).attempts] for job in jobs] == [
        ["p-1"],
        ["p-1", "p-2"],
    ]
    assert refusal(customer, memory="9GB")[1] == "the most on offer for each node is 8GiB"


def test_a_machine_that_boots_with_less_than_its_pool_had_launches_one_organisation(cloud):
    cloud.pool()
    cloud.boots_at_once = False
    first, second = cloud.world.customer(), cloud.world.customer()
    first.start(gpus_per_node=8)
    cloud.boot(address="10.0.0.1")
    jobs = [(one, one.start()) for one in (first, second)]
    assert states(*jobs) == ["provisioning", "provisioning"]
    cloud.boot(address="10.0.0.2", lacks=["cpu"])
    cloud.world.settle()
    assert states(*jobs) == ["running", "queued"]
    assert second.reason(jobs[1][1]) == "isolation"


def test_nodes_that_fell_back_to_no_isolation_serve_only_their_first_organisation(cloud, tmp_path):
    def start_up(is_fallback):
        spec = {"name": "local", "runtime": "process", "server_url": "http://x"}
        spec["folder"] = str(tmp_path)
        nodes = [pools.NodeSpec(f"local-{number}", "cpu", 2, {}) for number in range(2)]
        cloud.world.write(pools.define_local, spec, nodes, is_fallback)
        cloud.run_for(2)

    start_up(is_fallback=True)
    first, second = cloud.world.customer(), cloud.world.customer()
    running = first.submit()
    cloud.world.write(node_admin.cordon, SYSTEM, "local-1")
    early = second.submit(gpus_per_node=2)
    cloud.world.settle()
    cloud.world.finish(running)
    start_up(is_fallback=True)
    assert "install bubblewrap" in second.job(early).reason.message
    assert "install bubblewrap" in refusal(second)[1]
    again = first.start()
    assert first.job(again).state == "running"
    cloud.world.finish(again)
    start_up(is_fallback=False)
    assert second.job(early).state == "running"


@on_sqlite
def test_an_operator_sees_what_a_node_lacks_and_whom_it_serves(new_world):
    world = new_world(nodes=0)
    add(world, "a", lacks=["cpu", "scratch"], allocatable=SMALL), add(world, "b")
    add(world, "c", address="10.0.0.3"), add(world, "d", address="10.0.0.4", lacks=None)
    add(world, "e", address="10.0.0.5", lacks=["network"], runtime="process")
    a, b, c, d, e = world.admin.get("/v1/admin/nodes").json()["items"]
    sharing = [node["sharing"] for node in (a, b, c, d, e)]
    assert sharing == ["one_org", "one_org", "shared", "one_org", "trusted"]
    assert a["protections"] == ["network", "gang_network", "memory", "processes"]
    assert (a["cpus"], a["memory_mib"]) == (8, 8192)
    lacking = {"protection": "cpu", "reason": "it is not root", "fix": "run it as root"}
    assert a["missing_protections"][0] == lacking
    assert b["sharing_reason"].startswith("Another node on the same machine")
    assert (d["protections"], d["missing_protections"][0]["fix"]) == ([], "Upgrade the agent.")
    page = signed_in(world, operators_link(world)).get("/admin/nodes/a").text
    for text in "one organisation at a time", "Scratch-disk limit", "run it as root", "8 GiB":
        assert text in page
