import pytest

from gardu import ApiError
from gardu_server.serving.controller import Controller
from tests.support.money import run, wib
from tests.support.recovery import on_sqlite
from tests.support.world import Node


@pytest.fixture
def customer(world):
    return world.customer()


def quoted(customer, **spec):
    estimate = customer.client.estimate({"command": "x"} | spec)
    return estimate.region, estimate.price_idr_per_gpu_hour


def test_a_price_starts_on_its_date_and_stays_in_the_history(world, customer):
    world.finance.schedule_price(
        "cpu", 80_000, spot_price_idr_per_gpu_hour=10_000, starts_at="2027-01-16"
    )
    dropped = world.finance.schedule_price("cpu", 1, starts_at="2027-01-17")
    world.finance.withdraw_price(dropped.id)
    early = customer.submit()
    assert [price.state for price in customer.billing.prices()] == ["scheduled", "current"]
    assert quoted(customer) == (None, 74_000)
    world.now = wib(2027, 1, 18)
    assert (quoted(customer), quoted(customer, tier="spot")) == ((None, 80_000), (None, 10_000))
    assert customer.job(early).price_idr_per_gpu_hour == 74_000
    history = list(customer.billing.prices())
    assert [price.state for price in history] == ["current", "past"]
    with pytest.raises(ApiError, match="has started"):
        world.finance.withdraw_price(history[0].id)
    with pytest.raises(ApiError, match="in the past"):
        world.finance.schedule_price("cpu", 1, starts_at="2027-01-01")


def test_a_cheaper_region_does_not_draw_a_job_away_from_its_reservation(world):
    customer = world.customer()
    customer.reserve(price_idr=1000, duration=3600, gpus_per_node=8)
    world.nodes.append(Node(world, "far", 8, region="batam"))
    world.finance.schedule_price("cpu", 50_000, region="batam")
    assert customer.client.estimate({"command": "x"}).region == "default"
    assert world.customer().client.estimate({"command": "x"}).region == "batam"


@on_sqlite
def test_a_job_runs_in_the_region_whose_price_it_pays(world, customer):
    world.nodes.append(Node(world, "far", 4, region="batam"))
    world.finance.schedule_price("cpu", 50_000, region="batam")
    assert [
        quoted(customer, **spec)
        for spec in ({}, {"region": "default"}, {"gpus_per_node": 8}, {"tier": "spot"})
    ] == [
        ("batam", 50_000),
        ("default", 74_000),
        (None, 74_000),
        ("batam", 25_000),
    ]
    [attempt] = run(customer, 3600).attempts
    assert (attempt.nodes, attempt.cost_idr) == (["far"], 50_000)
    assert next(customer.client.gpu_types()).regions["batam"].price_idr_per_gpu_hour == 50_000

    endpoint = customer.client.endpoints.create({"name": "e", "command": "x"})
    Controller(world.platform).step()
    assert (endpoint.price_idr_per_hour, customer.client.endpoints.get("e").price_change) == (
        50_000,
        None,
    )
    world.finance.schedule_price("cpu", None, region="batam")
    assert quoted(customer) == (None, 74_000)
    with pytest.raises(ApiError, match="for all regions first"):
        world.finance.schedule_price("h100", 1, region="batam")


def test_a_discount_is_one_organisations_alone(world, customer):
    route = f"/v1/admin/orgs/{customer.org_id}/terms"
    assert (
        world.admin.put(route, json={"discount_percent": "12,5%"}).json()["discount_percent"]
        == 12.5
    )
    assert world.admin.put(route, json={"discount_percent": 0.125}).status_code == 422
    assert (quoted(customer)[1], quoted(customer, tier="spot")[1], quoted(world.customer())[1]) == (
        64_750,
        32_375,
        74_000,
    )
    assert (
        next(customer.client.gpu_types()).price_idr_per_gpu_hour
        == run(customer, 3600).cost_idr
        == 64_750
    )
    world.assert_sound()


def test_a_hard_stop_holds_jobs_side_by_side_within_the_budget(new_world):
    world = new_world(hold_seconds=20)
    customer = world.customer()
    customer.client.create_project("lab")
    run(customer, 360, project="lab")
    budget = customer.billing.create_budget(9800, project="Lab", hard_stop=True)
    assert budget.spent_idr == 7400
    inside = [customer.submit(project="lab") for _ in range(3)]
    outside = customer.start()
    world.settle()
    assert [customer.reason(job_id) for job_id in inside] == [None, None, "budget_exceeded"]
    refused = customer.http.post("/v1/jobs", json={"command": "x", "project": "lab"})
    assert (refused.status_code, refused.json()["code"]) == (402, "budget_exceeded")
    assert "the project lab" in refused.json()["detail"]

    world.run_for(20, 10)
    while customer.job(inside[0]).state == "running" or customer.job(inside[1]).state == "running":
        world.run_for(1)
    world.run_for(30, 10)
    jobs = [customer.job(job_id) for job_id in inside]
    assert [(job.state, job.reason.code, job.refunded_idr) for job in jobs] == [
        *[("failed", "budget_exceeded", 0)] * 2,
        ("queued", "budget_exceeded", 0),
    ]
    spent_idr = next(customer.billing.budgets()).spent_idr
    assert 9700 < spent_idr == 7400 + sum(job.cost_idr for job in jobs) <= 9800
    assert customer.job(outside).state == "running"
    customer.cancel(outside)
    world.run_for(30, 30)
    world.go_to(wib(2027, 2, 1))
    assert (customer.job(inside[2]).state, next(customer.billing.budgets()).spent_idr) == (
        "running",
        0,
    )
    world.assert_sound()


def test_a_members_budget_counts_their_jobs_less_refunds(world, customer):
    other = customer.client.add_member("App", "member")
    mine, theirs = (
        customer.billing.create_budget(100, member_id=member_id).id
        for member_id in (customer.caller.member_id, other.id)
    )
    run(customer, 36)
    job_id = customer.start(command="polite")
    world.run_for(60, 60)
    assert customer.job(job_id).state == "running"
    world.admin.post(f"/v1/admin/jobs/{job_id}/preempt")
    world.settle()
    assert {budget.id: budget.spent_idr for budget in customer.billing.budgets()} == {
        mine: 740,
        theirs: 0,
    }

    world.run_for(20, 10)
    customer.billing.update_budget(mine, 100, alert_percents=[], hard_stop=True)
    refunded_idr = customer.job(job_id).refunded_idr
    world.run_for(2)
    assert (customer.reason(job_id), customer.job(job_id).refunded_idr) == (
        "budget_exceeded",
        refunded_idr,
    )
    for wrong, status in (
        ({"member_id": other.id}, 409),
        ({"member_id": world.customer().caller.member_id}, 422),
    ):
        assert (
            customer.http.post("/v1/budgets", json={"amount_idr": 1} | wrong).status_code == status
        )
