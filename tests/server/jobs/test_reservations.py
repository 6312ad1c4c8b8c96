from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from sqlalchemy import text

from gardu_server.core.errors import Conflict, InsufficientFunds, Invalid, QuotaExceeded
from gardu_server.identity.permissions import SYSTEM
from gardu_server.ops import reconciliation
from tests.support.recovery import on_sqlite
from tests.support.world import PRICE_IDR

WHOLE = {"gpus_per_node": 8}


def later(world, seconds):
    return world.now + timedelta(seconds=seconds)


@on_sqlite
def test_it_is_billed_once_and_jobs_inside_it_cost_nothing_more(world):
    customer = world.customer(5000)
    terms = {"price_idr": "Rp5.000", "duration": "1h", "starts_at": "2027-01-15 10:01", "nodes": 2}
    offer = world.admin.post(f"/v1/admin/orgs/{customer.org_id}/reservations", json=terms).json()
    assert (offer["state"], offer["starts_at"]) == ("offered", "2027-01-15T03:01:00Z")
    assert customer.wallet().balance_idr == 5000
    for _ in range(2):
        booked = customer.http.post(f"/v1/reservations/{offer['id']}/book").json()
        assert (booked["state"], booked["node_names"]) == ("booked", ["n0", "n1"])
    assert [(e.kind, e.amount_idr) for e in customer.entries()][:-1] == [("reservation", -5000)]

    named, unnamed = customer.start(reservation=offer["id"]), customer.start(nodes=2)
    assert (customer.reason(named), customer.reason(unnamed)) == (
        "reservation",
        "insufficient_funds",
    )
    assert customer.job(named).queue.estimated_start_at.isoformat() == "2027-01-15T03:01:00+00:00"
    world.run_for(70, 5)
    for job_id in (named, unnamed):
        world.finish(job_id)
        job = customer.job(job_id)
        assert (job.state, job.cost_idr, job.gpu_seconds) == ("succeeded", 0, 10 * job.nodes)
        assert (job.attempts[0].price_idr_per_gpu_hour, job.attempts[0].reservation_id) == (
            0,
            offer["id"],
        )
    world.assert_sound()


@on_sqlite
def test_nobody_else_runs_on_it_even_while_it_is_idle(world):
    owner, other = world.customer(), world.customer()
    assert owner.reserve().is_dedicated
    owner.reserve(gpus_per_node=6)
    jobs = [other.start(gpus_per_node=2), other.start(), other.start(tier="spot")]
    assert [other.job(job).state for job in jobs] == ["running", "queued", "queued"]
    world.run_for(100, 5)
    assert {other.job(job).state for job in jobs} == {"running"}


def test_it_cannot_be_overbooked(world):
    first, second = world.customer(), world.customer()
    late = second.offer(nodes=2, gpus_per_node=3, starts_at=later(world, 199))
    first.reserve(nodes=2, gpus_per_node=6, starts_at=later(world, 100))
    with pytest.raises(Conflict, match="not certain to be free"):
        second.book(late)
    assert len(second.entries()) == 1
    second.reserve(nodes=2, gpus_per_node=2, starts_at=later(world, 100))
    second.reserve(nodes=2, starts_at=later(world, 200))
    with pytest.raises(Conflict):
        second.offer(gpus_per_node=1, duration=101)


def test_of_many_bookings_at_once_only_those_that_fit_succeed(world):
    customers = [world.customer() for _ in range(8)]
    offers = [(customer.http, customer.offer()) for customer in customers]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda o: o[0].post(f"/v1/reservations/{o[1]}/book"), offers))
    assert sorted(answer.status_code for answer in answers) == [200] * 2 + [409] * 6
    assert {a.json()["node_names"][0] for a in answers if a.is_success} == {"n0", "n1"}
    world.assert_sound()


def test_it_takes_no_gpus_from_an_on_demand_job(world):
    owner, other = world.customer(), world.customer()
    other.start(**WHOLE)
    other.start(max_runtime=70, **WHOLE)
    with pytest.raises(Conflict):
        owner.offer(starts_at=later(world, 99))
    assert owner.reserve(starts_at=later(world, 100)).node_names == ["n1"]


@on_sqlite
def test_before_its_window_short_jobs_and_spot_use_it_and_leave_in_time(new_world):
    world = new_world(nodes=1)
    owner, other = world.customer(), world.customer()
    booked = owner.reserve(starts_at=later(world, 700))
    mine = owner.start(reservation=booked.id, **WHOLE)
    jobs = [other.start(max_runtime=610), other.start(tier="spot"), other.start(max_runtime=611)]
    assert [other.job(job).state for job in jobs] == ["running", "running", "queued"]
    world.run_for(700, 10)
    assert owner.job(mine).attempts[0].started_at == booked.starts_at
    assert [other.job(job).attempts[0].reason.code for job in jobs[:2]] == [
        "max_runtime",
        "preempted",
    ]


def test_a_job_that_starts_too_slowly_to_end_before_it_is_moved_at_no_cost(new_world):
    world = new_world(nodes=1, node_dead_seconds=200)
    owner, other = world.customer(), world.customer()
    owner.reserve(starts_at=later(world, 200))
    world.nodes[0].is_silent = True
    job_id = other.start(max_runtime=130, grace_period=5)
    world.run_for(70, 35)
    world.nodes[0].is_silent = False
    world.settle()
    [attempt] = other.job(job_id).attempts
    assert (attempt.reason.code, attempt.cost_idr, other.job(job_id).state) == (
        "reserved",
        0,
        "queued",
    )


@pytest.mark.parametrize("is_named", [False, True])
@on_sqlite
def test_it_is_not_left_idle_for_a_job_that_it_may_never_have_room_for(world, is_named):
    customer, other = world.customer(), world.customer()
    booked = customer.reserve(duration="5d")
    named = {"reservation": booked.id if is_named else None}
    first = other.start(**WHOLE)
    customer.start(**named)
    light = other.start(max_runtime=600, **WHOLE)
    large, small = customer.start(**WHOLE, **named), customer.start(**named)
    assert customer.job(small).attempts[0].reservation_id == booked.id
    world.finish(first)
    assert (other.job(light).state, customer.job(large).state) == ("running", "queued")


def test_a_cost_limit_does_not_make_a_job_short_where_it_costs_nothing(new_world):
    world = new_world(nodes=1)
    customer = world.customer()
    booked = customer.reserve(duration="1d")
    customer.start(max_runtime=600)
    customer.start(reservation=booked.id, **WHOLE)
    assert customer.job(customer.start(max_cost_idr=5000)).state == "queued"


def test_inside_it_spot_gives_way_to_its_own_organisations_work(new_world):
    world = new_world(nodes=1)
    customer = world.customer()
    spec = {"reservation": customer.reserve().id, "command": "polite", **WHOLE}
    spot, urgent = customer.start(tier="spot", **spec), customer.start(**spec)
    assert [customer.job(job).state for job in (spot, urgent)] == ["queued", "running"]


def test_on_a_busy_fleet_a_node_is_cleared_to_replace_a_lost_one(world):
    owner, other = world.customer(), world.customer()
    booked = owner.reserve(duration="1h")
    first, second, third = (other.start(gpus_per_node=4, max_runtime=300) for _ in range(3))
    world.admin.post("/v1/admin/nodes/n0/drain")
    mine = owner.start(reservation=booked.id)
    assert "to be replaced" in owner.job(mine).reason.message
    world.run_for(1)
    for job_id in (first, second):
        world.finish(job_id)
    assert (owner.job(mine).attempts[0].nodes, other.job(third).state) == (["n1"], "queued")


@on_sqlite
def test_at_its_end_a_job_goes_on_at_its_own_price_unless_it_named_it(world):
    customer = world.customer()
    booked = customer.reserve()
    named, unnamed = (customer.start(grace_period=10, reservation=id_) for id_ in (booked.id, None))
    stranded = customer.start(reservation=booked.id, **WHOLE)
    world.run_for(120, 5)
    assert {customer.reason(job) for job in (named, stranded)} == {"reservation_ended"}
    assert {customer.job(job).state for job in (named, stranded)} == {"failed"}
    inside, outside = customer.job(unnamed).attempts
    assert (inside.ended_at, inside.cost_idr) == (booked.ends_at, 0)
    assert outside.cost_idr == outside.gpu_seconds * PRICE_IDR // 3600 > 0
    with pytest.raises(Invalid, match="reservation: has ended"):
        customer.submit(reservation=booked.id)
    world.assert_sound()


@on_sqlite
def test_it_moves_off_a_lost_node_and_its_job_with_it(world):
    customer = world.customer()
    booked = customer.reserve()
    job_id = customer.start(**WHOLE)
    world.nodes[0].link.close()
    world.settle()
    assert customer.http.get(f"/v1/reservations/{booked.id}").json()["node_names"] == ["n0"]
    world.nodes[0].is_silent = True
    world.run_for(20)
    assert customer.http.get(f"/v1/reservations/{booked.id}").json()["node_names"] == ["n1"]
    job = customer.job(job_id)
    assert (job.state, job.attempts[1].nodes, job.cost_idr) == ("running", ["n1"], 0)


def test_a_cancel_refunds_the_time_that_is_left_once(world):
    customer = world.customer()
    booked = customer.reserve()
    job_id = customer.start(reservation=booked.id, command="polite")
    world.run_for(30, 10)
    route = f"/v1/admin/reservations/{booked.id}/cancel"
    assert world.admin.post(route, json={"refund_idr": 1001}).status_code == 422
    assert [world.admin.post(route).json()["refunded_idr"] for _ in range(2)] == [700, 700]
    assert world.admin.post(route, json={"refund_idr": 1000}).status_code == 409
    world.settle()
    assert (customer.entries()[0].amount_idr, customer.reason(job_id)) == (700, "reservation_ended")
    world.assert_sound()
    world.write(lambda tx: tx.execute(text("UPDATE reservations SET price_idr = 999")))
    [difference] = world.read(reconciliation.check, SYSTEM).differences
    assert difference == f"{booked.id}: reservation in the ledger is 1000, but should be 999"


def test_what_is_refused(world):
    customer = world.customer(999)
    with pytest.raises(InsufficientFunds):
        customer.reserve()
    with pytest.raises(Invalid, match="starts_at: is in the past"):
        customer.offer(starts_at=later(world, -1))
    offer = customer.offer(price_idr=1, starts_at=later(world, 1))
    with pytest.raises(Invalid, match="reservation: is not booked yet"):
        customer.submit(reservation=offer)
    world.run_for(2)
    with pytest.raises(Conflict, match="its start has passed"):
        customer.book(offer)
    with pytest.raises(Invalid, match="cannot hold this job"):
        customer.submit(reservation=customer.reserve(price_idr=0, gpus_per_node=1).id, nodes=2)
    customer.set_quota(max_gpus=7)
    with pytest.raises(QuotaExceeded):
        customer.offer()


def test_jobs_placed_together_inside_it_wait_for_the_monthly_hours_that_the_first_takes(world):
    customer = world.customer()
    customer.reserve(duration=3600)
    customer.set_quota(max_gpu_hours_per_month=world.platform.settings.hold_seconds / 3600)
    # At the list price this would end each job early, but here running is free.
    brief = {"grace_period": 1, "max_cost_idr": PRICE_IDR * 10 // 3600}
    jobs = [customer.submit(**brief) for _ in range(2)]
    world.settle()
    assert [customer.job(job).state for job in jobs] == ["running", "queued"]
