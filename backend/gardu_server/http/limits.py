"""Limits on the requests of one key, and on the failed requests of one address."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from ipaddress import IPv6Address, IPv6Network
from itertools import islice

import redis
from anyio import to_thread
from limits.storage import MemoryStorage, RedisStorage
from starlette.types import Scope

from gardu.messages import Message
from gardu_server.core import bus
from gardu_server.core.errors import RateLimited
from gardu_server.core.ids import hash_secret
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.settings import Settings

_WINDOW_SECONDS = 1  # It begins with its first request.
_REDIS_PAUSE_SECONDS = 5
_SYNC_GAP_SECONDS = 0.05
_BLOCK_SECONDS = 0.2  # Refused requests are synced too, which renews this while the window lasts.
_LOOKUP_GAP_SECONDS = 0.05
_MAX_LOOKUP_SIZE = 1000
_MAX_CACHED = 50_000


class RateLimit:
    """Limits each key's requests a second. Redis keeps the counts, so that all APIs share them.

    A request is counted before its key is looked up, so a flood costs the database nothing. While
    Redis is away, each API counts alone.
    """

    def __init__(self, settings: Settings) -> None:
        self._per_second = settings.rate_limit_per_second
        self._local = MemoryStorage()
        self._redis = None
        if settings.redis_url:
            pool = bus.connect(settings.redis_url).connection_pool
            self._redis = RedisStorage(settings.redis_url, pool, key_prefix="gardu:rate")
        self._skip_redis_until = 0.0
        self._unsynced = Counter[str]()
        self._blocked_until: dict[str, float] = {}  # The counters that Redis last said are full.
        self._sync_task: asyncio.Task[None] | None = None

    async def count(self, api_key: str) -> None:
        """Raise if the key is over its limit, on all APIs together."""
        counter, totals = _counter_of(api_key), {}
        if self._redis:
            totals = await to_thread.run_sync(self._add_in_redis, {counter: 1})
        total = totals.get(counter) or self._local.incr(counter, _WINDOW_SECONDS)
        if total > self._per_second:
            raise self._refusal()

    def count_without_waiting(self, api_key: str) -> None:
        """The same with no trip to Redis, which is told later. Other APIs' counts come late."""
        counter = _counter_of(api_key)
        if self._redis:
            self._unsynced[counter] += 1
            if self._sync_task is None or self._sync_task.done():
                self._sync_task = asyncio.create_task(self._sync())
        is_over_here = self._local.incr(counter, _WINDOW_SECONDS) > self._per_second
        if is_over_here or time.monotonic() < self._blocked_until.get(counter, 0):
            raise self._refusal()

    async def _sync(self) -> None:
        while self._unsynced:
            counts, self._unsynced = self._unsynced, Counter()
            totals = await to_thread.run_sync(self._add_in_redis, counts)
            now = time.monotonic()
            self._blocked_until = {c: end for c, end in self._blocked_until.items() if end > now}
            for counter, total in totals.items():
                if total >= self._per_second:
                    self._blocked_until[counter] = now + _BLOCK_SECONDS
            await asyncio.sleep(_SYNC_GAP_SECONDS)

    def _add_in_redis(self, counts: Mapping[str, int]) -> dict[str, int]:
        """Returns each counter's total, or nothing while Redis is away."""
        if self._redis is None or time.monotonic() < self._skip_redis_until:
            return {}
        try:
            return {
                counter: self._redis.incr(counter, _WINDOW_SECONDS, requests)
                for counter, requests in counts.items()
            }
        except redis.RedisError:
            self._skip_redis_until = time.monotonic() + _REDIS_PAUSE_SECONDS
            return {}

    def _refusal(self) -> RateLimited:
        return RateLimited(Message("http.key_rate_limit", limit=self._per_second))


class AddressLimit:
    """Limits each address's requests with a wrong or missing key, token, credential or signature.

    Past the limit, the address's secrets are looked up together, twenty times a second at most, and
    only the valid ones go on. So a flood costs the database little, and locks out nobody who shares
    its address. Each API counts alone, in memory.
    """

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


def _counter_of(api_key: str) -> str:
    return f"requests/{hash_secret(api_key)}"


def _address_of(scope: Scope) -> str:
    return _network_of(scope["client"][0]) if scope.get("client") else ""


@lru_cache(1024)
def _network_of(host: str) -> str:
    """One IPv6 subscriber has a whole /64."""
    with suppress(ValueError):
        address = IPv6Address(host)
        return str(address.ipv4_mapped or IPv6Network((int(address), 64), strict=False))
    return host
