import pytest
from sqlalchemy import text

from gardu import ApiError
from gardu.protocol.agent import Condition, SelfTest
from gardu_server.billing import prices
from gardu_server.fleet import node_admin, pools
from gardu_server.identity.permissions import SYSTEM
from tests.support.recovery import on_sqlite
from tests.support.world import Node


def shown(world, name="n0", language="en"):
    node = world.admin.get(f"/v1/admin/nodes/{name}", headers={"Accept-Language": language}).json()
    return node["state"], node["reason"]


@on_sqlite
def test_a_cordoned_node_keeps_its_jobs_and_gets_no_more(world):
    customer = world.customer()
    first = customer.start()
    assert world.admin.post("/v1/admin/nodes/n0/cordon").json()["state"] == "cordoned"
    second = customer.start()
    world.run_for(2)
    assert [customer.job(job).attempts[0].nodes for job in (first, second)] == [["n0"], ["n1"]]
    assert customer.job(first).state == "running"
    assert world.admin.post("/v1/admin/nodes/n0/resume").json()["state"] == "ready"


def test_a_faulty_node_returns_only_by_passing_the_self_test_that_was_asked_for(world):
    node = world.nodes[0]

    def answer(test_id, problem):
        node.condition = Condition(fault=problem, self_test=SelfTest(id=test_id, problem=problem))
        node.sync()

    node.condition = Condition(fault="GPU 3 no longer answers")
    node.sync()
    node.condition = Condition()  # As after a restart of its agent.
    node.connect()
    answer("test_unasked", None)
    assert shown(world) == ("cordoned", "GPU 3 no longer answers")
    for problem, state in ("GPU 3: bad memory", "cordoned"), (None, "ready"):
        assert world.write(node_admin.resume, SYSTEM, "n0").state == "testing"
        answer(node.link.desired().self_test_id, problem)
        assert shown(world) == (state, problem)


@pytest.mark.parametrize("left", [{"gpus": 7}, {"gpu_type": "cpu"}])
def test_a_node_that_comes_back_short_of_a_gpu_is_cordoned_until_it_has_it(world, left):
    world.write(prices.set_price, SYSTEM, "h100", 1)
    node = Node(world, "g", 8, "h100")
    world.nodes.append(node)
    whole = node.hello
    for hello, state in (whole.model_copy(update=left), "cordoned"), (whole, "ready"):
        node.hello = hello
        node.connect()
        assert "should have 8 × h100" in shown(world, "g")[1]
        assert "seharusnya 8 × h100" in shown(world, "g", language="id")[1]
        world.write(node_admin.resume, SYSTEM, "g")
        passed = SelfTest(id=node.link.desired().self_test_id, problem=None)
        node.condition = Condition(self_test=passed)
        node.sync()
        assert shown(world, "g")[0] == state


def test_faults_that_were_stored_in_english_still_show(new_cloud):
    cloud = new_cloud(nodes=1)
    cloud.pool("slurm")
    for statement in (
        "UPDATE nodes SET fault = 'Xid 79' WHERE name = 'n0'",
        """UPDATE pools SET last_error = 'p-1: full', cordoned_hosts = '{"h": "Xid 48"}'""",
    ):
        cloud.world.write(lambda tx, statement=statement: tx.execute(text(statement)))
    pool = cloud.world.read(pools.get, SYSTEM, "p")
    assert (pool.last_error, pool.cordoned_hosts) == ("p-1: full", {"h": "Xid 48"})
    assert shown(cloud.world, language="id") == ("cordoned", "Xid 79")


@on_sqlite
def test_a_rented_machine_that_is_not_what_its_pool_says_is_replaced(cloud):
    cloud.pool(max_nodes=1, idle_timeout=0)
    cloud.boots_at_once, customer = False, cloud.world.customer()
    job = customer.start()
    cloud.boot(gpus=7)
    cloud.boots_at_once = True
    cloud.run_for(4)
    assert cloud.orders == {}
    assert "should have 8" in cloud.world.read(pools.get, SYSTEM, "p").last_error
    cloud.run_for(10)
    first, second = customer.job(job).attempts
    assert (first.cost_idr, second.reason, customer.job(job).state) == (0, None, "running")


@on_sqlite
def test_an_engine_is_kept_off_a_faulty_machine_until_it_is_resumed(cloud):
    cloud.pool("slurm")
    cloud.boots_at_once, customer, world = False, cloud.world.customer(), cloud.world
    job = customer.start()
    cloud.boot(host="Node7")
    cloud.run_for(2)
    world.nodes[0].condition = Condition(fault="GPU 0 no longer answers")
    world.nodes[0].fail(job, code="gpu_error", platform_fault=True)
    cloud.run_for(2)
    assert [order.avoided_hosts for order in cloud.orders.values()] == [["Node7"]]
    assert world.read(pools.get, SYSTEM, "p").cordoned_hosts == {"Node7": "GPU 0 no longer answers"}
    assert world.admin.post("/v1/admin/pools/p/hosts/Node7/resume").json()["cordoned_hosts"] == {}


@pytest.mark.parametrize(("image", "cordoned"), [(None, ["Node7"]), ("own/image", [])])
def test_a_pod_in_which_cuda_never_starts_blames_its_host_only_in_the_pools_image(
    cloud, image, cordoned
):
    cloud.pool("kubernetes", kubernetes={"customer_images": True})
    cloud.boots_at_once, customer, world = False, cloud.world.customer(), cloud.world
    job = customer.start(image=image)
    cloud.boot(host="Node7")
    world.nodes[0].condition = Condition(fault="CUDA cannot start on GPU 0: no library")
    world.nodes[0].sync()
    cloud.run_for(3)
    assert list(world.read(pools.get, SYSTEM, "p").cordoned_hosts) == cordoned
    assert customer.job(job).attempts[0].cost_idr == 0


@on_sqlite
def test_a_drained_host_may_have_its_agent_stopped(cloud):
    cloud.pool(min_nodes=1, max_nodes=None, command={"program": "x", "hosts": ["h"]})
    cloud.run_for(1)
    cloud.world.write(node_admin.drain, SYSTEM, "h")
    cloud.world.nodes[0].is_silent = True
    cloud.run_for(17)
    assert (cloud.states(), cloud.creates) == ({"h": "lost"}, 1)
    cloud.world.write(node_admin.resume, SYSTEM, "h")
    cloud.run_for(1)
    assert cloud.creates == 2


def test_only_an_idle_node_is_removed_and_a_revoked_one_is_shut_out_at_once(world):
    customer, node = world.customer(), world.nodes[0]
    job = customer.start()
    world.run_for(5)
    assert world.admin.delete("/v1/admin/nodes/n0").status_code == 409
    assert world.admin.post("/v1/admin/nodes/n0/revoke").json()["state"] == "removed"
    assert node.link.desired() is None
    assert world.http(node.credential).get("/v1/agent/attempts/x/code").status_code == 401
    world.run_for(1)
    lost, again = customer.job(job).attempts
    assert (lost.refunded_idr, again.nodes) == (lost.cost_idr, ["n1"])
    assert lost.cost_idr > 0
    Node(world, "n0", 4)
    assert world.admin.delete("/v1/admin/nodes/n0").json()["gpus"] == 4


def test_a_revoked_host_of_a_pool_gets_no_new_credential_until_it_is_resumed(cloud):
    cloud.pool(min_nodes=1, max_nodes=None, command={"program": "x", "hosts": ["h"]})
    cloud.run_for(1)
    cloud.world.write(node_admin.remove, SYSTEM, "h", even_if_busy=True)
    cloud.run_for(3)
    assert (cloud.states(), cloud.orders) == ({"h": "cordoned"}, {})
    cloud.world.write(node_admin.resume, SYSTEM, "h")
    cloud.run_for(1)
    assert cloud.states() == {"h": "ready"}


def test_a_job_gets_one_mig_slice_on_a_node(world):
    world.write(prices.set_price, SYSTEM, "h100-mig-1g.10gb", 1)
    world.nodes.append(Node(world, "g", 7, "h100-mig-1g.10gb"))
    customer = world.customer()
    assert customer.job(customer.start(gpu_type="h100-mig-1g.10gb")).state == "running"
    with pytest.raises(ApiError, match="one MIG slice"):
        customer.submit(gpu_type="h100-mig-1g.10gb", gpus_per_node=2)
