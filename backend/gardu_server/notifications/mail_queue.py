"""The queue of events to be sent by email, with its retries."""

from collections.abc import Callable
from datetime import timedelta
from email.message import EmailMessage
from typing import Any, NamedTuple

import structlog
from sqlalchemy import select, update

from gardu_server.core import smtp
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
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
