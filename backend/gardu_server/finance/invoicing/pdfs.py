"""What each document's PDF says, and where. It is read in a transaction, and drawn after it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, NamedTuple
from zoneinfo import ZoneInfo

from gardu.messages import INDONESIAN_MARKS, Language, Message, sentences
from gardu.models import TopUp, UsageGroup
from gardu.money import format_idr
from gardu_server.billing import tax
from gardu_server.billing.chart import CHARGES, RETURNS, Kind
from gardu_server.core import dates
from gardu_server.core.platform import Tx
from gardu_server.finance.invoicing import documents, number_words, profiles, statements

if TYPE_CHECKING:
    from gardu_server.finance.invoicing.sheet import Row, Sheet

_STATEMENT_ORDER = (
    Kind.TOP_UP,
    Kind.CREDIT,
    Kind.DRAWN,
    *CHARGES,
    *RETURNS,
    *statements.DEDUCTIONS,
)
_ALWAYS_SHOWN = (Kind.TOP_UP, Kind.USAGE, Kind.REFUND)
_TO, _AMOUNT = Message("finance.pdf_to"), Message("finance.pdf_amount")


class Pdf(NamedTuple):
    file_name: str
    render: Callable[[], bytes]


def of_document(tx: Tx, org_id: str | None, document_id: str, language: Language | None) -> Pdf:
    found = documents.find(tx, org_id, document_id)
    language = language or profiles.of(tx, found.org_id).language
    return _of_content(found.kind, documents.Content(**found.content), language)


def _of_content(kind: str, content: documents.Content, language: Language) -> Pdf:
    name = content.number.replace("/", "-")
    return Pdf(f"{name}.pdf", lambda: _draw_document(kind, content, language))


def proforma(tx: Tx, top_up: TopUp, levy: tax.Levy, language: Language | None) -> Pdf:
    content = documents.Content(
        number=top_up.transfer_note,
        issued_at=top_up.created_at,
        time_zone=tx.settings.time_zone.key,
        due_on=None,
        top_up_id=top_up.id,
        month=None,
        seller=profiles.seller(tx.settings),
        buyer=profiles.buyer(tx, top_up.org_id),
        bank_account=top_up.bank_account,
        **documents.printed_amounts(levy),
    )
    return _of_content("proforma", content, language or profiles.of(tx, top_up.org_id).language)


def of_statement(tx: Tx, org_id: str, month: str, language: Language | None) -> Pdf:
    content, now = statements.get(tx, org_id, month), tx.now
    language = language or profiles.of(tx, org_id).language
    return Pdf(f"statement-{content.month}.pdf", lambda: _draw_statement(content, language, now))


def _new_sheet(title: Message, name: str, language: Language, made_at: datetime) -> Sheet:
    # Here, since fpdf2 and its fonts would add a tenth to every start of a server.
    from gardu_server.finance.invoicing.sheet import Sheet

    return Sheet(title, name, language, made_at)


def _draw_document(kind: str, content: documents.Content, language: Language) -> bytes:
    title = Message(f"finance.pdf_title_{kind}")
    sheet = _new_sheet(title, content.number, language, content.issued_at)
    heading = Message("finance.pdf_received_from") if kind == "receipt" else _TO
    sheet.letterhead(content.seller, heading, content.buyer, _facts(kind, content, language))
    rows: list[Row] = [(describe(content, language), format_idr(content.price_idr))]
    if content.tax_code:
        rows.append((_ppn_label(content), format_idr(content.ppn_idr)))
    rows.append((Message("finance.pdf_total"), format_idr(content.total_idr)))
    bold = len(rows) - 1, -1
    rows += _withheld_rows(kind, content)
    sheet.grid((Message("finance.pdf_description"), _AMOUNT), rows, (3, 1), bold)
    in_words = number_words.rupiah(content.total_idr, language).capitalize()
    sheet.remark(Message("finance.pdf_total_in_words"), in_words)
    if content.bank_account:
        sheet.remark(Message("finance.pdf_transfer_to"), content.bank_account)
        sheet.remark(Message("finance.pdf_transfer_note"), content.number)
    if content.note:
        sheet.remark(Message("finance.pdf_note"), content.note)
    sheet.small_print(sentences(*_notices(kind, content)))
    if content.meterai_idr:
        sheet.stamp_box(f"Meterai\n{format_idr(content.meterai_idr)}")
    return bytes(sheet.output())


def describe(content: documents.Content, language: Language) -> str:
    if content.month is None:
        return Message("finance.pdf_item_top_up").render(language)
    month = dates.month(content.month, language)
    return Message("finance.pdf_item_month", month=month).render(language)


def _ppn_label(content: documents.Content) -> Message:
    percent, dpp_idr = content.ppn_percent, content.dpp_idr
    if content.dpp_numerator == content.dpp_denominator:
        return Message("finance.pdf_ppn", percent=percent, dpp_idr=dpp_idr)
    share = f"{content.dpp_numerator}/{content.dpp_denominator}"
    return Message("finance.pdf_ppn_of_share", percent=percent, dpp_idr=dpp_idr, share=share)


def _facts(kind: str, content: documents.Content, language: Language) -> list[Row]:
    is_invoice, due_on = kind == "invoice", content.due_on
    facts: dict[str, Message | str | None] = {
        "date": dates.day(content.issued_on, language),
        "due": dates.day(due_on, language) if due_on else None,
        "replaces" if is_invoice else "for_invoice": content.refers_to,
        "top_up": content.top_up_id,
        "tax_code": content.tax_code if is_invoice else None,
    }
    if paid := content.settlement:
        facts["paid_by"] = Message(f"finance.pdf_channel_{paid.channel}")
        facts["reference"] = paid.reference
        facts["slip"] = paid.withholding_slip
    return [(Message(f"finance.pdf_fact_{name}"), value) for name, value in facts.items() if value]


def _withheld_rows(kind: str, content: documents.Content) -> list[Row]:
    """Below the total: what of it the buyer pays to the state, and what is left."""
    paid = content.settlement
    withheld_idr = paid.withheld_idr if paid else 0
    collected_idr = (paid or content).collected_idr
    if kind == "credit_note" or not (withheld_idr or collected_idr):
        return []
    rows: list[Row] = []
    if withheld_idr:
        rows.append((Message("finance.pdf_withheld"), format_idr(-withheld_idr)))
    if collected_idr:
        rows.append((Message("finance.pdf_collected"), format_idr(-collected_idr)))
    label = Message("finance.pdf_received") if paid else Message("finance.pdf_payable")
    return [*rows, (label, format_idr(content.total_idr - withheld_idr - collected_idr))]


def _notices(kind: str, content: documents.Content) -> Iterator[Message]:
    if kind == "proforma":
        yield Message("finance.pdf_notice_proforma")
    if kind == "invoice" and content.top_up_id:
        yield Message("finance.pdf_notice_paid")
    if not content.tax_code:
        yield Message("finance.pdf_notice_no_ppn")
    elif kind == "invoice":
        yield Message("finance.pdf_notice_coretax")
    if content.meterai_idr:
        yield Message("finance.pdf_notice_meterai", duty_idr=content.meterai_idr)


def _draw_statement(content: statements.Content, language: Language, now: datetime) -> bytes:
    made_at = content.ends_at if content.is_final else now
    name, zone = dates.month(content.month, language), ZoneInfo(content.time_zone)
    sheet = _new_sheet(Message("finance.pdf_title_statement"), name, language, made_at)
    first_minute = content.starts_at.astimezone(zone)
    last_minute = min(content.ends_at - timedelta(minutes=1), now).astimezone(zone)
    status = "final" if content.is_final else "provisional"
    facts: list[Row] = [
        (Message("finance.pdf_fact_from"), dates.moment(first_minute, language)),
        (Message("finance.pdf_fact_through"), dates.moment(last_minute, language)),
        (Message("finance.pdf_fact_status"), Message(f"finance.pdf_status_{status}")),
    ]
    sheet.letterhead(content.seller, _TO, content.buyer, facts)
    amounts_idr = {"opening": content.opening_balance_idr}
    for kind in _STATEMENT_ORDER:
        if kind in content.by_kind_idr or kind in _ALWAYS_SHOWN:
            amounts_idr[kind] = content.by_kind_idr.get(kind, 0)
    amounts_idr["closing"] = content.closing_balance_idr
    rows: list[Row] = [
        (Message(f"finance.pdf_line_{line}"), format_idr(idr)) for line, idr in amounts_idr.items()
    ]
    sheet.grid((Message("finance.pdf_movement"), _AMOUNT), rows, (3, 1), (0, -1))
    _usage(sheet, Message("finance.pdf_gpu_type"), content.by_gpu_type)
    _usage(sheet, Message("finance.pdf_project"), content.by_project)
    sheet.small_print(Message("finance.pdf_notice_statement"))
    return bytes(sheet.output())


def _usage(sheet: Sheet, heading: Message, groups: list[UsageGroup]) -> None:
    headings = heading, Message("finance.pdf_gpu_hours"), "kWh", Message("finance.pdf_cost")
    rows = [
        (used.key, _decimal(used.gpu_hours), _decimal(used.energy_kwh), format_idr(used.cost_idr))
        for used in groups
    ]
    if rows:
        sheet.grid(headings, rows, (5, 2, 2, 3))


def _decimal(number: float | None) -> str:
    """With the same marks as the rupiah beside it, in either language."""
    return "–" if number is None else f"{number:,.2f}".translate(INDONESIAN_MARKS)
