"""A sale's life: invoiced, paid and credited. Each step is a document and its ledger entries."""

from dataclasses import asdict
from datetime import datetime, time, timedelta

from pydantic import Field
from sqlalchemy import select

from gardu import models as answers
from gardu.messages import Message
from gardu.models import Settlement
from gardu.spec.fields import Input, Note, Rupiah
from gardu_server.billing import ledger, tax, tax_rates, wallets
from gardu_server.billing.chart import Kind
from gardu_server.billing.metering import meters
from gardu_server.core import bus
from gardu_server.core.errors import Conflict, Invalid
from gardu_server.core.ids import new_id
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.finance.invoicing import documents, profiles
from gardu_server.finance.models import Document, Sale
from gardu_server.identity import audit
from gardu_server.identity.permissions import Caller, get_locked, lock_org
from gardu_server.notifications import events
from gardu_server.notifications.events import Event

_PAYMENTS = {"bank": Kind.BANK_PAYMENT, "gateway": Kind.GATEWAY_PAYMENT}
_RETURNS = {"bank": Kind.BANK_RETURN, "gateway": Kind.GATEWAY_RETURN}


class TransferIn(Input):
    received_idr: Rupiah | None = Field(
        None, description="What reached the bank. By default, all that was payable."
    )
    reference: Note = Field("", description="The bank's.")
    withholding_slip: Note = Field("", description="The number of the PPh 23 slip.")


def settlement_of(tx: Tx, due: tax.Levy, transfer: TransferIn) -> Settlement:
    rules = tax_rates.in_force(tx)
    received_idr = due.payable_idr if transfer.received_idr is None else transfer.received_idr
    splits = tax.splits(due, rules)
    if received_idr not in splits:
        net_idr = due.payable_idr - tax.share_idr(due.price_idr, rules.pph23_percent, 100)
        amounts = {"payable_idr": due.payable_idr, "net_idr": net_idr, "received_idr": received_idr}
        problem = Message("finance.wrong_amount", percent=rules.pph23_percent, **amounts)
        raise Invalid("received_idr", problem, code="wrong_amount")
    withheld_idr, collected_idr = splits[received_idr]
    if transfer.withholding_slip and not withheld_idr:
        raise Invalid("received_idr", Message("finance.slip_needs_net_amount"))
    return Settlement(
        channel="bank",
        received_idr=received_idr,
        withheld_idr=withheld_idr,
        collected_idr=collected_idr,
        reference=transfer.reference,
        withholding_slip=transfer.withholding_slip,
    )


def confirm_again(tx: Tx, actor: str, sale_id: str, transfer: TransferIn) -> None:
    """A repeat may add the PPh 23 slip, but change nothing else. The caller holds the lock."""
    sale = tx.get_one(Sale, sale_id)
    earlier = Settlement.model_validate(sale.settlement)
    if transfer.received_idr not in (None, earlier.received_idr):
        raise Conflict(Message("finance.confirmed_with_amount", received_idr=earlier.received_idr))
    if transfer.reference and not earlier.reference:
        raise Conflict(Message("finance.confirmed_without_reference"))
    if transfer.reference not in ("", earlier.reference):
        raise Conflict(Message("finance.confirmed_with_reference", reference=earlier.reference))
    if transfer.withholding_slip:
        if earlier.withholding_slip not in ("", transfer.withholding_slip):
            raise Conflict(Message("finance.confirmed_with_slip", slip=earlier.withholding_slip))
        _record_slip(tx, actor, sale, transfer.withholding_slip)


def set_slip(tx: Tx, caller: Caller, document_id: str, number: str) -> answers.Document:
    """A late PPh 23 slip goes on the sale, since a receipt never changes."""
    caller.require_admin()
    document = documents.find(tx, None, document_id)
    lock_org(tx, document.org_id)
    _record_slip(tx, caller.actor, tx.get_one(Sale, document.sale_id), number)
    return documents.view(tx, document)


def sell_top_up(tx: Tx, org_id: str, top_up_id: str, levy: tax.Levy, paid: Settlement) -> str:
    """Invoiced when it is paid, so an abandoned one takes no number. Return the sale's id."""
    ledger.locked_wallet(tx, org_id)
    sale = Sale(org_id=org_id, top_up_id=top_up_id)
    invoice = _open(tx, sale, levy)
    price_idr, number = levy.price_idr, invoice.content["number"]
    wallets.receive(
        tx, org_id, Kind.TOP_UP, price_idr, f"top_up:{sale.id}", paid_idr=price_idr, note=number
    )
    wallets.announce(tx, org_id, Event.WALLET_TOPPED_UP, top_up_id=top_up_id, amount_idr=price_idr)
    receipt = _settle(tx, sale, paid)
    _notify(tx, sale, Event.INVOICE_ISSUED, [invoice.id], by_mail=False)
    _notify(tx, sale, Event.INVOICE_PAID, [invoice.id, receipt.id])
    return sale.id


def invoice_month(tx: Tx, org_id: str, month: str, price_idr: int) -> str:
    """For what was drawn on the credit limit. Return the invoice's id."""
    wallet, zone = ledger.locked_wallet(tx, org_id), tx.settings.time_zone
    due_on = tx.now.astimezone(zone).date() + timedelta(days=wallet.payment_days)
    remind_at = datetime.combine(due_on + timedelta(days=1), time(), zone)
    sale = Sale(org_id=org_id, month=month, due_on=due_on, remind_at=remind_at)
    invoice = _open(tx, sale, profiles.levy_for(tx, org_id, price_idr))
    ledger.post_each(tx, org_id, {Kind.INVOICED: price_idr}, sale.id, invoice.content["number"])
    wallet.invoiced_idr += price_idr
    _notify(tx, sale, Event.INVOICE_ISSUED, [invoice.id])
    return invoice.id


def confirm_payment(
    tx: Tx, caller: Caller, invoice_id: str, transfer: TransferIn
) -> answers.Document:
    """Of a postpaid invoice. Return the receipt."""
    sale = _get_for_update(tx, caller, invoice_id)
    if sale.settlement:
        confirm_again(tx, caller.actor, sale.id, transfer)
        receipt = tx.scalars(select(Document).filter_by(sale_id=sale.id, kind="receipt")).one()
        return documents.view(tx, receipt)
    if not sale.is_open:
        raise Conflict(Message("finance.nothing_owed"))
    due = documents.remaining(sale)
    paid = settlement_of(tx, due, transfer)
    receipt = _settle(tx, sale, paid)
    _free_credit_limit(tx, sale, due.price_idr)
    audit.record(
        tx, caller.actor, "invoice.paid", sale.org_id, str(sale.invoice_id), **paid.model_dump()
    )
    _notify(tx, sale, Event.INVOICE_PAID, [str(sale.invoice_id), receipt.id])
    return documents.view(tx, receipt)


def issue_credit_note(
    tx: Tx, caller: Caller, invoice_id: str, price_idr: int | None, note: str
) -> answers.Document:
    sale = _get_for_update(tx, caller, invoice_id)
    if sale.settlement and sale.settlement["channel"] == "gateway":
        raise Conflict(Message("finance.refund_at_gateway"))
    left_idr = _uncredited(sale).price_idr
    price_idr = price_idr or left_idr
    if price_idr > left_idr:
        raise Invalid("price_idr", Message("finance.more_than_invoice", left_idr=left_idr))
    return documents.view(tx, _credit(tx, caller.actor, sale, price_idr, note))


def credit_down_to(tx: Tx, actor: str, sale_id: str, price_idr: int, note: str) -> bool:
    """Return whether that changed anything. The caller holds the lock."""
    sale = tx.get_one(Sale, sale_id)
    less_idr = documents.remaining(sale).price_idr - price_idr
    if less_idr > 0:
        _credit(tx, actor, sale, less_idr, note)
    return less_idr > 0


def reissue(tx: Tx, caller: Caller, invoice_id: str, note: str) -> answers.Document:
    """Cancel it, and invoice the same amounts with today's names and numbers. No money moves."""
    sale = _get_for_update(tx, caller, invoice_id)
    amounts = documents.printed_amounts(_uncredited(sale))
    cancelling = documents.issue(tx, sale, "credit_note", amounts, note=note)
    credited = {"credited_idr": amounts["total_idr"]}
    _notify(tx, sale, Event.INVOICE_CREDITED, [cancelling.id], by_mail=False, **credited)
    invoice = _issue_invoice(tx, sale, note)
    audit.record(tx, caller.actor, "invoice.reissued", sale.org_id, invoice.id, note=note)
    _notify(tx, sale, Event.INVOICE_ISSUED, [invoice.id, cancelling.id])
    return documents.view(tx, invoice)


def remind_due(platform: Platform) -> None:
    with platform.read() as tx:
        due = tx.scalars(select(Sale.id).where(Sale.remind_at <= tx.now).limit(100)).all()
    for sale_id in due:
        with suppress_and_log("reminder", sale_id=sale_id), platform.write() as tx:
            sale = get_locked(tx, Sale, Message("finance.noun_sale"), sale_id)
            if sale.remind_at and sale.is_open:
                _notify(tx, sale, Event.INVOICE_OVERDUE, [str(sale.invoice_id)])
            sale.remind_at = None


def _credit(tx: Tx, actor: str, sale: Sale, price_idr: int, note: str) -> Document:
    """Undo so much of the price, with its PPN and, if it was paid, its share of the payment."""
    before = documents.remaining(sale)
    amounts = documents.printed_amounts(before, less=before.on(before.price_idr - price_idr))
    document = documents.issue(tx, sale, "credit_note", amounts, note=note)
    sale.credited_price_idr += price_idr
    parts_idr = {
        Kind.PPN_RETURN: amounts["ppn_idr"],
        Kind.ALLOWANCE: price_idr if sale.month else 0,
    }
    if sale.settlement:
        parts_idr |= _payment_returned_idr(sale, before, price_idr)
    else:
        parts_idr[Kind.COLLECTED_RETURN] = amounts["collected_idr"]
        _free_credit_limit(tx, sale, price_idr)
        sale.is_open = price_idr < before.price_idr
    number = document.content["number"]
    ledger.post_each(tx, sale.org_id, parts_idr, document.id, number)
    if sale.top_up_id:
        wallets.take_back(tx, sale.org_id, price_idr, document.id, number)
        meters.recheck_limits(tx, sale.org_id)
    audit.record(
        tx, actor, "invoice.credited", sale.org_id, document.id, price_idr=price_idr, note=note
    )
    _notify(tx, sale, Event.INVOICE_CREDITED, [document.id], credited_idr=amounts["total_idr"])
    return document


def _record_slip(tx: Tx, actor: str, sale: Sale, number: str) -> None:
    if sale.settlement is None:
        raise Conflict(Message("finance.slip_before_payment"))
    if not sale.settlement["withheld_idr"]:
        raise Conflict(Message("finance.slip_without_withholding"))
    earlier = sale.settlement["withholding_slip"]
    if number != earlier:
        sale.settlement = sale.settlement | {"withholding_slip": number}
        facts = {"number": number, "replaces": earlier}
        audit.record(tx, actor, "invoice.slip_set", sale.org_id, str(sale.invoice_id), **facts)


def _open(tx: Tx, sale: Sale, levy: tax.Levy) -> Document:
    sale.id, sale.levy, sale.credited_price_idr, sale.is_open = new_id("sal"), asdict(levy), 0, True
    tx.add(sale)
    invoice = _issue_invoice(tx, sale, "")
    # PPN that the buyer collects is not the seller's to pay, even while the invoice is open.
    parts_idr = {Kind.PPN: levy.ppn_idr, Kind.COLLECTED: levy.collected_idr}
    ledger.post_each(tx, sale.org_id, parts_idr, sale.id, invoice.content["number"])
    return invoice


def _issue_invoice(tx: Tx, sale: Sale, note: str) -> Document:
    bank_account = tx.settings.seller_bank_account if sale.month and sale.is_open else None
    amounts = documents.printed_amounts(documents.remaining(sale))
    invoice = documents.issue(tx, sale, "invoice", amounts, bank_account=bank_account, note=note)
    sale.invoice_id = invoice.id
    return invoice


def _settle(tx: Tx, sale: Sale, paid: Settlement) -> Document:
    amounts = documents.printed_amounts(documents.remaining(sale))
    receipt = documents.issue(tx, sale, "receipt", amounts, settlement=paid)
    sale.is_open = False
    sale.settlement = paid.model_dump()
    parts_idr = {
        _PAYMENTS[paid.channel]: paid.received_idr,
        Kind.WITHHELD: paid.withheld_idr,
        # A collector that sends the PPN all the same leaves it for the seller to pay.
        Kind.COLLECTED_RETURN: amounts["collected_idr"] - paid.collected_idr,
    }
    ledger.post_each(tx, sale.org_id, parts_idr, sale.id, receipt.content["number"])
    return receipt


def _payment_returned_idr(sale: Sale, before: tax.Levy, price_idr: int) -> dict[Kind, int]:
    after = before.on(before.price_idr - price_idr)
    paid = Settlement.model_validate(sale.settlement)
    paid_for_idr = tax.Levy(**sale.levy).price_within_idr(
        paid.received_idr + paid.withheld_idr + paid.collected_idr
    )
    withheld_idr = tax.share_idr(paid.withheld_idr, before.price_idr, paid_for_idr)
    withheld_idr -= tax.share_idr(paid.withheld_idr, after.price_idr, paid_for_idr)
    collected_idr = before.ppn_idr - after.ppn_idr if paid.collected_idr else 0
    return {
        _RETURNS[paid.channel]: before.total_idr - after.total_idr - withheld_idr - collected_idr,
        Kind.WITHHELD_RETURN: withheld_idr,
        Kind.COLLECTED_RETURN: collected_idr,
    }


def _free_credit_limit(tx: Tx, sale: Sale, price_idr: int) -> None:
    wallet = ledger.locked_wallet(tx, sale.org_id)
    wallet.invoiced_idr -= price_idr
    wallet.warned_at = None
    tx.wake(bus.SCHEDULER, bus.ENDPOINTS)


def _get_for_update(tx: Tx, caller: Caller, invoice_id: str) -> Sale:
    caller.require_admin()
    invoice = documents.find(tx, None, invoice_id)
    lock_org(tx, invoice.org_id)
    sale = tx.get_one(Sale, invoice.sale_id)
    if sale.invoice_id != invoice.id:
        names = {"number": invoice.content["number"], "invoice_id": sale.invoice_id}
        if invoice.kind == "invoice":
            raise Conflict(Message("finance.invoice_replaced", **names))
        raise Conflict(Message("finance.not_an_invoice", **names))
    return sale


def _uncredited(sale: Sale) -> tax.Levy:
    left = documents.remaining(sale)
    if not left.price_idr:
        raise Conflict(Message("finance.credited_already"))
    return left


def _notify(
    tx: Tx, sale: Sale, event: Event, document_ids: list[str], *, by_mail: bool = True, **more: int
) -> None:
    invoice = documents.view(tx, tx.get_one(Document, sale.invoice_id))
    facts = invoice.model_dump(
        mode="json", include={"id", "number", "total_idr", "owed_idr", "due_on"}
    )
    events.emit(
        tx, sale.org_id, event, facts | more | {"document_ids": document_ids}, by_mail=by_mail
    )
