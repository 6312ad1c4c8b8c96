"""Top-ups through the gateway. It is never called inside a transaction, and only it is believed."""

from collections.abc import Collection, Iterable, Mapping
from datetime import timedelta

import structlog
from sqlalchemy import select, update

from gardu import models as answers
from gardu_server.accounts.access import get_locked
from gardu_server.audit import service as audit
from gardu_server.core.errors import Unauthenticated
from gardu_server.core.loop import surviving
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.settings import Settings
from gardu_server.invoicing import rates, sales, tax
from gardu_server.payments import top_ups
from gardu_server.payments.gateway import Channel, Gateway, GatewayAway, Order, Status
from gardu_server.payments.midtrans import Midtrans
from gardu_server.payments.models import Payment, TopUp

log = structlog.get_logger()

WATCHED_FOR = timedelta(days=7)
_LONGEST_PAUSE = timedelta(hours=12)
_CHANNELS: tuple[Channel, ...] = ("qris", "virtual_account", "e_wallet")
_ACTOR = "gateway"
_BATCH = 50


def gateway_of(settings: Settings) -> Gateway | None:
    key = settings.midtrans_server_key
    return Midtrans(key, settings.midtrans_environment) if key else None


def with_payment_url(platform: Platform, top_up_id: str) -> answers.TopUp:
    """Ask for its page, unless it has one or needs none. Safe to repeat."""
    with platform.read() as tx:
        top_up = tx.get_one(TopUp, top_up_id)
        view, qris_limit_idr = top_ups.views(tx, [top_up])[0], rates.in_force(tx).qris_limit_idr
    gateway = gateway_of(platform.settings)
    if not (gateway and view.expires_at) or view.payment_url or view.state != "pending":
        return view
    usual = [name for name in _CHANNELS if name != "qris" or view.total_idr <= qris_limit_idr]
    channels = [name for name in _CHANNELS if name == view.method] or usual
    url = gateway.checkout(
        Order(view.id, view.amount_idr, view.ppn_idr, channels, view.created_at, view.expires_at)
    )
    with platform.write() as tx:
        top_up = get_locked(tx, TopUp, "top-up", top_up_id)
        top_up.payment_url = url  # A newer page for an order replaces the older one.
        return top_ups.views(tx, [top_up])[0]


def take_notification(platform: Platform, notification: Mapping[str, object]) -> None:
    gateway = gateway_of(platform.settings)
    if not (gateway and (notice := gateway.verify(notification))):
        raise Unauthenticated("The notification's signature is wrong.")
    with platform.write() as tx:
        # Should the gateway not answer now, or not know yet, it is asked again soon.
        mine = update(TopUp).where(
            TopUp.id == notice.order_id, TopUp.method != top_ups.BANK_TRANSFER
        )
        is_known = tx.change(mine.values(news_at=tx.now, ask_at=tx.now + top_ups.FIRST_QUESTION))
    if is_known:  # Else it is for another of the merchant's systems.
        _ask(platform, gateway, notice.order_id, notice.transaction_id or notice.order_id)


def ask_due(platform: Platform) -> float | None:
    """Find the payments and the reversals that no notification has told of."""
    if (gateway := gateway_of(platform.settings)) is None:
        return None
    with platform.read() as tx:
        due = tx.scalars(
            select(TopUp).where(TopUp.ask_at <= tx.now).order_by(TopUp.ask_at).limit(_BATCH)
        ).all()
    for top_up in due:
        with platform.write() as tx:
            quiet = tx.now - top_up.news_at
            ask_at = tx.now + min(max(quiet / 4, top_ups.FIRST_QUESTION), _LONGEST_PAUSE)
            if top_up.expires_at and tx.now < top_up.expires_at < ask_at:
                ask_at = top_up.expires_at
            if not tx.change(
                update(TopUp).filter_by(id=top_up.id, ask_at=top_up.ask_at).values(ask_at=ask_at)
            ):
                continue
        with surviving("top-up", top_up_id=top_up.id):
            try:
                _ask(platform, gateway, top_up.id, top_up.id)
            except GatewayAway as error:
                log.warning(
                    "a top-up could not be checked", top_up_id=top_up.id, error=error.detail
                )
    return 0 if len(due) == _BATCH else None


def _ask(platform: Platform, gateway: Gateway, top_up_id: str, first_id: str) -> None:
    with platform.read() as tx:
        known_ids = tx.scalars(select(Payment.transaction_id).filter_by(top_up_id=top_up_id)).all()
    statuses: dict[str, Status] = {}
    for id_ in (first_id, *known_ids):
        if id_ not in statuses and (status := gateway.status(id_)) and status.order_id == top_up_id:
            statuses[status.transaction_id] = status
    with platform.write() as tx:
        top_up = get_locked(tx, TopUp, "top-up", top_up_id)
        _apply(tx, top_up, statuses.values(), known_ids)
        if top_up.state == "pending" and top_up.expires_at and tx.now >= top_up.expires_at:
            top_up.state = "expired"
        if tx.now - top_up.news_at > WATCHED_FOR:
            top_up.ask_at = None


def _apply(tx: Tx, top_up: TopUp, statuses: Iterable[Status], known_ids: Collection[str]) -> None:
    """`known_ids` were paid before the gateway was asked, so their failure is not old news."""
    levy = tax.Levy(**top_up.levy)
    # Reversals first: another try's payment may take a reversed one's place.
    for status in sorted(statuses, key=lambda status: status.transaction_id not in known_ids):
        is_reversed = status.outcome == "failed" and status.transaction_id in known_ids
        if status.outcome != "paid" and not is_reversed:
            continue
        returned_idr = levy.total_idr if is_reversed else status.returned_idr
        payment = tx.get(Payment, status.transaction_id)
        if returned_idr < levy.total_idr and not (payment and payment.sale_id):
            payment = _credit(tx, top_up, status, payment)
        if payment and payment.sale_id and returned_idr:
            kept_idr = levy.price_within_idr(max(0, levy.total_idr - returned_idr))
            if sales.credit_down_to(tx, _ACTOR, payment.sale_id, kept_idr, status.transaction_id):
                top_up.news_at = tx.now


def _credit(tx: Tx, top_up: TopUp, status: Status, payment: Payment | None) -> Payment:
    levy, obstacle = tax.Levy(**top_up.levy), None
    if status.gross_idr != levy.total_idr:
        obstacle = "wrong_amount"
    elif top_ups.views(tx, [top_up])[0].state == "paid":
        obstacle = "paid_twice"
    if payment is None:
        tx.add(payment := Payment(transaction_id=status.transaction_id, top_up_id=top_up.id))
        if obstacle:
            facts = {
                "transaction_id": status.transaction_id,
                "gross_idr": status.gross_idr,
                "why": obstacle,
            }
            audit.record(
                tx, _ACTOR, "top_up.payment_not_credited", top_up.org_id, top_up.id, **facts
            )
            log.error(
                "a payment was not credited; refund it at the gateway", top_up_id=top_up.id, **facts
            )
    if not obstacle:
        paid = answers.Settlement(
            channel="gateway",
            received_idr=levy.total_idr,
            withheld_idr=0,
            collected_idr=0,
            reference=status.transaction_id,
            withholding_slip="",
        )
        payment.sale_id = top_ups.mark_paid(tx, _ACTOR, top_up, paid)
        top_up.news_at, top_up.ask_at = tx.now, tx.now + top_ups.FIRST_QUESTION
    return payment
