"""Limits each address's requests with a wrong or missing key, token, credential or signature.

Past the limit, the address's secrets are looked up together, twenty times a second at most, and
only the valid ones go on. So a flood costs the database little, and locks out nobody who shares
its address. Each API counts alone, in memory.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import lru_cache
from ipaddress import IPv6Address, IPv6Network
from itertools import islice

from limits.storage import MemoryStorage
from starlette.types import Scope

from gardu.messages import Message
from gardu_server.core.errors import RateLimited
from gardu_server.core.ids import hash_secret
from gardu_server.core.loop import suppress_and_log

_LOOKUP_GAP_SECONDS = 0.05
_MAX_LOOKUP_SIZE = 1000
_MAX_CACHED = 50_000


class AddressLimit:
    def __init__(
        self, per_second: int, find_valid: Callable[[list[str]], Awaitable[set[str]]]
    ) -> None:
        """`find_valid` takes secrets' hashes, and returns those that belong to someone."""
        self._per_second, self._find_valid = per_second, find_valid
        self._failures = MemoryStorage()
        self._valid_hashes: set[str] = set()  # Their routes still check them.
        self._pending: dict[str, asyncio.Future[bool]] = {}
        self._lookup_task: asyncio.Task[None] | None = None

    async def screen(self, scope: Scope, *secrets: str) -> None:
        """At an address that is at its limit, raise unless one of the secrets is valid."""
        if not self._per_second or self._failures.get(_address_of(scope)) < self._per_second:
            return
        for secret in secrets:
            if secret and await self._is_valid(hash_secret(secret)):
                return
        raise self._refusal()

    def count_failure(self, scope: Scope, secret: str) -> RateLimited | None:
        """Returns a refusal if this failure is over the limit."""
        self._valid_hashes.discard(hash_secret(secret))
        failures = self._failures.incr(_address_of(scope), expiry=1)
        return self._refusal() if failures > self._per_second else None

    def _refusal(self) -> RateLimited:
        return RateLimited(Message("http.address_rate_limit", limit=self._per_second))

    async def _is_valid(self, secret_hash: str) -> bool:
        if secret_hash in self._valid_hashes:
            return True
        answer = self._pending.setdefault(secret_hash, asyncio.Future())
        if self._lookup_task is None or self._lookup_task.done():
            self._lookup_task = asyncio.create_task(self._look_up())
        return await asyncio.shield(answer)

    async def _look_up(self) -> None:
        while hashes := list(islice(self._pending, _MAX_LOOKUP_SIZE)):
            valid = set(hashes)  # While the database is away, each route says so itself.
            with suppress_and_log("address limit"):
                valid = await self._find_valid(hashes)
                if len(self._valid_hashes) > _MAX_CACHED:
                    self._valid_hashes.clear()
                self._valid_hashes |= valid
            for secret_hash in hashes:
                self._pending.pop(secret_hash).set_result(secret_hash in valid)
            await asyncio.sleep(_LOOKUP_GAP_SECONDS)


def _address_of(scope: Scope) -> str:
    return _network_of(scope["client"][0]) if scope.get("client") else ""


@lru_cache(1024)
def _network_of(host: str) -> str:
    """One IPv6 subscriber has a whole /64."""
    with suppress(ValueError):
        address = IPv6Address(host)
        return str(address.ipv4_mapped or IPv6Network((int(address), 64), strict=False))
    return host
