"""Creates and changes an organisation's webhooks, and lists their deliveries."""

import base64
import fnmatch
import secrets
from typing import Annotated

import httpx
from pydantic import AfterValidator, BeforeValidator, Field
from sqlalchemy import delete as delete_rows
from sqlalchemy import func, select

from gardu import models as answers
from gardu.messages import Message
from gardu.spec.fields import Input, Name, Note, fold_case, listed
from gardu_server.core import bus, vault
from gardu_server.core.errors import Invalid, QuotaExceeded
from gardu_server.core.ids import new_id
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.core.translation import translate
from gardu_server.identity import audit
from gardu_server.identity.permissions import Caller, Permission, get_scoped, lock_org, scoped
from gardu_server.notifications import address_guard, events
from gardu_server.notifications.events import Event
from gardu_server.notifications.models import Delivery, Webhook

MAX_WEBHOOKS = 10  # Of one organisation.
_MAX_PENDING_TESTS = 100
_NOUN = Message("notifications.noun_webhook")


def _url(text: str) -> str:
    try:
        url = httpx.URL(text)
        is_valid = url.scheme in ("http", "https") and url.host and 0 < (url.port or 80) < 2**16
    except (httpx.InvalidURL, UnicodeError):
        is_valid = False
    if not is_valid or " " in text:
        raise ValueError(Message("notifications.not_a_url"))
    if url.userinfo:
        raise ValueError(Message("notifications.url_with_password"))
    return text


def _pattern(text: str) -> str:
    if not fnmatch.filter(Event, text):
        families = ", ".join(dict.fromkeys(f"{event.partition('.')[0]}.*" for event in Event))
        raise ValueError(Message("notifications.unknown_event", text=text, families=families))
    return text


_Pattern = Annotated[Name, BeforeValidator(fold_case), AfterValidator(_pattern)]


class WebhookIn(Input):
    url: Annotated[Note, AfterValidator(_url)]
    events: Annotated[
        list[_Pattern], Field(min_length=1, max_length=50), BeforeValidator(listed)
    ] = Field(["*"])


def create(tx: Tx, caller: Caller, wanted: WebhookIn) -> answers.NewWebhook:
    org_id = lock_org(tx, caller.require(Permission.MANAGE))
    if len(tx.scalars(scoped(Webhook, org_id)).all()) >= MAX_WEBHOOKS:
        raise QuotaExceeded(Message("notifications.too_many_webhooks", limit=MAX_WEBHOOKS))
    webhook = Webhook(id=new_id("whk"), org_id=org_id, created_at=tx.now)
    _set(tx, caller, webhook, wanted)
    made = _with_new_secret(tx, webhook, {})
    tx.add(webhook)
    return made


def update(tx: Tx, caller: Caller, webhook_id: str, wanted: WebhookIn) -> Webhook:
    webhook = _get_for_update(tx, caller, webhook_id)
    _set(tx, caller, webhook, wanted)
    return webhook


def rotate_secret(tx: Tx, caller: Caller, webhook_id: str) -> answers.NewWebhook:
    webhook = _get_for_update(tx, caller, webhook_id)
    previous = vault.unseal(tx.settings, webhook.id, webhook.sealed_secrets)["current"]
    webhook.rotated_at = tx.now
    audit.record(tx, caller.actor, "webhook.rotated", webhook.org_id, webhook.id)
    return _with_new_secret(tx, webhook, {"previous": previous})


def delete(tx: Tx, caller: Caller, webhook_id: str) -> Webhook:
    webhook = _get_for_update(tx, caller, webhook_id)
    tx.change(delete_rows(Delivery).filter_by(webhook_id=webhook.id))
    tx.delete(webhook)
    audit.record(tx, caller.actor, "webhook.deleted", webhook.org_id, webhook.id)
    return webhook


def list_own(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[Webhook]:
    return paginate(tx, scoped(Webhook, caller.require(Permission.MANAGE)), Webhook.id, paging)


def list_deliveries(
    tx: Tx, caller: Caller, webhook_id: str, state: str | None, paging: PageRequest
) -> Rows[answers.Delivery]:
    webhook = get_scoped(tx, Webhook, caller.require(Permission.MANAGE), _NOUN, id=webhook_id)
    query = select(Delivery).filter_by(webhook_id=webhook.id)
    query = query.filter_by(state=state) if state else query
    rows = paginate(tx, query, Delivery.id, paging, newest_first=True)
    return Rows([_view(delivery) for delivery in rows.items], rows.next_cursor)


def send_test(tx: Tx, caller: Caller, webhook_id: str) -> answers.Delivery:
    webhook = _get_for_update(tx, caller, webhook_id)
    pending = select(func.count(Delivery.id)).filter_by(
        webhook_id=webhook.id, type=Event.TEST, state="pending"
    )
    if (tx.scalar(pending) or 0) >= _MAX_PENDING_TESTS:
        raise QuotaExceeded(Message("notifications.too_many_tests", limit=_MAX_PENDING_TESTS))
    return _view(events.queue_delivery(tx, webhook.org_id, webhook.id, Event.TEST, {}))


def replay(tx: Tx, caller: Caller, webhook_id: str, delivery_id: str) -> answers.Delivery:
    webhook = _get_for_update(tx, caller, webhook_id)
    noun = Message("notifications.noun_delivery")
    delivery = get_scoped(tx, Delivery, webhook.org_id, noun, id=delivery_id, webhook_id=webhook.id)
    delivery.state, delivery.failures, delivery.next_try_at = "pending", 0, tx.now
    tx.wake(bus.WEBHOOKS)
    return _view(delivery)


def _view(delivery: Delivery) -> answers.Delivery:
    tries = [dict(tried) for tried in delivery.tries]
    for tried in tries:
        if isinstance(tried["error"], dict):  # Release 0.1.0 stored English text.
            tried["error"] = translate(Message.from_json(tried["error"]))
    return answers.Delivery.model_validate(vars(delivery) | {"tries": tries})


def _get_for_update(tx: Tx, caller: Caller, webhook_id: str) -> Webhook:
    org_id = lock_org(tx, caller.require(Permission.MANAGE))
    return get_scoped(tx, Webhook, org_id, _NOUN, id=webhook_id)


def _set(tx: Tx, caller: Caller, webhook: Webhook, wanted: WebhookIn) -> None:
    host = httpx.URL(wanted.url).raw_host.decode()
    try:
        address_guard.check_without_lookup(host, tx.settings.webhook_allowed_networks)
    except address_guard.PrivateAddress:
        problem = Message("notifications.private_address")
        raise Invalid("url", problem, code="private_address") from None
    webhook.url, webhook.events, webhook.is_enabled = wanted.url, sorted(set(wanted.events)), True
    # The rest of a URL is often a secret.
    audit.record(tx, caller.actor, "webhook.set", webhook.org_id, webhook.id, host=host)


def _with_new_secret(tx: Tx, webhook: Webhook, kept: dict[str, str]) -> answers.NewWebhook:
    secret = "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
    webhook.sealed_secrets = vault.seal(tx.settings, webhook.id, kept | {"current": secret})
    return answers.NewWebhook.model_validate(vars(webhook) | {"secret": secret})
