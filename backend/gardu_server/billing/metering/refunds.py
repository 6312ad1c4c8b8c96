"""Refunds of time that the platform lost."""

import math

from sqlalchemy import func, select

from gardu.messages import Message
from gardu_server.billing import wallets
from gardu_server.billing.chart import Kind
from gardu_server.billing.metering import rules, spending
from gardu_server.billing.metering.models import Meter, Refund
from gardu_server.core.errors import Conflict
from gardu_server.core.ids import new_id
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.identity import audit
from gardu_server.identity.permissions import Caller, Permission, get_locked, scoped
from gardu_server.notifications.events import Event


def grant(
    tx: Tx, attempt_id: str, cause: str, snapshot_ms: int | None, serving_ms: int | None
) -> Refund | None:
    """Refund a closed attempt from its last snapshot on, or a replica until it first served.

    The caller holds the lock.
    """
    meter, cap_seconds = tx.get_one(Meter, attempt_id), tx.settings.refund_cap_seconds
    # What was written off lies at the attempt's end, and is not given back twice.
    paid_idr = meter.cost_idr - meter.refunded_idr
    if serving_ms is None:
        seconds = rules.lost_seconds(meter.seconds, snapshot_ms, cap_seconds)
        amount_idr = paid_idr - meter.terms.cost_idr(meter.seconds - seconds)
    else:
        seconds = min(math.ceil(serving_ms / 1000), meter.seconds, cap_seconds)
        amount_idr = min(meter.terms.cost_idr(seconds), paid_idr)
    if amount_idr <= 0:
        return None
    automatic_idr = min(amount_idr, _left_today_idr(tx, meter.org_id))
    refund = Refund(
        id=new_id("ref"),
        attempt_id=attempt_id,
        org_id=meter.org_id,
        job_id=meter.job_id,
        cause=cause,
        seconds=seconds,
        amount_idr=amount_idr,
        automatic_idr=automatic_idr,
        paid_idr=0,
        state="paid" if automatic_idr == amount_idr else "pending",
        note="",
        created_at=tx.now,
    )
    tx.add(refund)
    _pay(tx, "system", refund, automatic_idr)
    return refund


def decide(tx: Tx, caller: Caller, refund_id: str, approve: bool, note: str) -> Refund:
    caller.require_admin()
    refund = get_locked(tx, Refund, Message("billing.noun_refund"), refund_id)
    state = "approved" if approve else "declined"
    if refund.state == "pending":
        refund.state, refund.note = state, note
        _pay(tx, caller.actor, refund, refund.amount_idr - refund.paid_idr if approve else 0)
    elif refund.state != state:
        raise Conflict(Message(f"billing.refund_is_{refund.state}"))
    return refund


def list_own(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[Refund]:
    query = scoped(Refund, caller.require(Permission.SEE_ACCOUNT))
    return paginate(tx, query, Refund.id, paging, newest_first=True)


def list_all(tx: Tx, caller: Caller, state: str | None, paging: PageRequest) -> Rows[Refund]:
    caller.require_admin()
    query = select(Refund).filter_by(state=state) if state else select(Refund)
    return paginate(tx, query, Refund.id, paging, newest_first=True)


def _left_today_idr(tx: Tx, org_id: str) -> int:
    local_now = tx.now.astimezone(tx.settings.time_zone)
    midnight = local_now.replace(hour=0, minute=0, second=0, microsecond=0)
    today = select(func.sum(Refund.automatic_idr)).where(
        Refund.org_id == org_id, Refund.created_at >= midnight
    )
    return max(0, tx.settings.refund_daily_cap_idr - int(tx.scalar(today) or 0))


def _pay(tx: Tx, actor: str, refund: Refund, amount_idr: int) -> None:
    facts = {"amount_idr": amount_idr, "cause": refund.cause}
    audit.record(tx, actor, f"refund.{refund.state}", refund.org_id, refund.id, **facts)
    if not amount_idr:
        return
    meter = tx.get_one(Meter, refund.attempt_id)
    paid_idr = min(amount_idr, meter.paid_idr)  # Promotional credit comes back as what it was.
    wallets.receive(
        tx,
        refund.org_id,
        Kind.REFUND,
        amount_idr,
        f"refund:{refund.attempt_id}:{refund.paid_idr}",
        paid_idr=paid_idr,
        note=Message("billing.note_refund", cause=refund.cause, seconds=refund.seconds),
        job_id=refund.job_id,
        attempt_id=refund.attempt_id,
    )
    refund.paid_idr += amount_idr
    meter.refunded_idr += amount_idr
    meter.paid_idr -= paid_idr
    budgets = spending.covering(tx, meter.org_id, meter.project, meter.member_id)
    spending.add(tx, budgets, -amount_idr, refund.created_at)
    wallets.announce(tx, refund.org_id, Event.WALLET_REFUNDED, subject_id=refund.job_id, **facts)


def count_pending(tx: Tx) -> int:
    return tx.scalar(select(func.count(Refund.id)).filter_by(state="pending")) or 0
