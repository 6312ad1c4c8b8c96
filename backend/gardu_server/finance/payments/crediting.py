"""Credits what the gateway says was paid, and takes back what it says was returned."""

from collections.abc import Collection, Iterable

import structlog

from gardu.messages import Message
from gardu.models import Settlement
from gardu_server.billing import tax, wallets
from gardu_server.billing.chart import Kind
from gardu_server.core.platform import Tx
from gardu_server.finance.invoicing import sales
from gardu_server.finance.payments import top_ups
from gardu_server.finance.payments.gateway import Status
from gardu_server.finance.payments.models import Payment, TopUp
from gardu_server.identity import audit
from gardu_server.notifications.events import Event

log = structlog.get_logger()

_ACTOR = "gateway"
_SANDBOX_NOTE = Message("finance.note_sandbox")


def apply(
    tx: Tx,
    order: TopUp,
    statuses: Iterable[Status],
    known_ids: Collection[str],
    *,
    is_sandbox: bool,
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
