"""A replica's engine: watches its health, tells each gateway of it, and lets their requests in."""

import asyncio
import socket
import time
from contextlib import closing, suppress

import h11

from gardu.messages import Message
from gardu.protocol.access import ReplicaState
from gardu.protocol.agent import SOCKET_NAME, Failure, Service
from gardu.protocol.splicing import SocketChannel, carry, until_first_ends
from gardu.protocol.streams import Stream
from gardu_agent.context import AttemptContext

_PROBE_SECONDS, _EAGER_PROBE_SECONDS = 3, 0.1
_PROBE_TIMEOUT_SECONDS = 10
_UNHEALTHY_SECONDS = 60
_UNREACHED_SECONDS = 120


class _TimedChannel(SocketChannel):
    """An engine that is too busy for its health check is alive for as long as it answers."""

    def __init__(self, connected: socket.socket, engine: "Engine") -> None:
        super().__init__(connected)
        self._engine = engine

    async def read(self) -> bytes:
        if data := await super().read():
            self._engine.alive_at = time.monotonic()
        return data


class Engine:
    def __init__(self, context: AttemptContext, service: Service) -> None:
        self.alive_at = time.monotonic()
        self._context, self._service = context, service
        self._state = ReplicaState.PAUSED
        self._gateways: set[asyncio.Event] = set()  # Setting one tells that gateway the state.
        self._asking: set[asyncio.Event] = set()  # Those that wait for the next health check.
        self._was_reached = False
        self._probe_now = asyncio.Event()

    @property
    def is_serving(self) -> bool:
        return bool(self._gateways) and self._state != ReplicaState.PAUSED

    def leave(self) -> None:
        """Finish the requests in flight, and take no more."""
        self._enter(ReplicaState.LEAVING)

    async def drain(self) -> None:
        self.leave()
        while self._gateways:
            await asyncio.sleep(0.02)

    async def carry(self, stream: Stream) -> None:
        await carry(stream, _TimedChannel(await self._connect(), self))

    async def report_to(self, stream: Stream) -> None:
        """Until the gateway closes the stream."""
        is_due = asyncio.Event()

        async def tell() -> None:
            while True:
                is_due.clear()
                await stream.write(self._state.value)
                await is_due.wait()

        async def listen() -> None:
            while await stream.read():
                self._asking.add(is_due)
                self._probe_now.set()

        stream.accept()
        self._gateways.add(is_due)
        self._was_reached = True
        self._context.on_change()
        try:
            await until_first_ends(tell(), listen())
        finally:
            self._gateways.remove(is_due)
            self._context.on_change()

    async def watch_health(self) -> Failure:
        path, was_healthy = self._service.health_path, False
        self.alive_at = unhealthy_at = time.monotonic()
        while True:
            self._probe_now.clear()
            asking, self._asking = self._asking, set()
            status = await self._probe(path)
            is_healthy = status == 200
            if is_healthy:
                was_healthy, self.alive_at = True, time.monotonic()
            else:
                unhealthy_at = time.monotonic()
            if not self._was_reached and time.monotonic() - unhealthy_at > _UNREACHED_SECONDS:
                message = Message("agent.gateway_unreachable")
                return Failure(code="node_error", message=message, platform_fault=True)
            self._enter(ReplicaState.READY if is_healthy else ReplicaState.PAUSED)
            for is_due in asking:
                is_due.set()
            limit_seconds = _UNHEALTHY_SECONDS if was_healthy else self._service.startup_seconds
            if time.monotonic() - self.alive_at > limit_seconds:
                message = self._why_not_started(status)
                if was_healthy:
                    message = Message("agent.engine_unhealthy", path=path, limit=limit_seconds)
                return Failure(code="unhealthy", message=message)
            with suppress(TimeoutError):
                async with asyncio.timeout(_PROBE_SECONDS if is_healthy else _EAGER_PROBE_SECONDS):
                    await self._probe_now.wait()

    def _why_not_started(self, status: int | None) -> Message:
        path, limit = self._service.health_path, self._service.startup_seconds
        if self._service.has_port and status is None:
            return Message("agent.never_listened", port=str(self._port()), limit=limit)
        if self._service.has_port and status and status < 500:
            return Message("agent.health_path_refused", path=path, status=status, limit=limit)
        return Message("agent.engine_not_started", path=path, limit=limit)

    def _port(self) -> int:
        return int(self._context.workspace.port_file.read_text())

    def _enter(self, state: ReplicaState) -> None:
        if self._state not in (state, ReplicaState.LEAVING):
            self._state = state
            self._context.on_change()
            for is_due in self._gateways:
                is_due.set()

    async def _connect(self) -> socket.socket:
        if self._service.has_port:
            return await self._context.ports.connect(self._port())
        return await self._context.ports.connect_socket(SOCKET_NAME)

    async def _probe(self, path: str) -> int | None:
        """The status of its answer: 0 if it gave none, and None if nothing listens."""
        status = None
        http, headers = h11.Connection(h11.CLIENT), [("Host", "127.0.0.1"), ("Connection", "close")]
        with suppress(OSError, h11.ProtocolError):
            request = http.send(h11.Request(method="GET", target=path, headers=headers))
            async with asyncio.timeout(_PROBE_TIMEOUT_SECONDS):
                with closing(SocketChannel(await self._connect())) as engine:
                    status = 0
                    await engine.write(request + http.send(h11.EndOfMessage()))
                    status = await _status_of(http, engine)
                    engine.write_eof()
        return status


async def _status_of(http: h11.Connection, engine: SocketChannel) -> int:
    """It reads the whole answer, or the engine would log a broken pipe."""
    status = 0
    while not isinstance(event := http.next_event(), h11.EndOfMessage | h11.ConnectionClosed):
        if event is h11.NEED_DATA:
            await asyncio.sleep(0)  # An endless answer must not hold up the agent.
            http.receive_data(await engine.read())
        elif isinstance(event, h11.Response):
            status = event.status_code
    return status
