"""Sends deliveries when they are due. Any number of processes may: each try is claimed first."""

import asyncio
import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import cache
from typing import NamedTuple

import httpx
from sqlalchemy import delete, func, select, update
from standardwebhooks import Webhook as Signer

from gardu.messages import Message
from gardu_server.core import bus, vault
from gardu_server.core.loop import running_loop, suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.recovery import timelines
from gardu_server.identity.permissions import lock_org
from gardu_server.notifications import address_guard
from gardu_server.notifications.models import Delivery, Mail, Webhook

TIMEOUT_SECONDS = 15
_MAX_ADDRESSES = 3
# The schedule that Standard Webhooks suggests: ten tries over a little more than three days.
PAUSES_SECONDS = (5, 300, 1800, 2 * 3600, 5 * 3600, 10 * 3600, 14 * 3600, 20 * 3600, 24 * 3600)
KEPT = timedelta(days=30)
_OLD_SECRET_LIFETIME = timedelta(hours=24)
_CLAIM = timedelta(minutes=1)
_MAX_IN_FLIGHT = 64
_MAX_TRIES_LOGGED = 50
_certificates = cache(httpx.create_ssl_context)  # Loading them is slow.


class Request(NamedTuple):
    id: str
    url: str
    body: bytes
    secrets: Sequence[str]
    at: datetime


class Outcome(NamedTuple):
    status: int | None = None
    error: Message | None = None


class Poster(NamedTuple):
    resolver: address_guard.Resolver = address_guard.resolve
    transport: httpx.AsyncBaseTransport | None = None
    timeout_seconds: float = TIMEOUT_SECONDS

    def post(self, request: Request, allowed: Sequence[address_guard.Network]) -> Outcome:
        url = httpx.URL(request.url)
        try:
            addresses = address_guard.addresses_of(url.raw_host.decode(), allowed, self.resolver)
        except address_guard.PrivateAddress:
            return Outcome(error=Message("notifications.try_private_address"))
        except (OSError, UnicodeError):
            return Outcome(error=Message("notifications.try_unknown_host"))
        try:
            # One deadline for all of it, which httpx's own timeouts are not.
            sending = self._send(request, url, addresses[:_MAX_ADDRESSES])
            return asyncio.run(asyncio.wait_for(sending, self.timeout_seconds))
        except TimeoutError:
            return Outcome(error=Message("notifications.try_timeout", seconds=self.timeout_seconds))
        except (httpx.HTTPError, OSError) as error:  # httpx lets a late TLS alert through.
            return Outcome(error=Message("notifications.try_broken", error=type(error).__name__))

    async def _send(
        self, request: Request, url: httpx.URL, addresses: Sequence[address_guard.Address]
    ) -> Outcome:
        signatures = (
            Signer(key).sign(request.id, request.at, request.body) for key in request.secrets
        )
        headers = {
            "host": url.netloc.decode(),
            "content-type": "application/json",
            "user-agent": "Gardu-Webhooks",
            "webhook-id": request.id,
            "webhook-timestamp": str(int(request.at.timestamp())),
            "webhook-signature": " ".join(signatures),
        }
        timeout = httpx.Timeout(None, connect=self.timeout_seconds / _MAX_ADDRESSES)
        outcome = Outcome(error=Message("notifications.try_no_address"))
        async with httpx.AsyncClient(
            transport=self.transport, verify=_certificates(), trust_env=False, timeout=timeout
        ) as client:
            for address in addresses:
                try:
                    # No redirect is followed and no body read, so nothing of it can leak back.
                    async with client.stream(
                        "POST",
                        url.copy_with(host=str(address)),
                        headers=headers,
                        content=request.body,
                        extensions={"sni_hostname": url.raw_host.decode()},
                    ) as answer:
                        return Outcome(answer.status_code)
                except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                    why = str(error)[:200] or Message("notifications.timed_out")
                    outcome = Outcome(error=Message("notifications.try_no_connection", why=why))
        return outcome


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
