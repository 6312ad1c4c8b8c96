"""Events for webhooks and email. An event is queued in the transaction that causes it."""

import json
from collections.abc import Callable, Mapping
from datetime import timedelta
from enum import StrEnum
from fnmatch import fnmatchcase

from sqlalchemy import bindparam, func, select

from gardu.messages import Message
from gardu_server.core import bus
from gardu_server.core.ids import new_id
from gardu_server.core.platform import Tx
from gardu_server.notifications.models import Delivery, Mail, Webhook

MAX_MAILS_PER_HOUR = 10  # Of one kind: a sweep of a thousand jobs can fail all at once.
Facts = Mapping[str, object]
# With no flush, so that a batch of jobs is written together. A new webhook hears later events.
_LISTENERS = (
    select(Webhook.id, Webhook.events)
    .filter_by(org_id=bindparam("org_id"), is_enabled=True)
    .execution_options(autoflush=False)
)


class Event(StrEnum):
    JOB_STARTED = "job.started"
    JOB_REQUEUED = "job.requeued"
    JOB_SUCCEEDED = "job.succeeded"
    JOB_FAILED = "job.failed"
    JOB_CANCELLED = "job.cancelled"
    SCHEDULE_SKIPPED = "schedule.skipped"
    SCHEDULE_REFUSED = "schedule.refused"
    ENDPOINT_CREATED = "endpoint.created"
    ENDPOINT_UPDATED = "endpoint.updated"
    ENDPOINT_READY = "endpoint.ready"
    ENDPOINT_FAILED = "endpoint.failed"
    ENDPOINT_PRICE_NOTICE = "endpoint.price_notice"
    ENDPOINT_DELETED = "endpoint.deleted"
    WALLET_TOPPED_UP = "wallet.topped_up"
    WALLET_CREDITED = "wallet.credited"
    WALLET_CREDIT_EXPIRED = "wallet.credit_expired"
    WALLET_REFUNDED = "wallet.refunded"
    WALLET_REVERSED = "wallet.reversed"
    WALLET_LOW = "wallet.low"
    WALLET_SUSPENDED = "wallet.suspended"
    WALLET_RESUMED = "wallet.resumed"
    BUDGET_ALERT = "budget.alert"
    STORAGE_ALLOWANCE_PASSED = "storage.allowance_passed"
    INVOICE_ISSUED = "invoice.issued"
    INVOICE_PAID = "invoice.paid"
    INVOICE_OVERDUE = "invoice.overdue"
    INVOICE_CREDITED = "invoice.credited"
    STATEMENT_ISSUED = "statement.issued"
    TEST = "webhook.test"


FAILURES = {Event.JOB_FAILED, Event.ENDPOINT_FAILED, Event.SCHEDULE_REFUSED}
_CAPPED = {*FAILURES, Event.WALLET_REFUNDED}
MAILED = _CAPPED | {
    Event.ENDPOINT_PRICE_NOTICE,
    Event.WALLET_LOW,
    Event.WALLET_SUSPENDED,
    Event.BUDGET_ALERT,
    Event.STORAGE_ALLOWANCE_PASSED,
    Event.INVOICE_ISSUED,
    Event.INVOICE_PAID,
    Event.INVOICE_OVERDUE,
    Event.INVOICE_CREDITED,
    Event.STATEMENT_ISSUED,
}


def emit(
    tx: Tx,
    org_id: str,
    event: Event,
    facts: Facts | Callable[[], Facts],
    *,
    member_id: str | None = None,
    by_mail: bool = True,
) -> None:
    """Facts that take work are given as a function, which is called only if anyone listens.

    A `Message` among them is English in a webhook, and in its reader's language in an email.
    """
    webhook_ids = [
        webhook_id
        for webhook_id, patterns in tx.once(_listeners, org_id).items()
        if any(fnmatchcase(event, pattern) for pattern in patterns)
    ]
    mails_left = _mails_left(tx, org_id, event) if by_mail and event in _CAPPED else None
    by_mail = by_mail and event in MAILED and mails_left != 0
    if not (webhook_ids or by_mail):
        return
    data = dict(facts() if callable(facts) else facts)
    for webhook_id in webhook_ids:
        queue_delivery(tx, org_id, webhook_id, event, data)
    if by_mail:
        data = json.loads(json.dumps(data, default=Message.to_json))
        if mails_left == 1:
            data["is_last_of_hour"] = True
        mail = {"org_id": org_id, "member_id": member_id, "type": event, "data": data}
        tx.add(Mail(id=new_id("mail"), **mail, failures=0, next_try_at=tx.now, created_at=tx.now))
        tx.wake(bus.MAIL)


def _listeners(tx: Tx, org_id: str) -> dict[str, list[str]]:
    """Each webhook's patterns."""
    return dict(tx.rows(_LISTENERS, {"org_id": org_id}).all())


def queue_delivery(tx: Tx, org_id: str, webhook_id: str, event: Event, data: Facts) -> Delivery:
    data = json.loads(json.dumps(data, default=lambda message: message.render("en")))
    timestamp = tx.now.isoformat().replace("+00:00", "Z")
    delivery = Delivery(
        id=new_id("msg"),
        org_id=org_id,
        webhook_id=webhook_id,
        type=event,
        payload={"type": event, "timestamp": timestamp, "data": {"org_id": org_id, **data}},
        state="pending",
        tries=[],
        failures=0,
        next_try_at=tx.now,
        created_at=tx.now,
    )
    tx.add(delivery)
    tx.wake(bus.WEBHOOKS)
    return delivery


def _mails_left(tx: Tx, org_id: str, event: Event) -> int:
    recent = select(func.count(Mail.id)).filter_by(org_id=org_id, type=event)
    recent = recent.where(Mail.created_at > tx.now - timedelta(hours=1))
    return max(0, MAX_MAILS_PER_HOUR - (tx.scalar(recent) or 0))
