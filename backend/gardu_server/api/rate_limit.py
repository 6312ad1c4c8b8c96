"""Limits each key's requests. Redis keeps the counts, so that all APIs share them."""

import time
from collections.abc import Sequence
from contextlib import suppress

import redis
from limits.storage import MemoryStorage, RedisStorage
from starlette.types import Scope

from gardu_server.core import bus
from gardu_server.core.errors import RateLimited
from gardu_server.core.ids import hash_secret
from gardu_server.core.settings import Settings

_REDIS_PAUSE_SECONDS = 5
_VERDICT = "is_over_the_rate"


class RateLimit:
    def __init__(self, settings: Settings) -> None:
        self._per_second = settings.rate_limit_per_second
        self._own = MemoryStorage()
        self._shared, self._quiet_until = None, 0.0
        if settings.redis_url:
            pool = bus.connect(settings.redis_url).connection_pool
            self._shared = RedisStorage(settings.redis_url, pool, key_prefix="gardu:rate")

    def count(self, secret: str, requests: Sequence[Scope]) -> None:
        """Before the key is looked up, so that a flood costs the database nothing.

        Each request counts once, and keeps its verdict however often it is asked about.
        """
        if new := [scope for scope in requests if self._per_second and _VERDICT not in scope]:
            for scope, is_over in zip(
                new, self._verdicts(hash_secret(secret), len(new)), strict=True
            ):
                scope[_VERDICT] = is_over
        if any(scope.get(_VERDICT) for scope in requests):
            raise RateLimited(
                f"This key may make {self._per_second} requests a second. Wait, then try again."
            )

    def _verdicts(self, key_hash: str, requests: int) -> list[bool]:
        counted = self._add(f"requests/{key_hash}", requests)
        return [number >= self._per_second for number in range(counted - requests, counted)]

    def _add(self, counter: str, requests: int) -> int:
        """A window of a second begins with its first request."""
        if self._shared and time.monotonic() >= self._quiet_until:
            with suppress(redis.RedisError):
                return self._shared.incr(counter, 1, requests)
            self._quiet_until = time.monotonic() + _REDIS_PAUSE_SECONDS
        return self._own.incr(counter, 1, requests)  # While Redis is away, each API counts alone.
