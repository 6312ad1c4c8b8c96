"""Numbers documents without gaps, and reads them back."""

import re
from collections.abc import Collection, Iterator
from dataclasses import asdict
from datetime import date, datetime
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import BaseModel
from sqlalchemy import BigInteger, Select, func, select
from sqlalchemy.orm import aliased

from gardu import models as answers
from gardu.messages import Message
from gardu.models import DocumentKind, Party, Settlement
from gardu_server.billing import tax, tax_rates
from gardu_server.core import leases
from gardu_server.core.errors import NotFound
from gardu_server.core.ids import new_id
from gardu_server.core.months import Month
from gardu_server.core.paging import AnyRow, PageRequest, Rows, in_batches, paginate
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.recovery import timelines
from gardu_server.finance.invoicing import profiles
from gardu_server.finance.models import Document, Sale
from gardu_server.identity.permissions import scoped

_PREFIXES = {"invoice": "INV", "receipt": "KW", "credit_note": "NK"}
_NUMBER = re.compile(
    rf"({'|'.join(_PREFIXES.values())})[-/]([0-9]{{4}})[-/](?:(R[0-9A-Z]+)[-/])?([0-9]{{1,12}})"
)


class Content(BaseModel):
    """All that is printed, so that no later change of a setting or a profile can alter it."""

    number: str
    issued_at: datetime
    time_zone: str
    due_on: date | None
    top_up_id: str | None
    month: str | None
    refers_to: str | None = None
    seller: Party
    buyer: Party
    price_idr: int
    dpp_idr: int
    ppn_idr: int
    total_idr: int
    collected_idr: int
    tax_code: str | None
    ppn_percent: int
    dpp_numerator: int
    dpp_denominator: int
    meterai_idr: int = 0
    bank_account: str | None = None
    settlement: Settlement | None = None
    note: str = ""

    @property
    def issued_on(self) -> date:
        return self.issued_at.astimezone(ZoneInfo(self.time_zone)).date()


def printed_amounts(levy: tax.Levy, less: tax.Levy | None = None) -> dict[str, Any]:
    """With `less`, the difference: so an invoice's credit notes add up to it exactly."""
    names = "price_idr", "dpp_idr", "ppn_idr", "total_idr", "collected_idr"
    return asdict(levy) | {name: getattr(levy, name) - getattr(less, name, 0) for name in names}


def remaining(sale: Sale) -> tax.Levy:
    """What is left of it after credit notes."""
    levy = tax.Levy(**sale.levy)
    return levy.on(levy.price_idr - sale.credited_price_idr)


def issue(tx: Tx, sale: Sale, kind: DocumentKind, amounts: dict[str, Any], **more: Any) -> Document:
    """A receipt or a credit note names the same parties as its invoice."""
    invoice = Content(**tx.get_one(Document, sale.invoice_id).content) if sale.invoice_id else None
    if invoice and kind != "invoice":
        seller, buyer = invoice.seller, invoice.buyer
    else:
        seller, buyer = profiles.seller(tx.settings), profiles.buyer(tx, sale.org_id)
    if kind == "receipt":
        more["meterai_idr"] = tax.meterai_idr(amounts["total_idr"], tax_rates.in_force(tx))
    # Held until the commit: a number that is rolled back is the next one's, and dates never cross.
    leases.lock(tx, "documents")
    now, zone = tx.now, tx.settings.time_zone
    year = now.astimezone(zone).year
    last = tx.scalar(select(func.max(Document.sequence)).filter_by(kind=kind, year=year))
    sequence = (last or 0) + 1
    content = Content(
        number=_number(kind, year, timelines.series_for_document(tx), sequence),
        issued_at=now,
        time_zone=zone.key,
        due_on=sale.due_on if kind == "invoice" else None,
        top_up_id=sale.top_up_id,
        month=sale.month,
        refers_to=invoice and invoice.number,
        seller=seller,
        buyer=buyer,
        **amounts,
        **more,
    )
    document = Document(
        id=new_id("doc"),
        org_id=sale.org_id,
        sale_id=sale.id,
        kind=kind,
        year=year,
        sequence=sequence,
        issued_at=now,
        content=content.model_dump(mode="json"),
    )
    tx.add(document)
    tx.flush()
    return document


def _number(kind: str, year: int, series: str | None, sequence: int) -> str:
    """A restored database has a series, since it cannot know which numbers are taken."""
    return "/".join(filter(None, [_PREFIXES[kind], str(year), series, f"{sequence:06}"]))


def find(tx: Tx, org_id: str | None, id_or_number: str) -> Document:
    """With no organisation, anyone's. A number may have dashes for its slashes."""
    query = scoped(Document, org_id) if org_id else select(Document)
    if parts := _NUMBER.fullmatch(id_or_number.strip().upper()):
        kind = next(kind for kind, prefix in _PREFIXES.items() if prefix == parts[1])
        year, series, sequence = int(parts[2]), parts[3], int(parts[4])
        query = query.filter_by(kind=kind, year=year, sequence=sequence).where(
            Document.content["number"].as_string() == _number(kind, year, series, sequence)
        )
    else:
        query = query.filter_by(id=id_or_number)
    if (found := tx.scalar(query)) is None:
        raise NotFound(Message("finance.noun_document"))
    return found


def list_documents(
    tx: Tx, org_id: str | None, kind: str | None, is_unpaid: bool, paging: PageRequest
) -> Rows[answers.Document]:
    query = select(Document).filter_by(org_id=org_id) if org_id else select(Document)
    query = query.filter_by(kind=kind) if kind else query
    if is_unpaid:
        query = query.where(Document.id.in_(select(Sale.invoice_id).where(Sale.is_open)))
    rows = paginate(tx, query, Document.id, paging, newest_first=True)
    preload_sales(tx, {document.sale_id for document in rows.items})
    return Rows([view(tx, document) for document in rows.items], rows.next_cursor)


def preload_sales(tx: Tx, sale_ids: Collection[str | None]) -> None:
    """One query for a page."""
    tx.keep(tx.scalars(select(Sale).where(Sale.id.in_(sale_ids))))


def of_month(platform: Platform, month: Month) -> Iterator[tuple[Document, str | None]]:
    """Everyone's, each with its PPh 23 slip, even if that came after the receipt."""
    query = _issued_in(month).join(Sale).add_columns(Sale).order_by(Document.id)

    def after(last: AnyRow | None, limit: int) -> Select[*tuple[Any, ...]]:
        return query.where(Document.id > (last.Document.id if last else "")).limit(limit)

    return ((document, _slip_of(sale)) for document, sale in in_batches(platform, after))


def taxed_invoices(tx: Tx, month: Month, skip: int, limit: int) -> tuple[list[Content], int]:
    """One page, and their number. One that was replaced within the month is left out."""
    later = aliased(Document)
    replacement = select(later.id).where(
        later.sale_id == Document.sale_id,
        later.kind == "invoice",
        later.sequence > Document.sequence,
    )
    query = _issued_in(month).where(
        Document.kind == "invoice",
        Document.content["ppn_idr"].as_string().cast(BigInteger) > 0,
        ~replacement.where(later.issued_at >= month.start, later.issued_at < month.end).exists(),
    )
    count = tx.scalar(query.with_only_columns(func.count(Document.id))) or 0
    found = tx.scalars(query.order_by(Document.year, Document.sequence).offset(skip).limit(limit))
    return [Content.model_validate(document.content) for document in found], count


def _issued_in(month: Month) -> Select[Document]:
    return select(Document).where(Document.issued_at >= month.start, Document.issued_at < month.end)


def _slip_of(sale: Sale) -> str | None:
    if sale.settlement and sale.settlement["withheld_idr"]:
        return str(sale.settlement["withholding_slip"])
    return None


def view(tx: Tx, document: Document) -> answers.Document:
    sale = tx.get_one(Sale, document.sale_id)
    state, owed_idr = None, 0
    if document.kind == "invoice":
        state = "paid"
        if document.id != sale.invoice_id or not remaining(sale).price_idr:
            state = "cancelled"
        elif sale.is_open:
            today = tx.now.astimezone(tx.settings.time_zone).date()
            state = "overdue" if sale.due_on and today > sale.due_on else "unpaid"
            owed_idr = remaining(sale).payable_idr
    own = {"id": document.id, "org_id": document.org_id, "kind": document.kind}
    slip = None if document.kind == "credit_note" else _slip_of(sale)
    return answers.Document.model_validate(
        document.content | own | {"state": state, "owed_idr": owed_idr, "withholding_slip": slip}
    )
