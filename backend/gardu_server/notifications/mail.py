"""Sends the emails that are due, by SMTP or else to the console."""

import re
import smtplib
import ssl
from contextlib import suppress
from datetime import timedelta
from email.message import EmailMessage
from email.utils import format_datetime, formataddr
from urllib.parse import unquote, urlsplit

import structlog
from sqlalchemy import select, update

from gardu.cli.terminal import tell
from gardu_server.core.errors import Invalid
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.settings import Settings
from gardu_server.finance.invoicing import pdfs, profiles
from gardu_server.identity import accounts
from gardu_server.notifications import email_templates, events
from gardu_server.notifications.models import Mail

log = structlog.get_logger()

PAUSES_SECONDS = (60, 300, 1800, 2 * 3600, 6 * 3600, 12 * 3600, 24 * 3600)
_PORTS = {"smtp": 25, "smtp+starttls": 587, "smtps": 465}
_TIMEOUT_SECONDS = 15
_BATCH = 20
_PLAIN_ADDRESS = re.compile(r"[\w.!#$%&'*+/=?^`{|}~-]+@[\w-]+(\.[\w-]+)*")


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
        hand_over(platform.settings, message)
    except OSError as error:
        log.warning("an email was not sent", mail_id=mail.id, is_last_try=is_last, error=str(error))
        return
    with platform.write() as tx:
        tx.change(update(Mail).filter_by(id=mail.id).values(next_try_at=None))


def new_message(
    tx: Tx, message_id: str, readers: list[str], subject: str, body: str
) -> EmailMessage:
    settings, message = tx.settings, EmailMessage()
    sender = settings.mail_from or "gardu@localhost"
    message["From"] = formataddr((settings.seller_name, sender))
    # One odd address would stop the email for all readers.
    usable = list(filter(None, map(_usable, readers)))
    if len(usable) < len(readers):
        log.warning("an address cannot be written to", mail_id=message_id)
    message["To"] = ", ".join(usable)
    # A header's parser decodes "=?…?=" in a name, which could then end the header.
    message["Subject"] = subject.replace("=?", "= ?")
    message["Date"] = format_datetime(tx.now.astimezone(settings.time_zone))
    message["Message-ID"] = f"<{message_id}@{sender.rpartition('@')[2]}>"
    message["Auto-Submitted"] = "auto-generated"
    message.set_content(body, cte="quoted-printable")
    return message


def require_usable(address: str) -> None:
    if _usable(address) is None:
        raise Invalid("email", "is not an email address")


def _usable(address: str) -> str | None:
    """With its domain in ASCII, which every server takes."""
    name, _, domain = address.rpartition("@")
    with suppress(UnicodeError):
        plain = f"{name}@{domain.encode('idna').decode().removesuffix('.')}"
        if _PLAIN_ADDRESS.fullmatch(plain) and "=?" not in plain:
            return plain
    return None


def _compose(tx: Tx, mail: Mail) -> EmailMessage:
    profile = profiles.of(tx, mail.org_id)
    if mail.type in events.FAILURES:
        readers = accounts.emails_of(tx, mail.org_id, [], mail.member_id)
        readers = readers or accounts.emails_of(tx, mail.org_id, ["owner"], None)
    else:
        readers = accounts.emails_of(tx, mail.org_id, ["owner", "billing"], mail.member_id)
        readers += [profile.email] if profile.email and profile.email not in readers else []
    subject, body = email_templates.write(
        mail.type, mail.data, profile.language, tx.settings.time_zone
    )
    body = f"{accounts.org_name(tx, mail.org_id)},\n\n{body}\n\n{tx.settings.seller_name}\n"
    message = new_message(tx, mail.id, readers, subject, body)
    enclosed = [
        pdfs.of_document(tx, mail.org_id, id_, None) for id_ in mail.data.get("document_ids", ())
    ]
    if mail.type == events.Event.STATEMENT_ISSUED:
        enclosed.append(pdfs.of_statement(tx, mail.org_id, mail.data["month"], None))
    for paper in enclosed:
        content = paper.render() if tx.settings.smtp_url and readers else b""
        message.add_attachment(content, "application", "pdf", filename=paper.file_name)
    return message


def hand_over(settings: Settings, message: EmailMessage) -> None:
    """Raise OSError if the server does not take it."""
    if settings.smtp_url is None:
        _print(message)
    elif message["To"]:
        url = urlsplit(settings.smtp_url)
        place = url.hostname or "", url.port or _PORTS[url.scheme]
        with (
            smtplib.SMTP_SSL(*place, timeout=_TIMEOUT_SECONDS, context=ssl.create_default_context())
            if url.scheme == "smtps"
            else smtplib.SMTP(*place, timeout=_TIMEOUT_SECONDS)
        ) as server:
            if url.scheme == "smtp+starttls":
                server.starttls(context=ssl.create_default_context())
            if url.username:
                server.login(unquote(url.username), unquote(url.password or ""))
            _submit(server, message)


def _submit(server: smtplib.SMTP, message: EmailMessage) -> None:
    server.ehlo_or_helo_if_needed()
    readers = [reader.addr_spec for reader in message["To"].addresses]
    in_ascii = [reader for reader in readers if reader.isascii()]
    if in_ascii and in_ascii != readers and not server.has_extn("smtputf8"):
        log.warning("an address needs SMTPUTF8, which the server lacks", id=message["Message-ID"])
        message.replace_header("To", ", ".join(in_ascii))
    if refused := server.send_message(message):
        log.warning("some addresses were refused", id=message["Message-ID"], count=len(refused))


def _print(message: EmailMessage) -> None:
    body = message.get_body()
    lines = [
        f"Email to {message['To'] or 'nobody (no member has an address)'}: {message['Subject']}"
    ]
    lines += body.get_content().splitlines() if isinstance(body, EmailMessage) else []
    lines += [f"Attached: {part.get_filename()}" for part in message.iter_attachments()]
    tell("\n  | ".join(lines))
