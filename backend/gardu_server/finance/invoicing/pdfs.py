"""Documents as PDF files. They are read in a transaction, and drawn after it."""

from collections.abc import Callable
from typing import NamedTuple

from gardu.models import Language, TopUp
from gardu_server.billing.taxes import tax
from gardu_server.core.platform import Tx
from gardu_server.finance.invoicing import documents, layouts, profiles, statements


class Pdf(NamedTuple):
    file_name: str
    render: Callable[[], bytes]


def of_document(tx: Tx, org_id: str | None, document_id: str, language: Language | None) -> Pdf:
    found = documents.find(tx, org_id, document_id)
    language = language or profiles.of(tx, found.org_id).language
    return _of_content(found.kind, documents.Content(**found.content), language)


def _of_content(kind: str, content: documents.Content, language: Language) -> Pdf:
    name = content.number.replace("/", "-")
    return Pdf(f"{name}.pdf", lambda: layouts.document(kind, content, language))


def proforma(tx: Tx, top_up: TopUp, levy: tax.Levy, language: Language | None) -> Pdf:
    profile = profiles.of(tx, top_up.org_id)
    content = documents.Content(
        number=top_up.transfer_note,
        issued_at=top_up.created_at,
        time_zone=tx.settings.time_zone.key,
        due_on=None,
        top_up_id=top_up.id,
        month=None,
        seller=profiles.seller(tx.settings),
        buyer=profiles.buyer(profile),
        bank_account=top_up.bank_account,
        **documents.printed_amounts(levy),
    )
    return _of_content("proforma", content, language or profile.language)


def of_statement(tx: Tx, org_id: str, month: str, language: Language | None) -> Pdf:
    content, now = statements.get(tx, org_id, month), tx.now
    language = language or profiles.of(tx, org_id).language
    return Pdf(f"statement-{content.month}.pdf", lambda: layouts.statement(content, language, now))
