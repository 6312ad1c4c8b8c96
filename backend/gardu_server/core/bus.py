"""Wake-ups. They carry no data and may be lost: whoever waits also looks again on a timer."""

import asyncio
import secrets
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress

import redis
import structlog
from redis.backoff import NoBackoff
from redis.retry import Retry

from gardu_server.core import metrics

log = structlog.get_logger()

SCHEDULER = "scheduler"
METERING = "metering"
WATCHDOG = "watchdog"
RECONCILER = "reconciler"
ENDPOINTS = "endpoints"
WEBHOOKS = "webhooks"
MAIL = "mail"
TRANSFERS = "transfers"
GATEWAYS = "gateways"  # Their cached keys and endpoints are out of date.
_REDIS_PAUSE_SECONDS = 0.5


def job_topic(job_id: str) -> str:
    return f"job:{job_id}"


def node_topic(node_id: str) -> str:
    return f"node:{node_id}"


def connect(url: str) -> redis.Redis:
    """With short timeouts: Gardu is slower without Redis, but still correct."""
    return redis.Redis.from_url(
        url, socket_timeout=1, socket_connect_timeout=1, retry=Retry(NoBackoff(), 1)
    )


class Bus:
    """Wakes listeners in this process."""

    def __init__(self) -> None:
        self._listeners: dict[str, set[Callable[[], object]]] = {}
        self._lock = threading.Lock()

    def publish(self, topics: Collection[str]) -> None:
        self._deliver(topics)

    def close(self) -> None:
        pass

    @contextmanager
    def listen(self, topic: str, on_wake: Callable[[], object]) -> Iterator[None]:
        with self._lock:
            self._listeners.setdefault(topic, set()).add(on_wake)
        try:
            yield
        finally:
            with self._lock:
                self._listeners[topic].discard(on_wake)
                if not self._listeners[topic]:
                    del self._listeners[topic]

    @contextmanager
    def waiter(self, topic: str) -> Iterator[Callable[[float], Awaitable[None]]]:
        """Give a coroutine a way to sleep until the next wake-up, or for so many seconds."""
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        async def wait(timeout_seconds: float) -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_seconds):
                    await woken.wait()
            woken.clear()

        with self.listen(topic, lambda: loop.call_soon_threadsafe(woken.set)):
            yield wait

    def _deliver(self, topics: Collection[str] | None) -> None:
        """None is every topic."""
        with self._lock:
            for topic in self._listeners if topics is None else topics:
                for on_wake in self._listeners.get(topic, ()):
                    on_wake()


class RedisBus(Bus):
    """Also wakes listeners in other processes."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self._redis = connect(url)
        # Channels span a server's numbered databases, so two installations need the number.
        self._channel = f"gardu:wake:{self._redis.get_connection_kwargs().get('db', 0)}"
        self._origin = secrets.token_hex(8)
        self._skip_redis_until = 0.0
        self._closed = threading.Event()
        threading.Thread(target=self._relay, name="bus", daemon=True).start()

    def publish(self, topics: Collection[str]) -> None:
        self._deliver(topics)
        if time.monotonic() >= self._skip_redis_until:
            try:
                self._redis.publish(self._channel, " ".join([self._origin, *topics]))
            except redis.RedisError:
                self._skip_redis_until = time.monotonic() + _REDIS_PAUSE_SECONDS

    def close(self) -> None:
        self._closed.set()

    def _relay(self) -> None:
        warned = False
        while not self._closed.is_set():
            try:
                with self._redis.pubsub() as subscription:
                    subscription.subscribe(self._channel)
                    while not self._closed.is_set():
                        message = subscription.get_message(timeout=0.5)
                        if message and message["type"] == "subscribe":
                            warned = False
                            metrics.REDIS_UP.set(1)
                            self._deliver(None)  # Anything may have been missed until now.
                        elif message and message["type"] == "message":
                            origin, *topics = message["data"].decode().split()
                            if origin != self._origin:
                                self._deliver(topics)
            except redis.RedisError as error:
                if not warned:
                    log.warning("Redis is away; timers stand in for wake-ups", error=str(error))
                warned = True
                metrics.REDIS_UP.set(0)
                self._closed.wait(_REDIS_PAUSE_SECONDS)
