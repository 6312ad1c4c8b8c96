"""Limits each key's requests. Redis keeps the counts, so that all APIs share them."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import redis
from anyio import to_thread
from limits.storage import MemoryStorage, RedisStorage
from starlette.types import Receive, Scope, Send

from gardu_server.core import bus
from gardu_server.core.errors import RateLimited
from gardu_server.core.ids import hash_secret
from gardu_server.core.settings import Settings
from gardu_server.http import problems
from gardu_server.serving.gateway.app import PREFIX
from gardu_server.serving.gateway.errors import OpenAiError
from gardu_server.serving.gateway.proxy import respond

_REDIS_PAUSE_SECONDS = 5
_SHARING_GAP_SECONDS = 0.05
_OVER_SECONDS = 0.2  # Refused requests are shared too, which renews this while the window lasts.
_VERDICT = "is_over_the_rate"


def secret_of(scope: Scope) -> str:
    """Empty if there is none."""
    header: bytes = dict(scope["headers"]).get(b"authorization", b"")
    return header.decode("latin-1").partition(" ")[2].strip()


async def refuse(error: RateLimited, scope: Scope, receive: Receive, send: Send) -> None:
    """In the shape that the route's own errors have."""
    if scope["type"] == "http" and scope["path"].startswith(f"{PREFIX}/"):
        said = OpenAiError(429, "rate_limit_exceeded", error.detail, retry_seconds=1)
        await respond(send, said.status, said.body(), said.headers)
    else:
        await problems.of_refusal(error)(scope, receive, send)


class RateLimit:
    def __init__(self, settings: Settings) -> None:
        self._per_second = settings.rate_limit_per_second
        self._own = MemoryStorage()
        self._shared, self._quiet_until = None, 0.0
        self._unshared = Counter[str]()
        self._over_until_s: dict[str, float] = {}  # As Redis last said.
        self._sharing: asyncio.Task[None] | None = None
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
            raise self._refusal()

    def count_without_waiting(self, secret: str) -> None:
        """For the event loop. Redis is told afterwards, so other APIs' counts come late."""
        if not (self._per_second and secret):
            return
        counter = _counter_of(hash_secret(secret))
        if self._shared:
            self._unshared[counter] += 1
            if self._sharing is None or self._sharing.done():
                self._sharing = asyncio.create_task(self._keep_sharing())
        is_over_here = self._own.incr(counter, 1) > self._per_second
        if is_over_here or time.monotonic() < self._over_until_s.get(counter, 0):
            raise self._refusal()

    async def _keep_sharing(self) -> None:
        while self._unshared:
            counts, self._unshared = self._unshared, Counter()
            full, now_s = await to_thread.run_sync(self._share, counts), time.monotonic()
            still = {counter: at_s for counter, at_s in self._over_until_s.items() if at_s > now_s}
            self._over_until_s = still | dict.fromkeys(full, now_s + _OVER_SECONDS)
            await asyncio.sleep(_SHARING_GAP_SECONDS)

    def _share(self, counts: Counter[str]) -> list[str]:
        """Returns the counters that are full."""
        full = []
        if self._shared and time.monotonic() >= self._quiet_until:
            try:
                for counter, requests in counts.items():
                    if self._shared.incr(counter, 1, requests) >= self._per_second:
                        full.append(counter)
            except redis.RedisError:
                self._quiet_until = time.monotonic() + _REDIS_PAUSE_SECONDS
        return full

    def _refusal(self) -> RateLimited:
        return RateLimited(
            f"This key may make {self._per_second} requests a second. Wait, then try again."
        )

    def _verdicts(self, key_hash: str, requests: int) -> list[bool]:
        counted = self._add(_counter_of(key_hash), requests)
        return [number >= self._per_second for number in range(counted - requests, counted)]

    def _add(self, counter: str, requests: int) -> int:
        """A window of a second begins with its first request."""
        if self._shared and time.monotonic() >= self._quiet_until:
            with suppress(redis.RedisError):
                return self._shared.incr(counter, 1, requests)
            self._quiet_until = time.monotonic() + _REDIS_PAUSE_SECONDS
        return self._own.incr(counter, 1, requests)  # While Redis is away, each API counts alone.


def _counter_of(key_hash: str) -> str:
    return f"requests/{key_hash}"
