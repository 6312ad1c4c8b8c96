"""Composes the emails for events. They need the billing profile, and some attach documents."""

from email.message import EmailMessage

from gardu_server.core import smtp
from gardu_server.core.platform import Platform, Tx
from gardu_server.finance.invoicing import pdfs, profiles
from gardu_server.identity import accounts
from gardu_server.notifications import events, mail


def send_due(platform: Platform) -> float | None:
    return mail.send_due(platform, _compose)


def _compose(tx: Tx, queued: mail.QueuedMail) -> EmailMessage:
    org_id, profile = queued.org_id, profiles.of(tx, queued.org_id)
    recipients = _recipients(tx, queued, profile.email)
    subject, body = mail.render(queued.type, queued.data, profile.language, tx.settings.time_zone)
    body = f"{accounts.org_name(tx, org_id)},\n\n{body}\n\n{tx.settings.seller_name}\n"
    message = smtp.new_message(tx, queued.id, recipients, subject, body)
    document_ids = queued.data.get("document_ids", ())
    attachments = [pdfs.of_document(tx, org_id, id_, None) for id_ in document_ids]
    if queued.type == events.Event.STATEMENT_ISSUED:
        attachments.append(pdfs.of_statement(tx, org_id, queued.data["month"], None))
    for pdf in attachments:
        content = pdf.render() if tx.settings.smtp_url and recipients else b""
        message.add_attachment(content, "application", "pdf", filename=pdf.file_name)
    return message


def _recipients(tx: Tx, queued: mail.QueuedMail, billing_address: str | None) -> list[str]:
    if queued.type in events.FAILURES:
        submitter = accounts.emails_of(tx, queued.org_id, [], queued.member_id)
        return submitter or accounts.emails_of(tx, queued.org_id, ["owner"], None)
    addresses = accounts.emails_of(tx, queued.org_id, ["owner", "billing"], queued.member_id)
    if billing_address and billing_address not in addresses:
        addresses.append(billing_address)
    return addresses
