from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gardu_server.billing import prices
from gardu_server.billing.metering import rules, usage
from gardu_server.core.errors import InsufficientFunds, Invalid, QuotaExceeded
from gardu_server.identity.permissions import SYSTEM
from tests.support.recovery import on_sqlite
from tests.support.world import PRICE_IDR, START


def cost(gpu_seconds):
    return gpu_seconds * PRICE_IDR // 3600


@given(st.integers(1, 4096), st.integers(1, 10**7), st.integers(0, 10**10))
def test_an_amount_buys_every_second_that_it_can_and_no_more(gpus, price_idr, amount_idr):
    terms = rules.Terms(gpus, price_idr, 30)
    seconds = terms.seconds_for(amount_idr)
    assert terms.cost_idr(seconds) <= amount_idr < terms.cost_idr(seconds + 1)


@pytest.mark.parametrize(("interval_seconds", "step_seconds"), [(1, 0.7), (60, 3), (600, 100)])
@on_sqlite
def test_the_charge_is_the_formula_however_it_is_metered(new_world, interval_seconds, step_seconds):
    world = new_world(meter_interval_seconds=interval_seconds)
    customer = world.customer(1_000_000)
    job_id = customer.start(gpus_per_node=3)
    world.run_for(40.001, step_seconds)
    world.finish(job_id)
    job = customer.job(job_id)
    assert (job.gpu_seconds, job.cost_idr, job.refunded_idr) == (123, 2528, 0)
    assert job.attempts[0].ended_at - job.attempts[0].started_at == timedelta(seconds=40.001)
    assert customer.wallet().balance_idr == 1_000_000 - 2528
    assert sum(entry.amount_idr for entry in customer.entries()) == 1_000_000 - 2528
    world.assert_sound()


def test_the_wallet_falls_as_the_job_runs_and_the_hold_is_renewed(world):
    customer = world.customer(1_000_000)
    job_id = customer.start()
    assert customer.wallet().held_idr == cost(630)
    world.run_for(10)
    assert (customer.job(job_id).cost_idr, customer.wallet().balance_idr) == (205, 999_795)
    assert customer.wallet().held_idr == cost(640) - cost(10)
    world.assert_sound()


def test_the_meter_advances_only_as_far_as_every_node_has_been_heard(world):
    customer = world.customer()
    job_id = customer.start(nodes=2)
    world.run_for(3)
    world.nodes[1].is_silent = True
    world.run_for(5)
    assert customer.job(job_id).gpu_seconds == 6
    world.nodes[1].is_silent = False
    world.run_for(1)
    assert customer.job(job_id).gpu_seconds == 18


def test_a_node_whose_clock_runs_fast_cannot_overcharge(world):
    customer = world.customer()
    world.nodes[0].clock_rate = 50
    job_id = customer.start()
    world.run_for(4)
    world.finish(job_id)
    assert customer.job(job_id).gpu_seconds == 4


@on_sqlite
def test_a_job_keeps_the_price_it_was_submitted_at(world):
    customer = world.customer()
    before = customer.submit()
    world.write(prices.set_price, SYSTEM, "cpu", 0)
    after = customer.start()
    world.run_for(9)
    assert (customer.job(before).cost_idr, customer.job(after).cost_idr) == (185, 0)
    world.assert_sound()


@pytest.mark.parametrize(
    ("spec", "seconds"), [({}, 630), ({"max_runtime": 60}, 90), ({"max_cost_idr": 925}, 45)]
)
def test_a_submission_needs_exactly_its_hold(world, spec, seconds):
    customer = world.customer(cost(seconds) - 1)
    with pytest.raises(InsufficientFunds):
        customer.submit(**spec)
    customer.credit(1)
    customer.start(**spec)
    assert customer.wallet().available_idr == 0


def test_a_queued_job_whose_money_has_gone_waits_and_says_so(world):
    customer = world.customer(cost(630))
    customer.submit()
    second = customer.start()
    assert customer.job(second).reason.code == "insufficient_funds"
    customer.credit(cost(630))
    world.settle()
    assert customer.job(second).state == "running"


@pytest.mark.parametrize("limit", ["insufficient_funds", "max_cost", "quota_exceeded"])
def test_sigterm_comes_early_enough_for_the_grace_period_to_be_paid_for(new_world, limit):
    world = new_world(hold_seconds=5)
    customer = world.customer(cost(36) if limit == "insufficient_funds" else 10**6)
    customer.set_quota(max_gpu_hours_per_month=0.01 if limit == "quota_exceeded" else None)
    job_id = customer.start(grace_period=10, max_cost_idr=cost(36) if limit == "max_cost" else None)
    world.run_for(24, 4)
    assert customer.job(job_id).state == "running"
    world.run_for(12)
    job = customer.job(job_id)
    assert (job.state, job.reason.code) == ("failed", limit)
    assert (job.gpu_seconds, job.refunded_idr) == (35, 0)
    world.assert_sound()


def test_a_top_up_in_time_keeps_the_job_running(new_world):
    world = new_world(hold_seconds=5)
    customer = world.customer(cost(20))
    job_id = customer.start(grace_period=5)
    world.run_for(13, 4)
    customer.credit(10_000)
    world.run_for(20, 4)
    assert customer.job(job_id).state == "running"


def test_a_job_that_drains_the_wallet_cannot_take_anothers_grace_period(new_world):
    world = new_world(hold_seconds=4)
    customer = world.customer(cost(9 * 40))
    job_ids = [customer.start(gpus_per_node=gpus, grace_period=10) for gpus in (8, 1)]
    world.run_for(70, 0.5)
    assert [(job.reason.code, job.refunded_idr) for job in map(customer.job, job_ids)] == [
        ("insufficient_funds", 0)
    ] * 2


@pytest.mark.parametrize(
    ("credit_idr", "spec", "paid_idr"),
    [
        (cost(700), {}, cost(700)),
        (10**6, {"max_cost_idr": cost(50)}, cost(50)),
        (10**6, {"max_runtime": 20}, cost(50)),
    ],
)
def test_an_overrun_is_written_off(world, credit_idr, spec, paid_idr):
    customer = world.customer(credit_idr)
    job_id = customer.start(**spec)
    world.now += timedelta(seconds=2000)  # Metering was away, so nothing stopped the job.
    world.finish(job_id)
    job = customer.job(job_id)
    assert (job.cost_idr, job.cost_idr - job.refunded_idr) == (cost(2000), paid_idr)
    assert customer.wallet().balance_idr == credit_idr - paid_idr
    assert min(entry.balance_after_idr for entry in customer.entries()) >= 0
    world.assert_sound()


def test_a_max_cost_that_cannot_pay_for_the_grace_period_is_refused(world):
    with pytest.raises(Invalid, match="max_cost_idr: must be at least Rp637"):
        world.customer().submit(max_cost_idr=636)


@on_sqlite
def test_max_runtime_spans_all_attempts(world):
    customer = world.customer()
    job_id = customer.start(command="polite", max_runtime=10, retries=5)
    world.run_for(6)
    world.finish(job_id, 1)
    world.run_for(6)
    job = customer.job(job_id)
    assert (job.state, job.reason.code) == ("failed", "max_runtime")
    assert [attempt.gpu_seconds for attempt in job.attempts] == [6, 4]


def test_a_retry_that_max_cost_cannot_pay_for_is_not_made(world):
    customer = world.customer()
    job_id = customer.start(max_cost_idr=cost(12), grace_period=5, retries=5)
    world.now += timedelta(seconds=7)
    world.finish(job_id, 1)
    assert (customer.job(job_id).reason.code, len(customer.job(job_id).attempts)) == ("max_cost", 1)


@pytest.mark.parametrize(
    "quota", [{"max_gpus": 3}, {"max_queued_jobs": 0}, {"max_gpu_hours_per_month": 0.03}]
)
def test_a_job_that_could_never_run_under_the_quota_is_refused(world, quota):
    customer = world.customer()
    customer.set_quota(**quota)
    with pytest.raises(QuotaExceeded, match=next(iter(quota))):
        customer.submit(gpus_per_node=4)


def test_lowering_the_monthly_quota_stops_a_job_whose_grace_period_is_still_paid(world):
    customer = world.customer()
    job_id = customer.start(grace_period=5)
    world.run_for(5)
    customer.set_quota(max_gpu_hours_per_month=0)
    world.run_for(8)
    assert (customer.job(job_id).reason.code, customer.job(job_id).refunded_idr) == (
        "quota_exceeded",
        0,
    )


def test_the_month_and_the_day_turn_at_midnight_in_jakarta(new_world):
    midnight = datetime(2026, 12, 31, 17, tzinfo=UTC)
    world = new_world(start=midnight - timedelta(seconds=100))
    customer = world.customer()
    customer.set_quota(max_gpu_hours_per_month=1)
    job_id = customer.start()
    world.now += timedelta(seconds=130)
    world.finish(job_id)
    report = world.read(usage.report, customer.org_id, None, None, "day")
    days = [(group.key, group.gpu_seconds, group.cost_idr) for group in report.groups]
    assert days == [("2026-12-31", 100, 2055), ("2027-01-01", 30, 617)]
    assert world.read(usage.gpu_seconds_this_month, customer.org_id) == 30


def test_usage_on_either_side_of_any_moment_adds_up_to_the_whole(world):
    customer = world.customer()
    job_id = customer.start(gpus_per_node=3)
    world.run_for(4000, 500)
    world.finish(job_id)
    world.customer().start()
    for seconds in (0, 1, 899, 900, 1234, 4000):
        cut = START + timedelta(seconds=seconds)
        before = world.read(usage.report, customer.org_id, None, cut, "job")
        after = world.read(usage.report, customer.org_id, cut, None, None)
        assert (before.gpu_seconds, before.cost_idr) == (3 * seconds, cost(3 * seconds))
        assert (after.gpu_seconds, before.cost_idr + after.cost_idr) == (
            12_000 - 3 * seconds,
            cost(12_000),
        )
        assert [group.key for group in before.groups] == [job_id] * bool(seconds)


def test_money_lasts_until_it_or_every_job_has_ended():
    endless, hour_long = rules.Terms(1, 3600, 0), rules.Terms(2, 3600, 0, runtime_left_seconds=3600)
    assert rules.lasts_seconds(1000, []) is None
    assert rules.lasts_seconds(1000, [(endless, 50)]) == 1000
    assert rules.lasts_seconds(7200, [(hour_long, 0)]) is None
    assert rules.lasts_seconds(3000, [(endless, 0), (hour_long, 0)]) == 1000
    assert rules.lasts_seconds(3000, [(endless, 0), (hour_long, 3500)]) == 2800
    assert rules.lasts_seconds(0, [(rules.Terms(8, 0, 30), 0)]) is None
