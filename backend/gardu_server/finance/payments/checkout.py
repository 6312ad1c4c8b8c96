"""Top-ups through the gateway: credits what it says was paid, and takes back what was returned.

Only its status counts, and that is read outside transactions.
"""

from collections.abc import Collection, Iterable, Mapping
from datetime import timedelta
from typing import get_args

import structlog
from sqlalchemy import or_, select, update

from gardu import models as answers
from gardu.messages import Message
from gardu.models import Settlement
from gardu_server.billing import tax, tax_rates, wallets
from gardu_server.billing.chart import Kind
from gardu_server.core.errors import Unauthenticated
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.settings import Settings
from gardu_server.finance.invoicing import sales
from gardu_server.finance.models import Payment, TopUp
from gardu_server.finance.payments import top_ups
from gardu_server.finance.payments.gateway import (
    Channel,
    Failure,
    Gateway,
    GatewayUnavailable,
    Order,
    Status,
)
from gardu_server.finance.payments.midtrans import Midtrans
from gardu_server.identity import audit
from gardu_server.notifications.events import Event

log = structlog.get_logger()

WATCHED_FOR = timedelta(days=7)
_LONGEST_PAUSE = timedelta(hours=12)
_CHANNELS: tuple[Channel, ...] = ("qris", "virtual_account", "e_wallet")
_NO_PAGE = "no_page"
_BATCH = 50
_ACTOR = "gateway"
_SANDBOX_NOTE = Message("finance.note_sandbox")


def gateway_of(settings: Settings) -> Gateway | None:
    key = settings.midtrans_server_key
    return Midtrans(key, settings.midtrans_environment) if key else None


def with_payment_url(platform: Platform, top_up_id: str) -> answers.TopUp:
    """Ask the gateway for a payment page, unless it has one or needs none. Safe to repeat."""
    with platform.read() as tx:
        top_up = tx.get_one(TopUp, top_up_id)
        view, qris_limit_idr = top_ups.view(tx, top_up), tax_rates.in_force(tx).qris_limit_idr
    gateway = gateway_of(platform.settings)
    if not (gateway and view.expires_at and _needs_payment_url(top_up)):
        return view
    usual = [name for name in _CHANNELS if name != "qris" or view.total_idr <= qris_limit_idr]
    channels = [name for name in _CHANNELS if name == view.method] or usual
    order = Order(
        view.id, view.amount_idr, view.ppn_idr, channels, view.created_at, view.expires_at
    )
    try:
        url = gateway.checkout(order)
    except GatewayUnavailable:
        # Nobody can pay it. A repeat of the request, with its Idempotency-Key, opens it again.
        with platform.write() as tx:
            top_up = top_ups.lock(tx, top_up_id)
            if _needs_payment_url(top_up):
                top_up.state, top_up.reason = "cancelled", _NO_PAGE
        raise
    with platform.write() as tx:
        top_up = top_ups.lock(tx, top_up_id)
        if _needs_payment_url(top_up):
            top_up.state, top_up.reason = "pending", None
        top_up.payment_url = url  # A newer page for an order replaces the older one.
        return top_ups.view(tx, top_up)


def _needs_payment_url(top_up: TopUp) -> bool:
    return not top_up.payment_url and (top_up.state == "pending" or top_up.reason == _NO_PAGE)


def take_notification(platform: Platform, notification: Mapping[str, object]) -> None:
    gateway = gateway_of(platform.settings)
    notice = gateway.verify(notification) if gateway else None
    if not (gateway and notice):
        raise Unauthenticated(Message("finance.wrong_signature"))
    with platform.write() as tx:
        # Should the gateway not answer now, or not know yet, it is asked again soon.
        order = update(TopUp).filter_by(id=notice.order_id)
        order = order.where(TopUp.method != top_ups.BANK_TRANSFER)
        poll_at = tx.now + top_ups.FIRST_POLL_AFTER
        is_known = tx.change(order.values(news_at=tx.now, ask_at=poll_at))
    if is_known:  # Else it is for another of the merchant's systems.
        _poll(platform, gateway, notice.order_id, notice.transaction_id or notice.order_id)


def poll_due(platform: Platform) -> float | None:
    """Find the payments and the reversals that no notification has reported."""
    _expire_due(platform)
    if (gateway := gateway_of(platform.settings)) is None:
        return None
    with platform.read() as tx:
        query = select(TopUp).where(TopUp.ask_at <= tx.now).order_by(TopUp.ask_at)
        due = tx.scalars(query.limit(_BATCH)).all()
    for top_up in due:
        with platform.write() as tx:
            quiet = tx.now - top_up.news_at
            ask_at = tx.now + min(max(quiet / 4, top_ups.FIRST_POLL_AFTER), _LONGEST_PAUSE)
            if top_up.expires_at and tx.now < top_up.expires_at < ask_at:
                ask_at = top_up.expires_at
            claim = update(TopUp).filter_by(id=top_up.id, ask_at=top_up.ask_at)
            if not tx.change(claim.values(ask_at=ask_at)):
                continue
        with suppress_and_log("top-up", top_up_id=top_up.id):
            try:
                _poll(platform, gateway, top_up.id, top_up.id)
            except GatewayUnavailable as error:
                log.warning(
                    "a top-up could not be checked", top_up_id=top_up.id, error=error.detail
                )
    return 0 if len(due) == _BATCH else None


def _expire_due(platform: Platform) -> None:
    """By the clock alone: the gateway says nothing of a page that was never used."""
    with platform.read() as tx:
        overdue = select(TopUp.id).where(TopUp.state == "pending", TopUp.expires_at <= tx.now)
        top_up_ids = tx.scalars(overdue).all()
    for top_up_id in top_up_ids:
        with suppress_and_log("top-up", top_up_id=top_up_id), platform.write() as tx:
            top_up = top_ups.lock(tx, top_up_id)
            if top_up.state == "pending":
                top_up.state, top_up.reason = "expired", "expired"


def _poll(platform: Platform, gateway: Gateway, top_up_id: str, first_id: str) -> None:
    with platform.read() as tx:
        of_order = or_(TopUp.id == top_up_id, TopUp.order_id == top_up_id)
        known_ids = tx.scalars(select(Payment.transaction_id).join(TopUp).where(of_order)).all()
    statuses: dict[str, Status] = {}

    def read(id_: str) -> Status | None:
        status = statuses.get(id_) or gateway.status(id_)
        if status is None or status.order_id != top_up_id:
            return None
        statuses[status.transaction_id] = status
        return status

    latest = read(first_id)
    if latest and latest.has_failed and first_id != top_up_id:
        latest = read(top_up_id)  # The customer may have tried again since.
    for known_id in known_ids:
        read(known_id)
    with platform.write() as tx:
        top_up = top_ups.lock(tx, top_up_id)
        _apply(tx, top_up, statuses.values(), known_ids, is_sandbox=gateway.is_sandbox)
        if latest:
            _follow(tx, top_up, latest)
        if tx.now - top_up.news_at > WATCHED_FOR:
            top_up.ask_at = None


def _follow(tx: Tx, top_up: TopUp, latest: Status) -> None:
    """An unpaid top-up takes the state of its latest try, unless the customer has cancelled it."""
    if top_up.state != "pending" and top_up.reason not in get_args(Failure):
        return
    if latest.has_failed:
        top_up.state = "expired" if latest.outcome == "expired" else "cancelled"
        top_up.reason = latest.outcome
    elif latest.outcome == "waiting" and not top_ups.has_expired(tx, top_up):
        top_up.state, top_up.reason = "pending", None


def _apply(
    tx: Tx, order: TopUp, statuses: Iterable[Status], known_ids: Collection[str], is_sandbox: bool
) -> None:
    """`known_ids` were paid before this poll, so a failure of one of them is a reversal."""
    # Reversals first: another try's payment may take a reversed one's place.
    for status in sorted(statuses, key=lambda status: status.transaction_id not in known_ids):
        is_reversed = status.has_failed and status.transaction_id in known_ids
        if status.outcome != "paid" and not is_reversed:
            continue
        payment = tx.get(Payment, status.transaction_id)
        paid_for = _levy_within(order, status.gross_idr or 0)
        if not paid_for.price_idr:
            if payment is None:
                _report_uncredited(tx, order, status)
            continue
        kept_idr = 0 if is_reversed else (status.gross_idr or 0) - status.returned_idr
        if kept_idr > 0 and is_sandbox:
            if payment is None:
                _credit_sandbox_payment(tx, order, status, paid_for.price_idr)
        elif kept_idr > 0 and not (payment and payment.sale_id):
            payment = _sell(tx, order, status, paid_for)
        if payment and payment.sale_id:
            price_idr = paid_for.price_within_idr(max(0, kept_idr))
            if sales.credit_down_to(tx, _ACTOR, payment.sale_id, price_idr, status.transaction_id):
                order.news_at = tx.now


def _levy_within(order: TopUp, gross_idr: int) -> tax.Levy:
    """What that much buys at the order's rates."""
    most = tax.Levy(**order.levy).on(gross_idr)
    return most.on(most.price_within_idr(gross_idr))


def _sell(tx: Tx, order: TopUp, status: Status, paid_for: tax.Levy) -> Payment:
    """A second payment, or one of another amount, becomes a top-up of its own."""
    top_up, is_paid = order, top_ups.view(tx, order).state == "paid"
    if is_paid or paid_for != tax.Levy(**order.levy):
        top_up = top_ups.add(tx, order.org_id, order.method, paid_for)
        top_up.order_id = order.id
        if order.state != "paid":
            order.state, order.reason = "cancelled", "other_amount"
    paid = Settlement(
        channel="gateway",
        received_idr=paid_for.total_idr,
        withheld_idr=0,
        collected_idr=0,
        reference=status.transaction_id,
        withholding_slip="",
    )
    sale_id = top_ups.mark_paid(tx, _ACTOR, top_up, paid)
    order.news_at, order.ask_at = tx.now, tx.now + top_ups.FIRST_POLL_AFTER
    tx.flush()
    return tx.merge(
        Payment(transaction_id=status.transaction_id, top_up_id=top_up.id, sale_id=sale_id)
    )


def _credit_sandbox_payment(tx: Tx, order: TopUp, status: Status, amount_idr: int) -> None:
    """As promotional credit, so that it is never invoiced, taxed, earned or paid out."""
    tx.add(Payment(transaction_id=status.transaction_id, top_up_id=order.id))
    cause = f"sandbox:{status.transaction_id}"
    entry = wallets.receive(
        tx, order.org_id, Kind.CREDIT, amount_idr, cause, paid_idr=0, note=_SANDBOX_NOTE
    )
    order.state, order.reason, order.paid_at = "paid", None, tx.now
    facts: dict[str, object] = {"amount_idr": amount_idr, "note": str(_SANDBOX_NOTE)}
    audit.record(tx, _ACTOR, "wallet.credited", order.org_id, entry.id, **facts)
    wallets.announce(tx, order.org_id, Event.WALLET_CREDITED, **facts)


def _report_uncredited(tx: Tx, order: TopUp, status: Status) -> None:
    """An order is in whole rupiah, so only a fault at the gateway leads here."""
    tx.add(Payment(transaction_id=status.transaction_id, top_up_id=order.id))
    facts = {
        "transaction_id": status.transaction_id,
        "gross_idr": status.gross_idr,
        "why": "wrong_amount",
    }
    audit.record(tx, _ACTOR, "top_up.payment_not_credited", order.org_id, order.id, **facts)
    log.error("a payment was not credited; refund it at the gateway", top_up_id=order.id, **facts)
