"""Sends the emails that are due."""

from datetime import timedelta
from email.message import EmailMessage

import structlog
from sqlalchemy import select, update

from gardu_server.core import smtp
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.finance.invoicing import pdfs, profiles
from gardu_server.identity import accounts
from gardu_server.notifications import events, mail_text
from gardu_server.notifications.models import Mail

log = structlog.get_logger()

PAUSES_SECONDS = (60, 300, 1800, 2 * 3600, 6 * 3600, 12 * 3600, 24 * 3600)
_BATCH = 20


def send_due(platform: Platform) -> float | None:
    with platform.read() as tx:
        query = select(Mail).where(Mail.next_try_at <= tx.now)
        due = tx.scalars(query.order_by(Mail.next_try_at, Mail.id).limit(_BATCH)).all()
    for mail in due:
        with suppress_and_log("mail", mail_id=mail.id):
            _send(platform, mail)
    return 0 if len(due) == _BATCH else None


def _send(platform: Platform, mail: Mail) -> None:
    """The failure is booked before the try, so a crash leads to a retry and never to a loop."""
    is_last = mail.failures >= len(PAUSES_SECONDS)
    with platform.write() as tx:
        retry_at = None if is_last else tx.now + timedelta(seconds=PAUSES_SECONDS[mail.failures])
        claim = update(Mail).filter_by(id=mail.id, failures=mail.failures)
        if not tx.change(claim.values(failures=mail.failures + 1, next_try_at=retry_at)):
            return
    with platform.read() as tx:
        message = _compose(tx, mail)
    try:
        smtp.send(platform.settings, message)
    except OSError as error:
        log.warning("an email was not sent", mail_id=mail.id, is_last_try=is_last, error=str(error))
        return
    with platform.write() as tx:
        tx.change(update(Mail).filter_by(id=mail.id).values(next_try_at=None))


def _compose(tx: Tx, mail: Mail) -> EmailMessage:
    profile = profiles.of(tx, mail.org_id)
    if mail.type in events.FAILURES:
        recipients = accounts.emails_of(tx, mail.org_id, [], mail.member_id)
        recipients = recipients or accounts.emails_of(tx, mail.org_id, ["owner"], None)
    else:
        recipients = accounts.emails_of(tx, mail.org_id, ["owner", "billing"], mail.member_id)
        recipients += [profile.email] if profile.email and profile.email not in recipients else []
    subject, body = mail_text.render(mail.type, mail.data, profile.language, tx.settings.time_zone)
    body = f"{accounts.org_name(tx, mail.org_id)},\n\n{body}\n\n{tx.settings.seller_name}\n"
    message = smtp.new_message(tx, mail.id, recipients, subject, body)
    attachments = [
        pdfs.of_document(tx, mail.org_id, id_, None) for id_ in mail.data.get("document_ids", ())
    ]
    if mail.type == events.Event.STATEMENT_ISSUED:
        attachments.append(pdfs.of_statement(tx, mail.org_id, mail.data["month"], None))
    for pdf in attachments:
        content = pdf.render() if tx.settings.smtp_url and recipients else b""
        message.add_attachment(content, "application", "pdf", filename=pdf.file_name)
    return message
