"""Watches a replica's health, and serves each gateway over a tunnel that it dials itself."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import aiohttp
import structlog
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from gardu.messages import Message
from gardu.protocol.agent import Failure, Service
from gardu.protocol.tunnel import CONNECTED_HEADER, PIECE_BYTES, ROUTES, Frame, Kind, unpack
from gardu_agent.network.engine_client import EngineClient

log = structlog.get_logger()

_PROBE_SECONDS, _EAGER_PROBE_SECONDS = 3, 0.1
_UNHEALTHY_SECONDS = 60
_UNREACHED_SECONDS = 120
_LONGEST_REDIAL_SECONDS = 1


class Relay:
    def __init__(
        self,
        service: Service,
        engine: EngineClient,
        url: str,
        credential: str,
        on_change: Callable[[], None],
    ) -> None:
        self._service, self._engine, self._url, self._on_change = service, engine, url, on_change
        self._authorization = {"Authorization": f"Bearer {credential}"}
        self._tunnels: dict[str, ClientConnection] = {}  # By gateway.
        self._peers: set[str] = set()
        self._state = Kind.PAUSED
        self._alive_at = time.monotonic()
        self._dial_error = ""
        self._probe_now, self._changed = asyncio.Event(), asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def is_serving(self) -> bool:
        return bool(self._tunnels) and self._state != Kind.PAUSED

    async def serve(self, fail: Callable[[Failure], None]) -> None:
        """Until it is cancelled."""
        self._track(asyncio.create_task(self._dial_every_gateway()))
        try:
            fail(await self._watch_health())
            await asyncio.Future()
        finally:
            self._state = Kind.PAUSED
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self._engine.close()

    def leave(self) -> None:
        """Finish the requests in flight, and take no more."""
        self._track(asyncio.create_task(self._enter(Kind.LEAVING)))

    async def drain(self) -> None:
        await self._enter(Kind.LEAVING)
        while self._tunnels:
            await asyncio.sleep(0.02)

    def _track(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _watch_health(self) -> Failure:
        path, was_healthy, unhealthy_at = self._service.health_path, False, time.monotonic()
        while True:
            self._probe_now.clear()
            is_healthy = await self._engine.is_healthy(path)
            if is_healthy:
                was_healthy, self._alive_at = True, time.monotonic()
            else:
                unhealthy_at = time.monotonic()
            is_unreached = not self._peers and self._state == Kind.READY
            if is_unreached and time.monotonic() - unhealthy_at > _UNREACHED_SECONDS:
                log.warning("no tunnel could be opened", url=self._url, error=self._dial_error)
                message = Message("agent.gateway_unreachable")
                return Failure(code="node_error", message=message, platform_fault=True)
            await self._enter(Kind.READY if is_healthy else Kind.PAUSED)
            limit_seconds = _UNHEALTHY_SECONDS if was_healthy else self._service.startup_seconds
            if time.monotonic() - self._alive_at > limit_seconds:
                message = Message("agent.engine_not_started", path=path, limit=limit_seconds)
                if was_healthy:
                    message = Message("agent.engine_unhealthy", path=path, limit=limit_seconds)
                return Failure(code="unhealthy", message=message)
            with suppress(TimeoutError):
                async with asyncio.timeout(_PROBE_SECONDS if is_healthy else _EAGER_PROBE_SECONDS):
                    await self._probe_now.wait()

    async def _enter(self, state: Kind) -> None:
        if self._state not in (state, Kind.LEAVING):
            self._state = state
            self._changed.set()
            self._on_change()
            for socket in list(self._tunnels.values()):
                with suppress(WebSocketException):
                    await socket.send(Frame(self._state).pack())

    async def _dial_every_gateway(self) -> None:
        """They share one address, so it dials until the load balancer has shown it each."""
        misses = 0
        while self._state != Kind.LEAVING:
            if self._state == Kind.READY and (not self._tunnels or self._peers - {*self._tunnels}):
                misses = 0 if await self._dial() else misses + 1
                await asyncio.sleep(min(misses * 0.05, _LONGEST_REDIAL_SECONDS))
            else:
                await self._changed.wait()
                self._changed.clear()

    async def _dial(self) -> bool:
        headers = self._authorization | {CONNECTED_HEADER: " ".join(self._tunnels)}
        try:
            socket = await connect(
                self._url, additional_headers=headers, max_size=None, compression=None
            )
            try:
                peers = (await asyncio.wait_for(_receive(socket), 10)).data.decode().split()
            except BaseException:
                socket.transport.abort()
                raise
        except (OSError, WebSocketException) as error:
            self._dial_error = repr(error)
            return False
        self._peers, self._tunnels[peers[0]] = set(peers), socket
        self._track(asyncio.create_task(self._serve_gateway(peers[0], socket)))
        return True

    async def _serve_gateway(self, gateway_id: str, socket: ClientConnection) -> None:
        answers: dict[int, asyncio.Task[None]] = {}
        try:
            await socket.send(Frame(self._state).pack())
            self._on_change()
            while True:
                frame = await _receive(socket)
                if frame.kind == Kind.REQUEST:
                    answers[frame.number] = asyncio.create_task(
                        self._answer(socket, frame, answers)
                    )
                elif frame.kind == Kind.CANCEL and frame.number in answers:
                    answers.pop(frame.number).cancel()
                elif frame.kind == Kind.PEERS:
                    self._peers = set(frame.data.decode().split())
                    self._changed.set()
                elif frame.kind == Kind.QUIET:
                    self._track(asyncio.create_task(_close_when_done(socket, answers)))
        except WebSocketException:
            pass
        finally:
            for answer in answers.values():
                answer.cancel()
            socket.transport.abort()
            del self._tunnels[gateway_id]
            self._changed.set()
            self._on_change()

    async def _answer(
        self, socket: ClientConnection, request: Frame, answers: dict[int, asyncio.Task[None]]
    ) -> None:
        try:
            with suppress(WebSocketException):
                try:
                    await self._forward(socket, request)
                except (OSError, aiohttp.ClientError):
                    # First, or its empty queue would draw every new request.
                    await self._enter(Kind.PAUSED)
                    self._probe_now.set()
                    await socket.send(Frame(Kind.BROKEN, request.number).pack())
        finally:
            answers.pop(request.number, None)

    async def _forward(self, socket: ClientConnection, request: Frame) -> None:
        """Leaving early closes the connection, which is how an engine learns to stop."""
        async with await self._engine.post(ROUTES[request.detail], request.data) as answer:
            kind = Kind.PIECE
            while kind == Kind.PIECE:
                data = await answer.content.read(PIECE_BYTES)
                kind = Kind.LAST_PIECE if answer.content.at_eof() else Kind.PIECE
                await socket.send(Frame(kind, request.number, answer.status, data).pack())
                if answer.status == 200:  # One that is too busy for its health check is alive.
                    self._alive_at = time.monotonic()


async def _receive(socket: ClientConnection) -> Frame:
    return unpack(await socket.recv(decode=False))


async def _close_when_done(
    socket: ClientConnection, answers: dict[int, asyncio.Task[None]]
) -> None:
    while answers:
        await asyncio.wait(answers.values())
    await socket.close()
