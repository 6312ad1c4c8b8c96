"""Emails for events: their queue with its retries, and each one's subject and body."""

from collections.abc import Callable, Mapping
from datetime import date, datetime, timedelta
from email.message import EmailMessage
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import structlog
from sqlalchemy import select, update

from gardu.messages import Language, Message
from gardu_server.core import dates, smtp
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.notifications.events import Event
from gardu_server.notifications.models import Mail

log = structlog.get_logger()

PAUSES_SECONDS = (60, 300, 1800, 2 * 3600, 6 * 3600, 12 * 3600, 24 * 3600)
_BATCH = 20


class QueuedMail(NamedTuple):
    id: str
    org_id: str
    member_id: str | None
    type: str
    data: dict[str, Any]
    failures: int


Compose = Callable[[Tx, QueuedMail], EmailMessage]


def send_due(platform: Platform, compose: Compose) -> float | None:
    with platform.read() as tx:
        query = select(*(getattr(Mail, name) for name in QueuedMail._fields))
        query = query.where(Mail.next_try_at <= tx.now).order_by(Mail.next_try_at, Mail.id)
        due = [QueuedMail(*row) for row in tx.execute(query.limit(_BATCH))]
    for mail in due:
        with suppress_and_log("mail", mail_id=mail.id):
            _send(platform, mail, compose)
    return 0 if len(due) == _BATCH else None


def render(
    event: str, data: Mapping[str, Any], language: Language, zone: ZoneInfo
) -> tuple[str, str]:
    params = {name: _format(name, value, language, zone) for name, value in data.items()}
    scope = [data[name] for name in ("project", "member_id") if data.get(name)]
    params["scope"] = scope or Message("notifications.mail_whole_organisation")
    if event == Event.STORAGE_ALLOWANCE_PASSED:
        params["kind"] = Message(f"storage.kind_{data['kind']}")
        params["free_gb"] = data["free_bytes"] / 10**9
        params["consequence"] = Message("notifications.mail_storage_is_limited")
        if price_idr := data["price_idr_per_gb_month"]:
            billed = Message("notifications.mail_storage_is_billed", price_idr=price_idr)
            params["consequence"] = billed
    name = event.replace(".", "_")
    subject = Message(f"notifications.mail_subject_{name}", **params).render(language)
    body = Message(f"notifications.mail_body_{name}", **params).render(language)
    if event == Event.BUDGET_ALERT and data["hard_stop"] and data["percent"] >= 100:
        body += " " + Message("notifications.mail_budget_stops_jobs").render(language)
    if data.get("is_last_of_hour"):
        body += "\n\n" + Message("notifications.mail_last_of_hour").render(language)
    return subject, body


def _send(platform: Platform, mail: QueuedMail, compose: Compose) -> None:
    """The failure is recorded before the try, so a crash leads to a retry and never to a loop."""
    is_last = mail.failures >= len(PAUSES_SECONDS)
    with platform.write() as tx:
        retry_at = None if is_last else tx.now + timedelta(seconds=PAUSES_SECONDS[mail.failures])
        claim = update(Mail).filter_by(id=mail.id, failures=mail.failures)
        if not tx.change(claim.values(failures=mail.failures + 1, next_try_at=retry_at)):
            return
    with platform.read() as tx:
        message = compose(tx, mail)
    try:
        smtp.send(platform.settings, message)
    except OSError as error:
        log.warning("an email was not sent", mail_id=mail.id, is_last_try=is_last, error=str(error))
        return
    with platform.write() as tx:
        tx.change(update(Mail).filter_by(id=mail.id).values(next_try_at=None))


def _format(name: str, value: Any, language: Language, zone: ZoneInfo) -> object:
    if value is None:
        return "-"
    match name:
        case "reason":
            text = value["message"]
            if isinstance(text, dict):  # Release 0.1.0 queued English text.
                text = Message.from_json(text).render(language)
            # Later lines may quote the job's log, which does not belong in an email.
            return f"{value['code']}: " + text.partition("\n")[0]
        case "lasts_seconds":
            return dates.duration(value, language)
        case "month":
            return dates.month(value, language)
        case "due_on":
            return dates.day(date.fromisoformat(value), language)
        case "at":
            return dates.moment(datetime.fromisoformat(value).astimezone(zone), language)
    return value
