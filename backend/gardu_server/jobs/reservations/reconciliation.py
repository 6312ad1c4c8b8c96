"""Checks each reservation's charge and refund against the ledger."""

from collections.abc import Iterator

from sqlalchemy import select

from gardu_server.billing.chart import Kind
from gardu_server.billing.reconciliation import LedgerTotals
from gardu_server.core.platform import Tx
from gardu_server.jobs.models import Reservation


def compare(tx: Tx, totals: LedgerTotals) -> Iterator[str]:
    posted = dict(totals.reservations_idr)
    for found in tx.scalars(select(Reservation)):
        paid_idr = found.price_idr if found.booked_at else 0
        for kind, due_idr in (
            (Kind.RESERVATION, paid_idr),
            (Kind.RESERVATION_REFUND, found.refunded_idr),
        ):
            org_id, amount_idr = posted.pop(f"{kind}:{found.id}", (found.org_id, 0))
            if (org_id, amount_idr) != (found.org_id, due_idr):
                yield f"{found.id}: {kind} in the ledger is {amount_idr}, but should be {due_idr}"
        if found.refunded_idr > paid_idr:
            yield f"{found.id}: the refund is more than the price"
    yield from (f"{cause}: has no reservation" for cause in sorted(posted))
