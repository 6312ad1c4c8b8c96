"""Each endpoint's tunnels to its replicas, and the requests that wait for one."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Container

from gardu.protocol.tunnel import Frame, Kind
from gardu.units import format_bytes, format_seconds
from gardu_server.serving.gateway import errors
from gardu_server.serving.gateway.errors import OpenAiError, ReplicaFailed
from gardu_server.serving.gateway.routing_table import Target

MAX_ANSWER_BYTES = 64 * 2**20  # That a client has not read yet.
_RECENT_SECONDS = 3  # Long enough for the controller to see even the shortest request.
_numbers = itertools.count(1)


class Call:
    """One try of one request."""

    def __init__(self, target: Target, route: int, body: bytes, tried: Container["Tunnel"]) -> None:
        self.target, self.tried = target, tried
        self.request = Frame(Kind.REQUEST, next(_numbers), route, body)
        self.tunnel: Tunnel | None = None
        self.sent_at = 0.0
        self._inbox: deque[Frame | Exception] = deque()
        self._unread_bytes = 0
        self._arrived = asyncio.Event()

    def put(self, item: Frame | Exception) -> None:
        if isinstance(item, Frame):
            self._unread_bytes += len(item.data)
        if self._unread_bytes > MAX_ANSWER_BYTES:
            self._inbox.clear()
            item = too_large()
        self._inbox.append(item)
        self._arrived.set()

    async def next_piece(self) -> Frame:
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


class Tunnel:
    def __init__(self, attempt_id: str) -> None:
        self.attempt_id = attempt_id
        self.outbox = asyncio.Queue[Frame | None]()  # None closes it.
        self.calls: dict[int, Call] = {}
        self.is_open = False
        self.last_number = 0


class Pool:
    def __init__(self) -> None:
        self.tunnels: dict[str, Tunnel] = {}  # By attempt.
        self.waiting: dict[Call, asyncio.TimerHandle] = {}  # In order.
        self._open_calls = 0
        self._call_seconds = 0.0
        self._counted_at = self._measured_at = time.monotonic()
        self._active_at = -float("inf")

    def has_other_than(self, tried: Container[Tunnel]) -> bool:
        return any(tunnel.is_open and tunnel not in tried for tunnel in self.tunnels.values())

    def begin(self, call: Call) -> None:
        """If this returns, `end` must follow."""
        target = call.target
        if self.waiting or not self._send(call):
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
            call.put(cause)
        if timer := self.waiting.pop(call, None):
            timer.cancel()
        elif call.tunnel and call.tunnel.calls.pop(call.request.number, None):
            call.tunnel.outbox.put_nowait(Frame(Kind.CANCEL, call.request.number))
            self._send_waiting()

    def add(self, tunnel: Tunnel) -> None:
        if stale := self.tunnels.get(tunnel.attempt_id):
            self.remove(stale)
        self.tunnels[tunnel.attempt_id] = tunnel

    def remove(self, tunnel: Tunnel) -> None:
        if self.tunnels.get(tunnel.attempt_id) is tunnel:
            del self.tunnels[tunnel.attempt_id]
        tunnel.outbox.put_nowait(None)
        while tunnel.calls:
            tunnel.calls.popitem()[1].put(ReplicaFailed())

    def on_frame(self, tunnel: Tunnel, frame: Frame) -> None:
        if frame.kind == Kind.PIECE:
            if call := tunnel.calls.get(frame.number):
                call.put(frame)
            return
        if frame.kind in (Kind.LAST_PIECE, Kind.BROKEN):
            if call := tunnel.calls.pop(frame.number, None):
                call.put(frame if frame.kind == Kind.LAST_PIECE else ReplicaFailed())
        else:
            tunnel.is_open = frame.kind == Kind.READY
            if frame.kind == Kind.LEAVING:
                tunnel.outbox.put_nowait(Frame(Kind.QUIET))
        self._send_waiting()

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
        free = [t for t in self.tunnels.values() if t.is_open and len(t.calls) < most]
        if not free:
            return False
        tunnel = min(free, key=lambda t: (t in call.tried, len(t.calls), t.last_number))
        call.tunnel, call.sent_at, tunnel.last_number = tunnel, time.monotonic(), next(_numbers)
        tunnel.calls[call.request.number] = call
        tunnel.outbox.put_nowait(call.request)
        return True

    def _send_waiting(self) -> None:
        while self.waiting and self._send(call := next(iter(self.waiting))):
            self.waiting.pop(call).cancel()

    def _time_out(self, call: Call) -> None:
        target = call.target
        message = f"No replica was free within {format_seconds(target.spec.queue_timeout)}."
        if target.reason and not target.tariff:
            message += f" {target.reason.message}"
        self.cancel(call, OpenAiError(503, "queue_timeout", message, retry_seconds=5))
