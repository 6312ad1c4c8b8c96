"""Jobs with `gpus_per_node: 0`: their price, their quota, and how they give way."""

import csv
import io

import pytest

from gardu.protocol.agent import Spare
from gardu_server.billing.metering import usage
from gardu_server.core import months
from gardu_server.fleet import node_admin
from gardu_server.identity.permissions import SYSTEM
from tests.support.recovery import on_sqlite
from tests.support.world import Node

SPEC = {"command": "x", "gpus_per_node": 0}
PRICE = {"price_idr_per_cpu_hour": 3600, "price_idr_per_gib_hour": 360}


@pytest.fixture
def world(new_world):
    """Two nodes, each with 2 GPUs, 16 processors and 32 GiB."""
    made = new_world(gpus=2)
    made.price_cpus()
    return made


def refusal(customer, status=422, **spec):
    answer = customer.http.post("/v1/jobs", json=SPEC | spec)
    assert answer.status_code == status, answer.text
    return answer.json()["detail"]


def test_it_is_on_offer_only_while_it_has_a_price(new_world):
    world = new_world()
    customer = world.customer()
    assert "gardu admin cpu-price" in refusal(customer)
    assert customer.http.put("/v1/admin/cpu-price", json=PRICE).status_code == 403
    assert world.admin.put("/v1/admin/cpu-price", json=PRICE).json() == PRICE
    assert "Rp3.600" in world.http(None).get("/pricing").text
    job_id = customer.submit(**SPEC)
    world.admin.delete("/v1/admin/cpu-price").raise_for_status()
    assert "no price" in refusal(customer)
    assert customer.client.cpu_price().price_idr_per_cpu_hour is None
    world.settle()
    job = customer.job(job_id)
    assert (job.state, job.cpus, job.memory, job.price_idr_per_hour) == ("running", 1, "1GiB", 3960)


def test_the_charge_is_the_estimate_and_counts_no_gpu_time(world):
    customer = world.customer()
    customer.set_terms(discount_percent=10)
    spec = SPEC | {"nodes": 2, "cpus": 2.5, "memory": "1500MiB", "max_runtime": 100}
    estimate = customer.client.estimate(spec)
    idr_per_hour = 5 * 3240 + 3000 * 324 // 1024
    assert (estimate.gpus, estimate.cpus, estimate.price_idr_per_hour) == (0, 5, idr_per_hour)
    job_id = customer.submit(**spec)
    world.price_cpus(cpu_idr=99_999)
    world.settle()
    assert customer.wallet().held_idr == estimate.hold_idr == estimate.max_cost_idr
    assert [node.process_of(job_id).assignment.devices for node in world.nodes] == [[], []]
    world.run_for(135, 5)

    job = customer.job(job_id)
    [attempt] = job.attempts
    assert (job.reason.code, attempt.billed_seconds, attempt.gpu_seconds) == ("max_runtime", 130, 0)
    assert attempt.price_idr_per_hour == idr_per_hour
    assert attempt.cost_idr == 130 * idr_per_hour // 3600 == estimate.max_cost_idr
    assert customer.wallet().balance_idr == 10_000_000 - job.cost_idr
    used = customer.client.usage(group_by="gpu_type")
    assert [(g.key, g.gpu_seconds, g.cost_idr) for g in used.groups] == [("none", 0, job.cost_idr)]
    month = world.read(months.this_month)
    assert world.read(usage.gpu_seconds_by_type, month) == {}
    assert_exports_add_up(customer, month.name, job)
    world.assert_sound()


def assert_exports_add_up(customer, month, job):
    def rows(name):
        answer = customer.http.get(f"/v1/exports/{name}.csv", params={"month": month})
        text = answer.raise_for_status().text.lstrip("\ufeff")
        delimiter = ";" if ";" in text.partition("\n")[0] else ","
        return list(csv.DictReader(io.StringIO(text), delimiter=delimiter))

    [row] = rows("usage")
    assert int(row["billed_seconds"]) * int(row["price_idr_per_hour"]) // 3600 == job.cost_idr
    [row] = [row for row in rows("focus") if row["ChargeCategory"] == "Usage"]
    assert (row["PricingUnit"], float(row["BilledCost"])) == ("Hours", job.cost_idr)
    assert float(row["ListCost"]) > job.cost_idr


@on_sqlite
@pytest.mark.parametrize(
    ("credit_idr", "spec", "code"),
    [(10**6, {"max_cost_idr": 700}, "max_cost"), (700, {}, "insufficient_funds")],
)
def test_it_stops_within_its_money(world, credit_idr, spec, code):
    customer = world.customer(credit_idr)
    job_id = customer.start(**SPEC, **spec, grace_period=10)
    world.run_for(660, 10)
    job = customer.job(job_id)
    assert job.reason.code == code
    assert 680 < job.cost_idr - job.refunded_idr <= 700
    world.assert_sound()


def test_only_max_cpus_limits_it(world):
    customer = world.customer()
    customer.set_quota(max_gpus=0, max_gpu_hours_per_month=0, max_cpus=3)
    assert "max_cpus is 3" in refusal(customer, 403, nodes=2, cpus=2)
    first, second = (customer.start(**SPEC, cpus=2) for _ in range(2))
    world.run_for(40, 10)
    assert (customer.job(first).state, customer.reason(second)) == ("running", "quota_exceeded")
    quota = customer.client.quota()
    assert (quota.cpus_in_use, quota.gpus_in_use, quota.gpu_hours_this_month) == (2, 0, 0)
    world.finish(first)
    assert customer.job(second).state == "running"


@on_sqlite
def test_memory_counts_against_max_cpus(world):
    customer = world.customer()
    customer.set_quota(max_cpus=3)
    assert "counts as 4 processors" in refusal(customer, 403, cpus=0.1, memory="32GiB")
    first, second = (customer.start(**SPEC, cpus=0.5, memory="16GiB") for _ in range(2))
    assert (customer.client.quota().cpus_in_use, customer.reason(second)) == (2, "quota_exceeded")
    assert customer.job(first).price_idr_per_hour == 1800 + 16 * 360


@on_sqlite
def test_an_organisation_with_no_quota_has_the_default(new_world):
    world = new_world(default_max_cpus=2)
    world.price_cpus()
    customer = world.customer()
    assert "max_cpus is 2" in refusal(customer, 403, cpus=3)
    world.admin.put(f"/v1/admin/orgs/{customer.org_id}/quota", json={"max_cpus": 3})
    assert customer.job(customer.start(**SPEC, cpus=3)).state == "running"


def test_it_gives_way_at_once_is_refunded_and_starts_again(world):
    customer, other = world.customer(), world.customer()
    job_id = customer.start(**SPEC, cpus=4)
    world.run_for(20, 10)
    training = other.start(nodes=2, gpus_per_node=2)
    assert other.job(training).state == "running"
    world.run_for(20, 5)
    job = customer.job(job_id)
    [attempt] = job.attempts
    assert (attempt.reason.code, attempt.billed_seconds) == ("preempted", 25)
    assert attempt.refunded_idr == attempt.cost_idr > 0
    assert job.reason.message.startswith("Waiting for 1 × 4 vCPU to be spare.")
    world.finish(training)
    assert customer.job(job_id).state == "running"
    world.assert_sound()


@on_sqlite
def test_its_own_organisation_cannot_buy_a_refund_by_making_it_give_way(world):
    customer = world.customer()
    job_id = customer.start(**SPEC, cpus=4)
    world.run_for(20, 10)
    training = customer.start(nodes=2, gpus_per_node=2)
    world.run_for(20, 5)
    [attempt] = customer.job(job_id).attempts
    assert (attempt.reason.code, attempt.billed_seconds) == ("preempted", 25)
    assert attempt.cost_idr > attempt.refunded_idr == 0
    world.finish(training)
    assert customer.job(job_id).state == "running"
    world.assert_sound()


@on_sqlite
def test_a_machine_for_one_organisation_is_handed_over_even_by_one_that_is_stopping(new_world):
    world = new_world(nodes=0)
    world.price_cpus()
    world.nodes = [Node(world, "n", 2, lacks=["memory"], spare=Spare(cpus=8, memory_mib=8192))]
    customer, other = world.customer(), world.customer()
    stopping, later = customer.start(**SPEC, grace_period=120), customer.start(**SPEC)
    customer.cancel(stopping)
    training = other.start()
    assert other.job(training).state == "queued"
    world.run_for(6)
    assert (other.job(training).state, customer.job(stopping).state) == ("running", "cancelled")
    world.run_for(15, 5)
    assert customer.reason(later) == "isolation"


def test_its_node_is_in_use_and_its_loss_is_noticed(world):
    customer = world.customer()
    job_id = customer.start(**SPEC)
    world.write(node_admin.drain, SYSTEM, "n1")
    world.run_for(35, 5)
    world.nodes[0].is_silent = True
    world.run_for(30)
    assert [one.reason.code for one in customer.job(job_id).attempts] == ["drained", "node_lost"]
    world.assert_sound()


@on_sqlite
def test_an_older_agent_never_gets_one(new_world):
    world = new_world(nodes=0)
    world.price_cpus()
    customer = world.customer()
    world.nodes = [Node(world, "old", 2, spare=None)]
    assert "up-to-date agent" in refusal(customer)
    world.nodes.append(Node(world, "new", 2, gpu_type="h200"))
    first, second = (customer.start(**SPEC, cpus=16) for _ in range(2))
    assert (customer.job(first).attempts[0].nodes, customer.job(second).state) == (
        ["new"],
        "queued",
    )
    assert "leave gpu_type out" in refusal(customer, gpu_type="cpu")


@on_sqlite
def test_what_cannot_be_honoured_is_refused_by_name(world):
    customer = world.customer()
    for field, value in {
        "tier": "spot",
        "exclusive": True,
        "reservation": "res_1",
        "idle_timeout": 60,
        "cpus": 17,
        "memory": "33GiB",
        "nodes": 3,
        "region": "papua",
        "image": "python:3",
        "gpu_type": "h200",
    }.items():
        assert refusal(customer, **{field: value}).startswith(field)
    recipe = {"name": "pretrain", "model": "debug"}
    assert "needs a GPU" in refusal(customer, command=None, recipe=recipe)


@on_sqlite
def test_a_schedule_and_a_sweep_show_the_price(world):
    client = world.customer().client
    assert (
        client.submit(SPEC | {"name": "nightly", "schedule": "0 2 * * *"}).price_idr_per_hour
        == 3960
    )
    sweep = SPEC | {"max_runtime": 3570, "sweep": {"grid": {"PART": [1, 2]}}}
    assert client.estimate(sweep).max_cost_idr == 2 * 3960
