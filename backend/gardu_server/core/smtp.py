"""Builds an email and sends it, by SMTP or else to the console."""

import re
import smtplib
import ssl
from contextlib import suppress
from email.message import EmailMessage
from email.utils import format_datetime, formataddr
from urllib.parse import unquote, urlsplit

import structlog

from gardu.messages import Message
from gardu.terminal import tell
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Tx
from gardu_server.core.settings import Settings

log = structlog.get_logger()

_PORTS = {"smtp": 25, "smtp+starttls": 587, "smtps": 465}
_TIMEOUT_SECONDS = 15
_PLAIN_ADDRESS = re.compile(r"[\w.!#$%&'*+/=?^`{|}~-]+@[\w-]+(\.[\w-]+)*")


def new_message(
    tx: Tx, message_id: str, recipients: list[str], subject: str, body: str
) -> EmailMessage:
    settings, message = tx.settings, EmailMessage()
    sender = settings.mail_from or "gardu@localhost"
    message["From"] = formataddr((settings.seller_name, sender))
    # One odd address would stop the email for all recipients.
    usable = list(filter(None, map(_deliverable, recipients)))
    if len(usable) < len(recipients):
        log.warning("an address cannot be written to", mail_id=message_id)
    message["To"] = ", ".join(usable)
    # A header's parser decodes "=?…?=" in a name, which could then end the header.
    message["Subject"] = subject.replace("=?", "= ?")
    message["Date"] = format_datetime(tx.now.astimezone(settings.time_zone))
    message["Message-ID"] = f"<{message_id}@{sender.rpartition('@')[2]}>"
    message["Auto-Submitted"] = "auto-generated"
    message.set_content(body, cte="quoted-printable")
    return message


def require_deliverable(address: str) -> None:
    if _deliverable(address) is None:
        raise Invalid("email", Message("core.not_an_email_address"))


def _deliverable(address: str) -> str | None:
    """With its domain in ASCII, which every server takes."""
    name, _, domain = address.rpartition("@")
    with suppress(UnicodeError):
        plain = f"{name}@{domain.encode('idna').decode().removesuffix('.')}"
        if _PLAIN_ADDRESS.fullmatch(plain) and "=?" not in plain:
            return plain
    return None


def send(settings: Settings, message: EmailMessage) -> None:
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
    recipients = [recipient.addr_spec for recipient in message["To"].addresses]
    in_ascii = [recipient for recipient in recipients if recipient.isascii()]
    if in_ascii and in_ascii != recipients and not server.has_extn("smtputf8"):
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
