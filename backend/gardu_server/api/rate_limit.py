"""Limits each key's requests. Redis keeps the counts, so that all APIs share them."""

import time
from contextlib import suppress

import redis
from limits import RateLimitItemPerSecond
from limits.storage import MemoryStorage, RedisStorage
from limits.strategies import FixedWindowRateLimiter

from gardu_server.core import bus
from gardu_server.core.errors import RateLimited
from gardu_server.core.ids import hash_secret
from gardu_server.core.settings import Settings

_REDIS_PAUSE_SECONDS = 5


class RateLimit:
    def __init__(self, settings: Settings) -> None:
        self._per_second = settings.rate_limit_per_second
        self._own = FixedWindowRateLimiter(MemoryStorage())
        self._shared, self._quiet_until = None, 0.0
        if settings.redis_url:
            pool = bus.connect(settings.redis_url).connection_pool
            storage = RedisStorage(settings.redis_url, pool, key_prefix="gardu:rate")
            self._shared = FixedWindowRateLimiter(storage)

    def count(self, secret: str) -> None:
        """Before the key is looked up, so that a flood costs the database nothing."""
        if self._per_second and not self._has_room(hash_secret(secret)):
            raise RateLimited(
                f"This key may make {self._per_second} requests a second. Wait, then try again."
            )

    def _has_room(self, key_hash: str) -> bool:
        limit = RateLimitItemPerSecond(self._per_second)
        if self._shared and time.monotonic() >= self._quiet_until:
            with suppress(redis.RedisError):
                return self._shared.hit(limit, key_hash)
            self._quiet_until = time.monotonic() + _REDIS_PAUSE_SECONDS
        return self._own.hit(limit, key_hash)  # While Redis is away, each API counts by itself.
