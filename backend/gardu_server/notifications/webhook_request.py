"""One signed request to a customer's URL."""

import asyncio
import ssl
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import NamedTuple

import httpx
from standardwebhooks import Webhook as Signer

from gardu.messages import Message
from gardu_server.notifications import address_guard

TIMEOUT_SECONDS = 15
_MAX_ADDRESSES = 3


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


@cache
def _certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()
