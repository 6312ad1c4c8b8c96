"""Sends deliveries when they are due. Any number of processes may: each try is claimed first."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from sqlalchemy import delete, func, select, update

from gardu_server.core import bus, vault
from gardu_server.core.loop import running_loop, suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.recovery import timelines
from gardu_server.identity.permissions import lock_org
from gardu_server.notifications.models import Delivery, Mail, Webhook
from gardu_server.notifications.webhook_request import Outcome, Poster, Request

# The schedule that Standard Webhooks suggests: ten tries over a little more than three days.
PAUSES_SECONDS = (5, 300, 1800, 2 * 3600, 5 * 3600, 10 * 3600, 14 * 3600, 20 * 3600, 24 * 3600)
KEPT = timedelta(days=30)
_OLD_SECRET_LIFETIME = timedelta(hours=24)
_CLAIM = timedelta(minutes=1)
_MAX_IN_FLIGHT = 64
_MAX_TRIES_LOGGED = 50


class Sender:
    """One request at a time for each webhook, so a slow one holds up only itself."""

    def __init__(self, platform: Platform, poster: Poster | None = None) -> None:
        self._platform, self._poster = platform, poster or Poster()
        self._in_flight: dict[str, threading.Thread] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        with running_loop(self._platform, bus.WEBHOOKS, self.step, period_seconds=1):
            yield
        self.wait(2)

    def step(self) -> None:
        if not timelines.is_in_charge(self._platform):
            return  # This is a restored copy, and the original sends the same ones.
        with self._platform.read() as tx:
            due = select(Delivery.webhook_id).where(Delivery.next_try_at <= tx.now)
            longest_first = due.group_by(Delivery.webhook_id).order_by(
                func.min(Delivery.next_try_at)
            )
            webhook_ids = tx.scalars(longest_first.limit(2 * _MAX_IN_FLIGHT)).all()
        for webhook_id in webhook_ids:
            if webhook_id not in self._in_flight and len(self._in_flight) < _MAX_IN_FLIGHT:
                thread = threading.Thread(target=self._serve, args=[webhook_id], daemon=True)
                self._in_flight[webhook_id] = thread
                thread.start()

    def wait(self, seconds: float) -> None:
        threads = list(self._in_flight.values())
        for thread in threads:
            thread.join(seconds / len(threads))

    def _serve(self, webhook_id: str) -> None:
        has_sent = False
        with suppress_and_log("webhook", webhook_id=webhook_id):
            has_sent = self._send_next(webhook_id)
        del self._in_flight[webhook_id]
        if has_sent:
            self._platform.bus.publish([bus.WEBHOOKS])

    def _send_next(self, webhook_id: str) -> bool:
        with self._platform.write() as tx:
            request = _claim(tx, webhook_id)
        if request:
            outcome = self._poster.post(request, self._platform.settings.webhook_allowed_networks)
            with self._platform.write() as tx:
                _record(tx, request, outcome)
        return bool(request)


def forget_old(tx: Tx) -> None:
    for table in (Delivery, Mail):
        tx.change(
            delete(table).where(table.created_at < tx.now - KEPT, table.next_try_at.is_(None))
        )


def _claim(tx: Tx, webhook_id: str) -> Request | None:
    due = select(Delivery).where(Delivery.webhook_id == webhook_id, Delivery.next_try_at <= tx.now)
    delivery = tx.scalar(
        due.order_by(Delivery.next_try_at, Delivery.id).limit(1).with_for_update(skip_locked=True)
    )
    if delivery is None:
        return None
    webhook = tx.get_one(Webhook, webhook_id)
    secrets = vault.unseal(tx.settings, webhook.id, webhook.sealed_secrets)
    if not webhook.rotated_at or tx.now > webhook.rotated_at + _OLD_SECRET_LIFETIME:
        secrets.pop("previous", None)
    now = tx.now
    delivery.next_try_at = now + _CLAIM
    body = json.dumps(delivery.payload, separators=(",", ":")).encode()
    return Request(delivery.id, webhook.url, body, list(secrets.values()), now)


def _record(tx: Tx, request: Request, outcome: Outcome) -> None:
    if org_id := tx.scalar(select(Delivery.org_id).filter_by(id=request.id)):
        lock_org(tx, org_id)
    if (delivery := tx.get(Delivery, request.id, with_for_update=True)) is None:
        return
    error = outcome.error and outcome.error.to_json()
    tried = {"at": request.at.isoformat(), "status": outcome.status, "error": error}
    delivery.tries = [*delivery.tries, tried][-_MAX_TRIES_LOGGED:]
    if delivery.next_try_at != request.at + _CLAIM:
        return  # It was replayed meanwhile, or another process has taken it over.
    if 200 <= (outcome.status or 0) < 300:
        delivery.state, delivery.next_try_at = "delivered", None
    elif outcome.status == 410:
        tx.get_one(Webhook, delivery.webhook_id).is_enabled = False
        waiting = update(Delivery).filter_by(webhook_id=delivery.webhook_id, state="pending")
        tx.change(waiting.values(state="failed", next_try_at=None))
    elif delivery.failures >= len(PAUSES_SECONDS):
        delivery.state, delivery.next_try_at = "failed", None
    else:
        delivery.next_try_at = tx.now + timedelta(seconds=PAUSES_SECONDS[delivery.failures])
        delivery.failures += 1
