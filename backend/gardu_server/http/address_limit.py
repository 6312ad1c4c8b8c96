"""Limits each address's requests with a wrong or missing key, token, credential or signature.

Past the limit, the address's secrets are looked up together, twenty times a second at most, and
only the right ones go on. So a flood costs the database little, and locks out nobody who shares
its address. Each API counts alone, in memory.
"""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from ipaddress import IPv6Address, IPv6Network
from itertools import islice

from limits.storage import MemoryStorage
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gardu.protocol.agent import UNKNOWN_NODE_CLOSE_CODE
from gardu_server.core.errors import RateLimited
from gardu_server.core.ids import hash_secret
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.fleet import credentials
from gardu_server.http import rate_limit
from gardu_server.identity import keys

_SECRET_IN_BODY = "/v1/agent/join", "/v1/gateways/midtrans/notifications"
_GAP_SECONDS = 0.05
_MOST_AT_ONCE = 1000
_MOST_REMEMBERED = 50_000


class AddressLimit:
    def __init__(self, platform: Platform) -> None:
        self._platform, self._per_second = platform, platform.settings.rate_limit_per_second
        self._failures = MemoryStorage()
        self._right: set[str] = set()  # Hashes. Their routes still check them.
        self._asked: dict[str, asyncio.Future[bool]] = {}
        self._looking: asyncio.Task[None] | None = None

    async def guard(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._per_second:
            return await app(scope, receive, send)
        if self._is_at_limit(scope) and scope["path"] not in _SECRET_IN_BODY:
            try:
                await self.screen(scope, rate_limit.secret_of(scope))
            except RateLimited as error:
                return await rate_limit.refuse(error, scope, receive, send)
        has_answered = is_replaced = False

        async def counting(message: Message) -> None:
            nonlocal has_answered, is_replaced
            is_first, has_answered = not has_answered, True
            if _turns_away(message, is_first):
                self._right.discard(hash_secret(rate_limit.secret_of(scope)))
                failures = self._failures.incr(_address_of(scope), 1)
                is_replaced = failures > self._per_second and scope["type"] == "http"
                if is_replaced:
                    await rate_limit.refuse(self._refusal(), scope, receive, send)
            if not is_replaced:
                await send(message)

        return await app(scope, receive, counting)

    async def screen(self, scope: Scope, *secrets: str) -> None:
        """At an address that is at its limit, raise unless one of the secrets is right."""
        if not self._is_at_limit(scope):
            return
        for secret in secrets:
            if secret and await self._is_right(hash_secret(secret)):
                return
        raise self._refusal()

    def _is_at_limit(self, scope: Scope) -> bool:
        return 0 < self._per_second <= self._failures.get(_address_of(scope))

    def _refusal(self) -> RateLimited:
        return RateLimited(
            f"This address may make {self._per_second} requests a second with a wrong or missing "
            "key. Check yours, then try again."
        )

    async def _is_right(self, secret_hash: str) -> bool:
        if secret_hash in self._right:
            return True
        answer = self._asked.setdefault(secret_hash, asyncio.Future())
        if self._looking is None or self._looking.done():
            self._looking = asyncio.create_task(self._look_up())
        return await asyncio.shield(answer)

    async def _look_up(self) -> None:
        while hashes := list(islice(self._asked, _MOST_AT_ONCE)):
            right = set(hashes)  # While the database is away, each route says so itself.
            with suppress_and_log("address limit"):
                right = await self._platform.read_async(_right_among, hashes)
                if len(self._right) > _MOST_REMEMBERED:
                    self._right.clear()
                self._right |= right
            for secret_hash in hashes:
                self._asked.pop(secret_hash).set_result(secret_hash in right)
            await asyncio.sleep(_GAP_SECONDS)


def _right_among(tx: Tx, hashes: Collection[str]) -> set[str]:
    return {*keys.holders(tx, hashes), *credentials.known(tx, hashes)}


def _turns_away(message: Message, is_first: bool) -> bool:
    if message["type"] == "websocket.close":
        return is_first or message.get("code") == UNKNOWN_NODE_CLOSE_CODE
    return message.get("status") == 401


def _address_of(scope: Scope) -> str:
    return _network_of(scope["client"][0]) if scope.get("client") else ""


@lru_cache(1024)
def _network_of(host: str) -> str:
    """One IPv6 subscriber has a whole /64."""
    with suppress(ValueError):
        address = IPv6Address(host)
        return str(address.ipv4_mapped or IPv6Network((int(address), 64), strict=False))
    return host
