"""A reservation is charged when it is booked, and earned by the second as its time passes."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import select

from gardu_server.billing import ledger
from gardu_server.billing.chart import Kind
from gardu_server.billing.reconciliation import LedgerTotals
from gardu_server.core.months import Month
from gardu_server.core.platform import Tx
from gardu_server.jobs.models import Reservation


class Adjustment(NamedTuple):
    """Moves a part of one reservation's price out of revenue, or back into it."""

    kind: Kind
    reservation_id: str
    org_id: str
    amount_idr: int
    promo_idr: int  # Of the amount.


def share_left_idr(found: Reservation, ends_at: datetime, at: datetime) -> int:
    left_seconds = max(0, min((ends_at - at) // timedelta(seconds=1), found.duration_seconds))
    return found.price_idr * left_seconds // found.duration_seconds


def unearned(tx: Tx, before: datetime) -> list[Adjustment]:
    """Of the charges that count before then, what is for time that had yet to pass."""
    at, deferred = min(before, tx.now), []
    query = select(Reservation).where(Reservation.booked_at < before, Reservation.ends_at > at)
    for found in tx.scalars(query).all():
        charge = ledger.find(tx, f"{Kind.RESERVATION}:{found.id}")
        if charge is None or charge.counts_at >= before or _was_cancelled(tx, found, before):
            continue
        left_idr = share_left_idr(found, found.ends_at or at, at)
        # Promotional credit pays for the first of the time, as a refund returns paid money first.
        promo_idr = max(0, left_idr - (charge.amount_idr - charge.promo_idr))
        deferred.append(
            Adjustment(Kind.RESERVATION_DEFERRED, found.id, found.org_id, left_idr, promo_idr)
        )
    return deferred


def adjustments(tx: Tx, month: Month) -> list[Adjustment]:
    """One for each reservation whose unearned part changed in the month."""
    opening = {one.reservation_id: one for one in unearned(tx, month.start)}
    closing = {one.reservation_id: one for one in unearned(tx, month.end)}
    changes = [one for id_, one in closing.items() if id_ not in opening]
    for id_, start in opening.items():
        end = closing.get(id_, start._replace(amount_idr=0, promo_idr=0))
        amount_idr, promo_idr = start.amount_idr - end.amount_idr, start.promo_idr - end.promo_idr
        changes.append(
            Adjustment(Kind.RESERVATION_EARNED, id_, start.org_id, amount_idr, promo_idr)
        )
    return sorted(change for change in changes if change.amount_idr)


def _was_cancelled(tx: Tx, found: Reservation, before: datetime) -> bool:
    """In the month of its refund, so that the two offset each other."""
    if found.cancelled_at is None:
        return False
    refund = ledger.find(tx, f"{Kind.RESERVATION_REFUND}:{found.id}")
    return (refund.counts_at if refund else found.cancelled_at) < before


def compare(tx: Tx, totals: LedgerTotals) -> Iterator[str]:
    """Each difference between a reservation's charge or refund and the ledger."""
    posted = dict(totals.reservations_idr)
    for found in tx.scalars(select(Reservation)):
        paid_idr = found.price_idr if found.booked_at else 0
        due = {Kind.RESERVATION: paid_idr, Kind.RESERVATION_REFUND: found.refunded_idr}
        for kind, due_idr in due.items():
            org_id, amount_idr = posted.pop(f"{kind}:{found.id}", (found.org_id, 0))
            if (org_id, amount_idr) != (found.org_id, due_idr):
                yield f"{found.id}: {kind} in the ledger is {amount_idr}, but should be {due_idr}"
        if found.refunded_idr > paid_idr:
            yield f"{found.id}: the refund is more than the price"
    yield from (f"{cause}: has no reservation" for cause in sorted(posted))
