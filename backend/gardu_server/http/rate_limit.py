"""Limits each key's requests a second. Redis keeps the counts, so that all APIs share them.

A request is counted before its key is looked up, so a flood costs the database nothing. While
Redis is away, each API counts alone.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping

import redis
from anyio import to_thread
from limits.storage import MemoryStorage, RedisStorage

from gardu.messages import Message
from gardu_server.core import bus
from gardu_server.core.errors import RateLimited
from gardu_server.core.ids import hash_secret
from gardu_server.core.settings import Settings

_WINDOW_SECONDS = 1  # It begins with its first request.
_REDIS_PAUSE_SECONDS = 5
_SYNC_GAP_SECONDS = 0.05
_BLOCK_SECONDS = 0.2  # Refused requests are synced too, which renews this while the window lasts.


class RateLimit:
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


def _counter_of(api_key: str) -> str:
    return f"requests/{hash_secret(api_key)}"
