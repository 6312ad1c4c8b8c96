"""Top-ups through the gateway. Only its status counts, and that is read outside transactions."""

from collections.abc import Mapping
from datetime import timedelta
from typing import get_args

import structlog
from sqlalchemy import or_, select, update

from gardu import models as answers
from gardu.messages import Message
from gardu_server.billing import tax
from gardu_server.core.errors import Unauthenticated
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.settings import Settings
from gardu_server.finance.payments import crediting, top_ups
from gardu_server.finance.payments.gateway import (
    Channel,
    Failure,
    Gateway,
    GatewayUnavailable,
    Order,
    Status,
)
from gardu_server.finance.payments.midtrans import Midtrans
from gardu_server.finance.payments.models import Payment, TopUp

log = structlog.get_logger()

WATCHED_FOR = timedelta(days=7)
_LONGEST_PAUSE = timedelta(hours=12)
_CHANNELS: tuple[Channel, ...] = ("qris", "virtual_account", "e_wallet")
_NO_PAGE = "no_page"
_BATCH = 50


def gateway_of(settings: Settings) -> Gateway | None:
    key = settings.midtrans_server_key
    return Midtrans(key, settings.midtrans_environment) if key else None


def with_payment_url(platform: Platform, top_up_id: str) -> answers.TopUp:
    """Ask the gateway for a payment page, unless it has one or needs none. Safe to repeat."""
    with platform.read() as tx:
        top_up = tx.get_one(TopUp, top_up_id)
        view, qris_limit_idr = top_ups.view(tx, top_up), tax.rules_in_force(tx).qris_limit_idr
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
        crediting.apply(tx, top_up, statuses.values(), known_ids, is_sandbox=gateway.is_sandbox)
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
