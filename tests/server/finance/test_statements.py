"""Statements and postpaid invoices."""

import random
from collections import Counter
from contextlib import suppress
from datetime import timedelta

import pytest

from gardu import ApiError
from gardu.messages import Message, verbatim
from gardu_server.app.accounting import keep_accounts
from gardu_server.billing import account_status, credits, prices
from gardu_server.core.errors import Refusal
from gardu_server.core.months import month_of
from gardu_server.core.paging import PageRequest
from gardu_server.finance.invoicing import sales, statements
from gardu_server.identity.permissions import SYSTEM
from gardu_server.jobs import service as jobs
from gardu_server.storage.volumes.billing import charge_due
from tests.support.money import SELLER, pdf_text, run, wib
from tests.support.recovery import on_sqlite


def test_a_job_that_spans_the_end_of_the_month_is_split_exactly(world, customer):
    customer.top_up(1_000_000)
    world.go_to(wib(2027, 1, 31, 23, 58, 20))
    job_id = customer.start(gpus_per_node=3)
    world.run_for(170, 170)
    world.finish(job_id)
    assert not customer.billing.statement("2027-01").is_final
    world.go_to(wib(2027, 2, 1, 0, 5))
    january, february = map(customer.billing.statement, ("01/2027", "current"))
    assert (january.is_final, january.ends_at.isoformat()) == (True, "2027-01-31T17:00:00+00:00")
    assert [month.by_gpu_type[0].gpu_seconds for month in (january, february)] == [300, 210]
    assert (january.usage_idr, february.usage_idr) == (6166, customer.job(job_id).cost_idr - 6166)
    assert (january.closing_balance_idr, february.opening_balance_idr) == (993_834, 993_834)
    printed = pdf_text(customer.http.get("/v1/statements/2027-01/pdf?language=en"))
    wording = (
        "Opening balance Rp0 Top-ups Rp1.000.000 GPU usage -Rp6.166 Refunds Rp0 "
        "Closing balance Rp993.834"
    )
    assert (wording in printed, "31 January 2027, 23:59 WIB" in printed) == (True, True)
    for month, status in (("2026-12", 404), ("2027-03", 404), ("2027-13", 422)):
        assert customer.http.get(f"/v1/statements/{month}").status_code == status


def test_a_month_waits_for_its_meters_and_then_never_changes(new_world):
    world = new_world(start=wib(2027, 1, 31, 23, 59), hold_seconds="3d")
    customer = world.customer()
    job_id = customer.start()
    for later, is_final in ((wib(2027, 2, 1, 12), False), (wib(2027, 2, 2), True)):
        world.now = later  # No node is heard.
        keep_accounts(world.platform)
        assert customer.billing.statement("2027-01").is_final == is_final
    world.finish(job_id)
    january, february = map(customer.billing.statement, ("2027-01", "2027-02"))
    assert (january.usage_idr, february.usage_idr) == (0, customer.job(job_id).cost_idr)
    world.assert_sound()


@pytest.mark.parametrize(
    ("pay", "invoiced_idr", "balance_idr"), [("credit", 74_000, 92_600), ("top_up", 0, 18_600)]
)
def test_money_that_comes_after_midnight_pays_for_nothing_before_it(
    world, customer, pay, invoiced_idr, balance_idr
):
    customer.set_terms(credit_limit_idr=1_000_000)
    world.go_to(wib(2027, 1, 31, 23))
    customer.start()
    world.go_to(wib(2027, 1, 31, 23, 59, 30))
    world.now = wib(2027, 2, 1, 0, 0, 10)  # The last 30 seconds are not charged yet.
    getattr(customer, pay)(100_000)
    world.go_to(wib(2027, 2, 1, 0, 6))
    january, report = customer.billing.statement("2027-01"), world.finance.report("2027-01")
    assert (january.by_kind_idr, january.is_final) == ({"drawn": 74_000, "usage": -74_000}, True)
    assert (report.promo_outstanding_idr, report.deferred_revenue_idr) == (0, 0)
    wallet = customer.wallet()
    assert (wallet.credit_used_idr, wallet.balance_idr) == (invoiced_idr, balance_idr)
    assert sum(found.price_idr for found in customer.billing.documents(unpaid=True)) == invoiced_idr
    world.assert_sound()


def test_a_charge_that_only_later_money_can_pay_is_on_the_later_statement(new_world):
    world = new_world(start=wib(2027, 1, 31), storage_price_idr_per_gb_month=3 * 10**10)
    customer = world.customer(1000)
    customer.volumes.create("v")
    customer.put("v", "a", b"x" * 1000)
    customer.reserve(price_idr=400)
    world.now = wib(2027, 2, 1, 0, 0, 3)
    customer.top_up(5000)
    charge_due(world.platform)
    months = map(customer.billing.statement, ("2027-01", "2027-02"))
    assert [month.closing_balance_idr for month in months] == [600, 4600]
    world.assert_sound()


def test_the_last_day_of_storage_is_in_its_own_month(new_world):
    world = new_world(start=wib(2027, 1, 31), storage_price_idr_per_gb_month=3 * 10**10)
    customer = world.customer()
    customer.volumes.create("v")
    customer.put("v", "a", b"x" * 1000)
    world.now = wib(2027, 2, 1, 0, 0, 3)
    charge_due(world.platform)
    assert customer.billing.statement("2027-01").by_kind_idr["storage"] == -1000


@on_sqlite
def test_a_credit_limit_binds_as_a_wallet_does(world, customer):
    customer.set_terms(credit_limit_idr=20_000)
    with pytest.raises(ApiError, match=r"Rp20\.000 available") as refusal:
        customer.client.submit({"command": "x", "gpus_per_node": 2})
    assert refusal.value.status == 402
    job_id = customer.start()
    world.run_for(930, 310)
    world.run_for(60)
    job, wallet = customer.job(job_id), customer.wallet()
    assert (job.reason.code, job.refunded_idr) == ("insufficient_funds", 0)
    assert (wallet.balance_idr, wallet.credit_used_idr, 0 <= wallet.available_idr < 50) == (
        0,
        job.cost_idr,
        True,
    )
    world.assert_sound()


def test_postpaid_use_is_invoiced_monthly_with_ppn_and_a_due_date(world, customer):
    world.finance.set_terms(customer.org_id, credit_limit_idr=1_000_000, payment_days=14)
    customer.credit(4000)
    run(customer, 3600)
    customer.top_up(20_000)  # Taxed now, so it is not invoiced again.
    world.go_to(wib(2027, 1, 31, 23))
    job_id = customer.start()
    world.go_to(wib(2027, 2, 1, 1))
    world.finish(job_id)
    [invoice] = customer.billing.documents(unpaid=True)
    assert (invoice.price_idr, invoice.ppn_idr, invoice.owed_idr) == (124_000, 13_640, 137_640)
    assert (str(invoice.due_on), customer.billing.statement("2027-01").invoice_id) == (
        "2027-02-15",
        invoice.id,
    )
    assert customer.wallet().credit_used_idr == 198_000
    printed = pdf_text(customer.http.get(f"/v1/documents/{invoice.id}/pdf"))
    assert all(
        part in printed
        for part in ("Januari 2027", "15 Februari 2027", SELLER["seller_bank_account"])
    )

    world.go_to(wib(2027, 2, 16))
    world.finance.credit_invoice(invoice.id, note="Outage", price_idr=24_000)
    now = customer.billing.document(invoice.id)
    assert (now.state, now.owed_idr) == ("overdue", 111_000)
    receipts = [world.finance.confirm_invoice(invoice.id, received_idr=109_000) for _ in range(2)]
    assert (receipts[0] == receipts[1], receipts[0].settlement.withheld_idr) == (True, 2000)
    assert (customer.billing.document(invoice.id).state, customer.wallet().credit_used_idr) == (
        "paid",
        74_000,
    )
    world.finance.credit_invoice(invoice.id, note="Outage")
    assert world.finance.report().pph23_withheld_idr == 0
    world.assert_sound()


@pytest.mark.parametrize(("received_idr", "owed_later_idr"), [(50_000, 0), (55_500, 5500)])
@on_sqlite
def test_the_ppn_that_a_postpaid_buyer_collects_is_not_the_sellers_to_pay(
    world, customer, received_idr, owed_later_idr
):
    customer.billing.set_profile(npwp="01.312.166.0-091.000", buyer_type="government")
    customer.set_terms(credit_limit_idr=1_000_000)
    run(customer, 3600)
    world.go_to(wib(2027, 2, 2))
    [invoice] = customer.billing.documents(unpaid=True)
    world.finance.credit_invoice(invoice.id, note="Outage", price_idr=24_000)
    world.assert_sound()
    world.go_to(wib(2027, 3, 2))
    world.finance.confirm_invoice(invoice.id, received_idr=received_idr)
    reports = map(world.finance.report, ("2027-02", "2027-03"))
    assert [(report.ppn_owed_idr, report.receivable_idr) for report in reports] == [
        (0, 50_000),
        (owed_later_idr, 0),
    ]
    world.finance.credit_invoice(invoice.id, note="Outage")
    assert world.finance.report().ppn_owed_idr == 0
    world.assert_sound()


def test_a_lowered_limit_or_a_suspension_stops_jobs_gracefully(world):
    postpaid, prepaid = world.customer(0), world.customer()
    postpaid.set_terms(credit_limit_idr=1_000_000)
    running = {customer: customer.start() for customer in (postpaid, prepaid)}
    world.run_for(10, 10)
    postpaid.set_terms()
    assert "Abuse" in world.finance.suspend(prepaid.org_id, note="Abuse").suspension.message
    world.assert_sound()
    world.run_for(1)
    assert [customer.job(job_id).state for customer, job_id in running.items()] == ["stopping"] * 2
    assert [customer.reason(job_id) for customer, job_id in running.items()] == [
        "insufficient_funds",
        "suspended",
    ]
    with pytest.raises(Refusal, match="suspended"):
        prepaid.reserve(gpus_per_node=1)
    world.run_for(35, 5)
    world.finance.resume(prepaid.org_id)
    assert prepaid.job(prepaid.start()).state == "running"
    world.assert_sound()


@pytest.mark.parametrize(
    ("note", "shown"),
    [
        (Message("billing.suspended_as_erased"), " Organisasi ini telah dihapus."),
        (verbatim("Abuse {note}"), " Abuse {note}"),
        (verbatim(""), ""),
    ],
)
def test_only_the_platforms_own_suspension_note_is_translated(world, customer, note, shown):
    world.write(account_status.set_suspension, SYSTEM, customer.org_id, note)
    wallet = customer.http.get("/v1/wallet", headers={"Accept-Language": "id"}).json()
    assert wallet["suspension"]["message"] == f"Admin telah menangguhkan organisasi ini.{shown}"


def test_statements_chain_and_equal_the_ledger_through_random_months(new_world):
    chance, world = random.Random(0), new_world(**SELLER, hold_seconds=1800)
    zone, customers = world.platform.settings.time_zone, [world.customer(0), world.customer(0)]
    customers[1].set_terms(credit_limit_idr=400_000, discount_percent=7.5)
    invoice_ids, job_ids, month_ends = [], [], 0

    def some_idr():
        return chance.randint(1, 300_000)

    def start(customer):
        spec = {"gpus_per_node": chance.randint(1, 3), "max_runtime": chance.randint(60, 4000)}
        job_ids.append((customer, customer.start(**spec, command=chance.choice(["x", "polite"]))))

    def schedule_a_price(_):
        line = prices.PriceLineIn(
            gpu_type="cpu", price_idr_per_gpu_hour=some_idr(), starts_at=soon()
        )
        world.write(prices.schedule, SYSTEM, line)

    def turn_the_month(customer):
        nonlocal month_ends
        for owner, job_id in job_ids:
            owner.cancel(job_id)
        world.run_for(30, 30)
        end = month_of(world.now, zone).end
        world.go_to(
            max(world.now + timedelta(seconds=1), end - timedelta(seconds=chance.randint(1, 600)))
        )
        month_ends += 1
        customer.top_up(some_idr())
        start(customer)

    def pay_invoices(customer):
        for invoice in customer.billing.documents(unpaid=True):
            world.finance.confirm_invoice(invoice.id)

    def wait(_):
        world.go_to(world.now + timedelta(seconds=chance.uniform(0.1, 900)))

    def soon():
        return world.now + timedelta(seconds=chance.randint(1, 2000))

    moves = [
        lambda customer: invoice_ids.append(customer.top_up(some_idr()).invoice_id),
        lambda customer: world.write(
            credits.grant, SYSTEM, customer.org_id, some_idr(), "", soon()
        ),
        lambda _: world.write(
            sales.issue_credit_note,
            SYSTEM,
            chance.choice(invoice_ids),
            chance.choice([None, 999]),
            "x",
        ),
        schedule_a_price,
        lambda _: world.write(jobs.preempt, SYSTEM, job_ids[-1][1]),
        *[start, wait, wait] * 2,
        pay_invoices,
    ]
    for step in range(100):
        with suppress(Refusal, IndexError):
            (turn_the_month if step % 25 == 12 else chance.choice(moves))(chance.choice(customers))
    world.go_to(world.now + statements.CLOSES_AFTER)
    world.assert_sound()

    kinds = set()
    for customer in customers:
        closed = world.read(statements.list_closed, customer.org_id, PageRequest()).items[::-1]
        months = [*closed, world.read(statements.get, customer.org_id, "current")]
        assert len(closed) >= month_ends - 1 >= 3
        assert [month.opening_balance_idr for month in months] == [
            0,
            *(m.closing_balance_idr for m in closed),
        ]
        assert min(month.closing_balance_idr for month in months) >= 0
        assert months[-1].closing_balance_idr == customer.wallet().balance_idr
        # Worked out again from what the customer can see: entries, and usage records.
        posted = {month.month: Counter() for month in months}
        for entry in customer.entries():
            kinds.add(entry.kind)
            if entry.kind not in ("usage", "write_off", "drawn"):
                posted[month_of(entry.at, zone).name][entry.kind] += entry.amount_idr
        for month in months:
            used = customer.client.usage(start=month.starts_at, end=month.ends_at)
            assert (month.usage_idr, month.refunds_idr) == (used.cost_idr, used.refunded_idr)
            assert posted[month.month].items() <= month.by_kind_idr.items()
            gained_idr = month.top_ups_idr + month.credits_idr + month.drawn_idr + month.refunds_idr
            assert (
                month.opening_balance_idr + gained_idr - month.usage_idr - month.deductions_idr
                == month.closing_balance_idr
            )
    assert kinds >= {"top_up", "top_up_reversal", "credit", "expiry", "usage", "refund"}
    lines = world.finance.report().trial_balance
    assert sum(line.closing_idr for line in lines) == 0 < sum(line.debit_idr for line in lines)
