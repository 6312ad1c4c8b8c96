"""Top-ups as customers make them, and bank transfers as admins confirm them."""

from dataclasses import asdict
from datetime import timedelta
from typing import Annotated

from pydantic import BeforeValidator, Field
from sqlalchemy import func, select

from gardu import models as answers
from gardu.messages import Message
from gardu.models import Language, PaymentMethod
from gardu.spec.fields import Input, Rupiah, fold_case
from gardu_server.billing import tax, tax_rates, wallets
from gardu_server.core.errors import Conflict, Invalid, QuotaExceeded
from gardu_server.core.ids import new_id
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.finance.invoicing import documents, pdfs, profiles, sales
from gardu_server.finance.models import Sale, TopUp
from gardu_server.identity import audit
from gardu_server.identity.permissions import Caller, Permission, get_locked, get_scoped, lock_org

BANK_TRANSFER: PaymentMethod = "bank_transfer"
MAX_PENDING = 500  # Of one organisation.
FIRST_POLL_AFTER = timedelta(seconds=30)
_PAYABLE_FOR = timedelta(hours=24)
_NOUN = Message("finance.noun_top_up")


class AmountIn(Input):
    amount_idr: Annotated[Rupiah, Field(ge=1, le=10**13, description="Before PPN.")]


class TopUpIn(AmountIn):
    method: Annotated[PaymentMethod, BeforeValidator(fold_case)] | None = Field(
        None,
        description="By default `gateway`, which offers all three of its ways, if there is one.",
    )


def create(
    tx: Tx, actor: str, org_id: str, amount_idr: int, method: PaymentMethod | None
) -> answers.TopUp:
    lock_org(tx, org_id)
    wallets.require_room(tx, org_id, amount_idr)
    pending = select(func.count(TopUp.id)).filter_by(state="pending", org_id=org_id)
    if tx.scalars(pending).one() >= MAX_PENDING:
        raise QuotaExceeded(Message("finance.too_many_top_ups", limit=MAX_PENDING))
    levy = profiles.levy_for(tx, org_id, amount_idr)
    top_up = add(tx, org_id, _method(tx, levy, method), levy)
    if top_up.method != BANK_TRANSFER:
        top_up.expires_at = top_up.created_at + _PAYABLE_FOR
        top_up.ask_at = tx.now + FIRST_POLL_AFTER
    audit.record(
        tx, actor, "top_up.created", org_id, top_up.id, amount_idr=amount_idr, method=top_up.method
    )
    return view(tx, top_up)


def add(tx: Tx, org_id: str, method: str, levy: tax.Levy) -> TopUp:
    top_up = TopUp(id=new_id("top"), org_id=org_id, method=method, levy=asdict(levy))
    top_up.state, top_up.created_at, top_up.news_at = "pending", tx.now, tx.now
    tx.add(top_up)
    return top_up


def confirm(tx: Tx, caller: Caller, top_up_id: str, transfer: sales.TransferIn) -> answers.TopUp:
    """Even one that was cancelled: the money has come."""
    caller.require_admin()
    top_up = lock(tx, top_up_id)
    if top_up.method != BANK_TRANSFER:
        raise Conflict(Message("finance.gateway_confirms"))
    if top_up.sale_id:
        sales.confirm_again(tx, caller.actor, top_up.sale_id, transfer)
    else:
        paid = sales.settlement_of(tx, tax.Levy(**top_up.levy), transfer)
        mark_paid(tx, caller.actor, top_up, paid)
    return view(tx, top_up)


def mark_paid(tx: Tx, actor: str, top_up: TopUp, paid: answers.Settlement) -> str:
    """Return its sale's id."""
    sale_id = sales.sell_top_up(tx, top_up.org_id, top_up.id, tax.Levy(**top_up.levy), paid)
    top_up.state, top_up.sale_id, top_up.paid_at = "paid", sale_id, tx.now
    top_up.reason = None
    facts = {"amount_idr": top_up.levy["price_idr"], **paid.model_dump()}
    audit.record(tx, actor, "top_up.paid", top_up.org_id, top_up.id, **facts)
    return sale_id


def cancel(tx: Tx, caller: Caller, top_up_id: str) -> answers.TopUp:
    lock_org(tx, caller.require(Permission.PAY))
    top_up = _own(tx, caller, top_up_id)
    if top_up.sale_id:
        raise Conflict(Message("finance.top_up_paid"))
    if top_up.state == "pending" or _can_be_tried_again(tx, top_up):
        top_up.state, top_up.reason = "cancelled", None
        audit.record(tx, caller.actor, "top_up.cancelled", top_up.org_id, top_up.id)
    return view(tx, top_up)


def get(tx: Tx, caller: Caller, top_up_id: str) -> answers.TopUp:
    return view(tx, _own(tx, caller, top_up_id))


def proforma(tx: Tx, caller: Caller, top_up_id: str, language: Language | None) -> pdfs.Pdf:
    top_up = _own(tx, caller, top_up_id)
    return pdfs.proforma(tx, view(tx, top_up), tax.Levy(**top_up.levy), language)


def list_top_ups(
    tx: Tx, org_id: str | None, is_pending: bool, paging: PageRequest
) -> Rows[answers.TopUp]:
    """With no organisation, everyone's."""
    query = select(TopUp).filter_by(org_id=org_id) if org_id else select(TopUp)
    query = query.filter_by(state="pending") if is_pending else query
    rows = paginate(tx, query, TopUp.id, paging, newest_first=True)
    documents.preload_sales(tx, {top_up.sale_id for top_up in rows.items})
    return Rows([view(tx, top_up) for top_up in rows.items], rows.next_cursor)


def lock(tx: Tx, top_up_id: str) -> TopUp:
    return get_locked(tx, TopUp, _NOUN, top_up_id)


def has_expired(tx: Tx, top_up: TopUp) -> bool:
    return top_up.expires_at is not None and top_up.expires_at <= tx.now


def _can_be_tried_again(tx: Tx, top_up: TopUp) -> bool:
    """The gateway's page stays open after a try that failed."""
    return top_up.reason in ("denied", "failed", "cancelled") and not has_expired(tx, top_up)


def _own(tx: Tx, caller: Caller, top_up_id: str) -> TopUp:
    return get_scoped(tx, TopUp, caller.require(Permission.PAY), _NOUN, id=top_up_id)


def _method(tx: Tx, levy: tax.Levy, wanted: PaymentMethod | None) -> PaymentMethod:
    obstacle = None
    if tx.settings.midtrans_server_key is None:
        obstacle = Message("finance.no_gateway")
    elif levy.collected_idr:
        obstacle = Message("finance.collector_pays_by_transfer")
    if wanted is None:
        return BANK_TRANSFER if obstacle else "gateway"
    if wanted != BANK_TRANSFER and obstacle:
        raise Invalid("method", obstacle)
    if wanted == "qris" and levy.total_idr > (limit_idr := tax_rates.in_force(tx).qris_limit_idr):
        amounts = {"total_idr": levy.total_idr, "max_idr": levy.price_within_idr(limit_idr)}
        raise Invalid("amount_idr", Message("finance.over_qris", limit_idr=limit_idr, **amounts))
    return wanted


def view(tx: Tx, top_up: TopUp) -> answers.TopUp:
    sale = tx.get_one(Sale, top_up.sale_id) if top_up.sale_id else None
    levy, reversed_idr = tax.Levy(**top_up.levy), sale.credited_price_idr if sale else 0
    is_payable = top_up.state == "pending" or _can_be_tried_again(tx, top_up)
    awaits_transfer = top_up.state == "pending" and top_up.method == BANK_TRANSFER
    stored = "id", "org_id", "method", "reason", "created_at", "expires_at", "paid_at"
    taxes = "dpp_idr", "ppn_idr", "total_idr", "payable_idr"
    return answers.TopUp.model_validate(
        {
            **{name: getattr(top_up, name) for name in stored},
            **{name: getattr(levy, name) for name in taxes},
            "state": "reversed" if reversed_idr == levy.price_idr else top_up.state,
            "amount_idr": levy.price_idr,
            "payment_url": top_up.payment_url if is_payable else None,
            "bank_account": tx.settings.seller_bank_account if awaits_transfer else None,
            "transfer_note": top_up.id[-10:].upper(),
            "reversed_idr": reversed_idr,
            "invoice_id": sale and sale.invoice_id,
        }
    )
