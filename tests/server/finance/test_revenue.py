"""A reservation is revenue as its time passes."""

import pytest

from tests.server.finance.test_reports import excel
from tests.support.dashboard import operators_link, signed_in
from tests.support.money import wib
from tests.support.recovery import on_sqlite

MONTHS = "2027-01", "2027-02", "2027-03", "2027-04"
# Rp10.000 a day: 10 days of February, and 20 of March.
TERMS = {"price_idr": 300_000, "duration": "30d", "starts_at": "2027-02-19T00:00:00"}


def revenues(world):
    """Each month's, which the journal must add up to."""
    found = []
    for month in MONTHS:
        report = world.finance.report(month)
        journal = excel(world.admin.get(f"/v1/admin/exports/journal.csv?month={month}"))
        for line in report.trial_balance:
            for side, total_idr in (("debit", line.debit_idr), ("credit", line.credit_idr)):
                rows = [row for row in journal if row[side] == line.account]
                assert sum(int(row["amount_idr"]) for row in rows) == total_idr
        assert sum(line.closing_idr for line in report.trial_balance) == 0
        found.append(report.revenue_idr)
    world.assert_sound()
    return found


@on_sqlite
def test_a_reservation_earns_nothing_until_it_begins_and_then_by_the_second(world, customer):
    customer.top_up(1_000_000)
    customer.reserve(**TERMS)
    report = world.finance.report()
    assert (report.revenue_idr, report.reservations_deferred_idr) == (0, 300_000)
    assert (report.deferred_revenue_idr, report.unearned_reservations_idr) == (700_000, 300_000)
    assert "Revenue Rp0 " in signed_in(world, operators_link(world)).get("/admin").text
    world.go_to(wib(2027, 2, 20, 12))
    assert revenues(world) == [0, 15_000, 0, 0]
    world.go_to(wib(2027, 4, 2))
    assert revenues(world) == [0, 100_000, 200_000, 0]
    assert customer.billing.statement("2027-01").usage_idr == 300_000


@pytest.mark.parametrize(
    ("promo_idr", "when", "refund_idr", "expected"),
    [
        pytest.param(0, (2, 5), 250_000, [0, 50_000, 0, 0], id="with-a-fee"),
        pytest.param(0, (3, 6), None, [0, 100_000, 50_000, 0], id="half-way"),
        pytest.param(0, (4, 1), 300_000, [0, 100_000, 200_000, -300_000], id="after-its-end"),
        pytest.param(120_000, (2, 5), None, [0, 0, 0, 0], id="promotion-returned"),
        pytest.param(120_000, (3, 6), None, [0, 0, 30_000, 0], id="promotion-goes-first"),
        pytest.param(300_000, (3, 6), 0, [0, 0, 0, 0], id="all-promotion"),
    ],
)
@on_sqlite
def test_a_cancelled_reservation_earns_the_paid_money_that_is_kept(
    world, customer, promo_idr, when, refund_idr, expected
):
    customer.top_up(1_000_000)
    if promo_idr:
        customer.credit(promo_idr)
    customer.reserve(**TERMS)
    [booked] = world.admin.get("/v1/admin/reservations").json()["items"]
    world.go_to(wib(2027, *when))
    route = f"/v1/admin/reservations/{booked['id']}/cancel"
    world.admin.post(route, json={"refund_idr": refund_idr}).raise_for_status()
    world.go_to(wib(2027, 4, 2))
    assert revenues(world) == expected
    assert sum(expected) == 1_000_000 - world.finance.report().deferred_revenue_idr
