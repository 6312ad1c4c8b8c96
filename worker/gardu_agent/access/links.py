"""Keeps one link from an attempt's node to each API process, so that any of them can get in."""

import asyncio
from contextlib import suppress

import structlog
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from gardu.client.transport import Transport
from gardu.protocol.access import CONNECTED_HEADER, PEERS, PROCESS_HEADER
from gardu.protocol.streams import Link, Stream, StreamHandler

log = structlog.get_logger()

_LONGEST_REDIAL_SECONDS = 1
_ALREADY_LINKED = 409


class Links:
    def __init__(self, server: Transport, attempt_id: str, handler: StreamHandler) -> None:
        self._url = f"{server.websocket_url}/v1/agent/attempts/{attempt_id}/streams"
        self._authorization = {"Authorization": f"Bearer {server.api_key}"}
        self._handler = handler
        self._links: dict[str, Link] = {}  # By API process.
        self._peer_ids: set[str] = set()
        self._changed = asyncio.Event()
        self._has_warned = False

    async def keep(self) -> None:
        """They share one address, so it dials until the load balancer has shown it each."""
        async with asyncio.TaskGroup() as tasks:
            misses = 0
            while True:
                if self._links and self._peer_ids <= self._links.keys():
                    await self._changed.wait()
                    self._changed.clear()
                elif socket := await self._dial():
                    misses = 0
                    process_id = socket.response.headers[PROCESS_HEADER] if socket.response else ""
                    self._links[process_id] = self._link_over(socket)
                    tasks.create_task(self._serve(process_id, socket))
                else:
                    misses += 1
                    await asyncio.sleep(min(misses * 0.05, _LONGEST_REDIAL_SECONDS))

    async def flush(self) -> None:
        for link in list(self._links.values()):
            await link.flush()

    def _link_over(self, socket: ClientConnection) -> Link:
        return Link(socket.send, lambda: socket.recv(decode=False), self._handle)

    async def _dial(self) -> ClientConnection | None:
        headers = self._authorization | {CONNECTED_HEADER: " ".join(self._links)}
        try:
            socket = await connect(
                self._url,
                additional_headers=headers,
                max_size=None,
                compression=None,
                close_timeout=1,
            )
        except (OSError, WebSocketException) as error:
            status = error.response.status_code if isinstance(error, InvalidStatus) else None
            if status != _ALREADY_LINKED and not self._has_warned:
                self._has_warned = True
                log.warning("the way into a job is not open", url=self._url, error=repr(error))
            return None
        self._has_warned = False
        return socket

    async def _serve(self, process_id: str, socket: ClientConnection) -> None:
        try:
            with suppress(ConnectionError, WebSocketException):
                await self._links[process_id].run()
        finally:
            del self._links[process_id]
            self._changed.set()
            await socket.close()

    async def _handle(self, stream: Stream) -> None:
        if stream.target != PEERS:
            await self._handler(stream)
            return
        stream.accept()
        unread = b""
        while data := await stream.read():
            *lines, unread = (unread + data).split(b"\n")
            if lines:
                self._peer_ids = set(lines[-1].decode().split())
                self._changed.set()
