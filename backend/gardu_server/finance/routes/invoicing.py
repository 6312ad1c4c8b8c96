from typing import Annotated

from fastapi import Query, Response
from pydantic import Field

from gardu.models import BillingProfile, Document, DocumentKind, Language, Page, Statement, TaxRules
from gardu.spec.fields import Input, Note, Rupiah
from gardu_server.billing import tax_rates
from gardu_server.finance.invoicing import documents, pdfs, profiles, sales, statements
from gardu_server.http import downloads
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity.auth import CurrentCaller, IdempotencyKey, admin_router, customer_router
from gardu_server.identity.permissions import Permission, org_for_admin

router = customer_router("billing")
admin = admin_router()
DocumentLanguage = Annotated[
    Language | None, Query(description="By default, the billing profile's.")
]
PDF = downloads.route_options("application/pdf")


class ReissueIn(Input):
    note: Annotated[Note, Field(min_length=1, description="The reason. It is printed.")]


class CreditNoteIn(ReissueIn):
    price_idr: Annotated[Rupiah, Field(ge=1)] | None = Field(
        None, description="Before PPN. By default, all that is left on the invoice."
    )


class SlipIn(Input):
    number: Annotated[Note, Field(min_length=1, description="As it is on the PPh 23 slip.")]


def pdf_response(pdf: pdfs.Pdf) -> Response:
    content = pdf.render()
    return downloads.send(iter([content]), len(content), pdf.file_name, "application/pdf")


@router.get("/billing-profile")
def get_billing_profile(platform: CurrentPlatform, caller: CurrentCaller) -> BillingProfile:
    with platform.read() as tx:
        return profiles.of(tx, caller.require(Permission.PAY))


@router.put("/billing-profile")
def set_billing_profile(
    body: profiles.ProfileIn, platform: CurrentPlatform, caller: CurrentCaller
) -> BillingProfile:
    """Replace all of it. Documents that are issued already stay as they are."""
    with platform.write() as tx:
        return profiles.replace(tx, caller, body)


@router.get("/tax-rules")
def list_tax_rules(platform: CurrentPlatform) -> Page[TaxRules]:
    """Past, current and scheduled, the latest first."""
    with platform.read() as tx:
        return Page(items=list(tax_rates.history(tx))[::-1])


@router.get("/documents")
def list_documents(
    platform: CurrentPlatform,
    caller: CurrentCaller,
    paging: Paging,
    kind: DocumentKind | None = None,
    unpaid: bool = False,
) -> Page[Document]:
    """Invoices, receipts and credit notes, newest first."""
    org_id = caller.require(Permission.PAY)
    with platform.read() as tx:
        return page(documents.list_documents(tx, org_id, kind, unpaid, paging), Document)


@router.get("/documents/{document_id}")
def get_document(document_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Document:
    with platform.read() as tx:
        return documents.view(tx, documents.find(tx, caller.require(Permission.PAY), document_id))


@router.get("/documents/{document_id}/pdf", **PDF)
def get_document_pdf(
    document_id: str,
    platform: CurrentPlatform,
    caller: CurrentCaller,
    language: DocumentLanguage = None,
) -> Response:
    with platform.read() as tx:
        pdf = pdfs.of_document(tx, caller.require(Permission.PAY), document_id, language)
    return pdf_response(pdf)


@router.get("/statements")
def list_statements(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[Statement]:
    """Of the months that are closed, newest first."""
    with platform.read() as tx:
        return page(statements.list_closed(tx, caller.require(Permission.PAY), paging), Statement)


@router.get("/statements/{month}")
def get_statement(month: str, platform: CurrentPlatform, caller: CurrentCaller) -> Statement:
    """For a month such as `2027-01`, or `current`, which is given as it stands."""
    with platform.read() as tx:
        return statements.get(tx, caller.require(Permission.PAY), month)


@router.get("/statements/{month}/pdf", **PDF)
def get_statement_pdf(
    month: str, platform: CurrentPlatform, caller: CurrentCaller, language: DocumentLanguage = None
) -> Response:
    with platform.read() as tx:
        pdf = pdfs.of_statement(tx, caller.require(Permission.PAY), month, language)
    return pdf_response(pdf)


@admin.post("/tax-rules", status_code=201)
def change_tax_rules(
    body: tax_rates.RulesIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> TaxRules:
    """Top-ups that were made earlier keep their tax."""
    return idempotency.run(TaxRules, body, lambda tx: tax_rates.change(tx, caller, body))


@admin.get("/documents")
def list_all_documents(
    platform: CurrentPlatform,
    paging: Paging,
    org_id: str | None = None,
    kind: DocumentKind | None = None,
    unpaid: bool = False,
) -> Page[Document]:
    with platform.read() as tx:
        return page(documents.list_documents(tx, org_id, kind, unpaid, paging), Document)


@admin.get("/documents/{document_id}/pdf", **PDF)
def get_any_document_pdf(
    document_id: str, platform: CurrentPlatform, language: DocumentLanguage = None
) -> Response:
    with platform.read() as tx:
        pdf = pdfs.of_document(tx, None, document_id, language)
    return pdf_response(pdf)


@admin.post("/documents/{document_id}/confirm")
def confirm_invoice(
    document_id: str,
    caller: CurrentCaller,
    idempotency: IdempotencyKey,
    body: sales.TransferIn | None = None,
) -> Document:
    """Mark a postpaid invoice as paid, and issue its receipt. Safe to repeat."""
    transfer = body or sales.TransferIn()
    return idempotency.run(
        Document, transfer, lambda tx: sales.confirm_payment(tx, caller, document_id, transfer)
    )


@admin.put("/documents/{document_id}/withholding-slip")
def set_withholding_slip(
    document_id: str, body: SlipIn, platform: CurrentPlatform, caller: CurrentCaller
) -> Document:
    """Add or correct the PPh 23 slip of a paid invoice or its receipt. No PDF changes."""
    with platform.write() as tx:
        return sales.set_slip(tx, caller, document_id, body.number)


@admin.post("/documents/{document_id}/credit-notes", status_code=201)
def issue_credit_note(
    document_id: str, body: CreditNoteIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> Document:
    """A top-up's amount leaves the wallet. What was paid is yours to transfer back."""
    return idempotency.run(
        Document,
        body,
        lambda tx: sales.issue_credit_note(tx, caller, document_id, body.price_idr, body.note),
    )


@admin.post("/documents/{document_id}/reissue", status_code=201)
def reissue_invoice(
    document_id: str, body: ReissueIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> Document:
    """Cancel an invoice by credit note, and issue it again with today's billing profile."""
    return idempotency.run(
        Document, body, lambda tx: sales.reissue(tx, caller, document_id, body.note)
    )


@admin.get("/orgs/{org_id}/statements/{month}")
def get_org_statement(
    org_id: str, month: str, platform: CurrentPlatform, caller: CurrentCaller
) -> Statement:
    with platform.read() as tx:
        return statements.get(tx, org_for_admin(tx, caller, org_id), month)
