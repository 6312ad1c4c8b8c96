"""One signed request to a customer's URL."""

import asyncio
import ssl
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import NamedTuple

import httpx
from standardwebhooks import Webhook as Signer

from gardu_server.notifications import guard

TIMEOUT_SECONDS = 15
_MOST_ADDRESSES = 3


class Message(NamedTuple):
    id: str
    url: str
    body: bytes
    secrets: Sequence[str]
    at: datetime


class Outcome(NamedTuple):
    status: int | None = None
    error: str | None = None


class Poster(NamedTuple):
    resolver: guard.Resolver = guard.resolve
    transport: httpx.AsyncBaseTransport | None = None
    timeout_seconds: float = TIMEOUT_SECONDS

    def post(self, message: Message, allowed: Sequence[guard.Network]) -> Outcome:
        url = httpx.URL(message.url)
        try:
            addresses = guard.addresses_of(url.raw_host.decode(), allowed, self.resolver)
        except guard.Barred as error:
            return Outcome(error=f"The URL {error}.")
        except (OSError, UnicodeError):
            return Outcome(error="The host's name was not found.")
        try:
            # One deadline for all of it, which httpx's own timeouts are not.
            sending = self._send(message, url, addresses[:_MOST_ADDRESSES])
            return asyncio.run(asyncio.wait_for(sending, self.timeout_seconds))
        except TimeoutError:
            return Outcome(error=f"No answer within {self.timeout_seconds:g} s.")
        except (httpx.HTTPError, OSError) as error:  # httpx lets a late TLS alert through.
            return Outcome(error=f"The connection broke: {type(error).__name__}.")

    async def _send(
        self, message: Message, url: httpx.URL, addresses: Sequence[guard.Address]
    ) -> Outcome:
        signatures = (
            Signer(key).sign(message.id, message.at, message.body) for key in message.secrets
        )
        headers = {
            "host": url.netloc.decode(),
            "content-type": "application/json",
            "user-agent": "Gardu-Webhooks",
            "webhook-id": message.id,
            "webhook-timestamp": str(int(message.at.timestamp())),
            "webhook-signature": " ".join(signatures),
        }
        timeout = httpx.Timeout(None, connect=self.timeout_seconds / _MOST_ADDRESSES)
        outcome = Outcome(error="The host's name has no address.")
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
                        content=message.body,
                        extensions={"sni_hostname": url.raw_host.decode()},
                    ) as answer:
                        return Outcome(answer.status_code)
                except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                    outcome = Outcome(
                        error=f"Could not connect: {str(error)[:200] or 'timed out'}."
                    )
        return outcome


@cache
def _certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()
