"""Each endpoint's replicas, and the requests that wait for one."""

import asyncio
import itertools
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Container
from contextlib import suppress

from gardu.protocol.access import CHECK_HEALTH, REPLICA, ReplicaState
from gardu.protocol.streams import Link
from gardu.units import format_bytes, format_seconds
from gardu_server.serving.gateway import errors
from gardu_server.serving.gateway.engines import Engine, Piece
from gardu_server.serving.gateway.errors import OpenAiError, ReplicaFailed
from gardu_server.serving.gateway.routing_table import Target

MAX_ANSWER_BYTES = 64 * 2**20  # That a client has not read yet.
_RECENT_SECONDS = 3  # Long enough for the controller to see even the shortest request.
_numbers = itertools.count(1)


class Call(ABC):
    """One try of one request."""

    def __init__(self, target: Target, tried: Container["Replica"], pinned_to: str = "") -> None:
        self.target, self.tried = target, tried
        self.pinned_to = pinned_to  # The attempt that has its client's state.
        self.replica: Replica | None = None
        self.sent_at = 0.0

    @abstractmethod
    async def send_to(self, replica: "Replica") -> None:
        """Raises only `ConnectionError`."""

    @abstractmethod
    def fail(self, error: Exception) -> None: ...


class ModelCall(Call):
    def __init__(
        self, target: Target, route: str, body: bytes, tried: Container["Replica"]
    ) -> None:
        super().__init__(target, tried)
        self._route, self._body = route, body
        self._inbox: deque[Piece | Exception] = deque()
        self._unread_bytes = 0
        self._arrived = asyncio.Event()

    async def send_to(self, replica: "Replica") -> None:
        await replica.engine.post(self._route, self._body, self._put)

    def fail(self, error: Exception) -> None:
        self._put(error)

    def _put(self, item: Piece | Exception) -> None:
        if isinstance(item, Piece):
            self._unread_bytes += len(item.data)
        if self._unread_bytes > MAX_ANSWER_BYTES:
            self._inbox.clear()
            item = too_large()
        self._inbox.append(item)
        self._arrived.set()

    async def next_piece(self) -> Piece:
        while not self._inbox:
            self._arrived.clear()
            await self._arrived.wait()
        if isinstance(item := self._inbox.popleft(), Exception):
            raise item
        self._unread_bytes -= len(item.data)
        return item


def too_large() -> OpenAiError:
    limit = format_bytes(MAX_ANSWER_BYTES)
    return OpenAiError(400, "answer_too_large", f"The answer passed {limit}. Ask for less at once.")


class Replica:
    def __init__(self, attempt_id: str, link: Link) -> None:
        self.attempt_id = attempt_id
        self.engine, self.states = Engine(link), link.open(REPLICA)
        self.calls: dict[Call, asyncio.Task[None]] = {}
        self.state = ReplicaState.PAUSED
        self.last_number = 0

    @property
    def is_open(self) -> bool:
        return self.state == ReplicaState.READY

    def pause_until_checked(self) -> None:
        async def ask() -> None:
            with suppress(ConnectionError):
                await self.states.write(CHECK_HEALTH)

        if self.is_open:
            self.state = ReplicaState.PAUSED
            self._asking = asyncio.create_task(ask())


class Pool:
    def __init__(self) -> None:
        self.replicas: dict[str, Replica] = {}  # By attempt.
        self.waiting: dict[Call, asyncio.TimerHandle] = {}  # In order.
        self._open_calls = 0
        self._call_seconds = 0.0
        self._counted_at = self._measured_at = time.monotonic()
        self._active_at = -float("inf")

    def has_other_than(self, tried: Container[Replica]) -> bool:
        return any(replica.is_open and replica not in tried for replica in self.replicas.values())

    def begin(self, call: Call) -> None:
        """If this returns, `end` must follow."""
        target = call.target
        if not self._send(call):  # Any that waits could not have taken this place.
            if not self.has_other_than(()) and (refusal := errors.no_replica_error(target)):
                raise refusal
            if len(self.waiting) >= target.spec.max_queued and not call.tried:
                message = f"{target.spec.max_queued} requests are waiting for this model already."
                raise OpenAiError(429, "queue_full", message, retry_seconds=1)
            loop = asyncio.get_running_loop()
            self.waiting[call] = loop.call_later(target.spec.queue_timeout, self._time_out, call)
        self._count(1)

    def end(self, call: Call) -> None:
        self._count(-1)
        self.cancel(call)

    def cancel(self, call: Call, cause: Exception | None = None) -> None:
        if cause:
            call.fail(cause)
        if timer := self.waiting.pop(call, None):
            timer.cancel()
        elif call.replica and (sending := call.replica.calls.pop(call, None)):
            sending.cancel()
            self._on_change(call.replica)

    async def follow(self, attempt_id: str, link: Link) -> None:
        """Send requests through the link whenever its agent says that the replica is ready."""
        if stale := self.replicas.get(attempt_id):
            self.remove(stale)
        self.replicas[attempt_id] = replica = Replica(attempt_id, link)
        try:
            with suppress(ConnectionError, ValueError):
                while states := await replica.states.read():
                    replica.state = ReplicaState(states[-1:])
                    self._on_change(replica)
        finally:
            self.remove(replica)
            self._send_waiting()  # Some may have waited for this one alone.

    def remove(self, replica: Replica) -> None:
        if self.replicas.get(replica.attempt_id) is replica:
            del self.replicas[replica.attempt_id]
        while replica.calls:
            call, sending = replica.calls.popitem()
            sending.cancel()
            call.fail(ReplicaFailed())
        replica.engine.close()
        replica.states.close()

    def take_load(self) -> float | None:
        """The mean of open requests since the last time, or None if there were none lately."""
        self._count(0)
        seconds, self._measured_at = self._counted_at - self._measured_at, self._counted_at
        load, self._call_seconds = self._call_seconds / max(seconds, 1e-6), 0
        return load if self._counted_at - self._active_at < _RECENT_SECONDS else None

    def _count(self, more: int) -> None:
        now = time.monotonic()
        self._call_seconds += self._open_calls * (now - self._counted_at)
        self._counted_at, self._open_calls = now, self._open_calls + more
        if more or self._open_calls:
            self._active_at = now

    def _send(self, call: Call) -> bool:
        most = call.target.spec.max_in_flight
        free = [r for r in self._choices(call) if len(r.calls) < most]
        if not free:
            return False
        replica = min(free, key=lambda r: (r in call.tried, len(r.calls), r.last_number))
        call.replica, call.sent_at, replica.last_number = replica, time.monotonic(), next(_numbers)
        replica.calls[call] = asyncio.create_task(self._post(replica, call))
        return True

    def _choices(self, call: Call) -> list[Replica]:
        """A client stays with its replica while that is paused, and while it is leaving."""
        pinned = self.replicas.get(call.pinned_to)
        if pinned and pinned not in call.tried:
            return [] if pinned.state == ReplicaState.PAUSED else [pinned]
        return [replica for replica in self.replicas.values() if replica.is_open]

    async def _post(self, replica: Replica, call: Call) -> None:
        try:
            await call.send_to(replica)
        except ConnectionError:
            replica.pause_until_checked()  # Or its empty queue would draw every new request.
            call.fail(ReplicaFailed())
        del replica.calls[call]
        self._on_change(replica)

    def _on_change(self, replica: Replica) -> None:
        if replica.state == ReplicaState.LEAVING and not replica.calls:
            self.remove(replica)
        self._send_waiting()

    def _send_waiting(self) -> None:
        has_room = True  # For a call that any replica may take.
        for call in list(self.waiting):
            if not (has_room or call.pinned_to):
                continue
            if self._send(call):
                self.waiting.pop(call).cancel()
            elif not call.pinned_to:
                has_room = False

    def _time_out(self, call: Call) -> None:
        target = call.target
        message = f"No replica was free within {format_seconds(target.spec.queue_timeout)}."
        if target.reason and not target.tariff:
            message += f" {target.reason.message}"
        self.cancel(call, OpenAiError(503, "queue_timeout", message, retry_seconds=5))
