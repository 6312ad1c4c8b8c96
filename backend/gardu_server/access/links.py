"""The links that agents have dialled to this API process, one for each node of an attempt."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from typing import Any, NamedTuple

from gardu.protocol.access import PEERS
from gardu.protocol.splicing import until_first_ends
from gardu.protocol.streams import Link
from gardu_server.core.ids import new_id


class NodeKey(NamedTuple):
    attempt_id: str
    node_rank: int


# Called with an endpoint's id, an attempt's id and the link, and cancelled when that ends.
ReplicaHandler = Callable[[str, str, Link], Coroutine[Any, Any, None]]


class Links:
    def __init__(self) -> None:
        self.process_id = new_id("gw")
        self.on_replica: ReplicaHandler | None = None
        self._peer_ids = {self.process_id}
        self._links: dict[NodeKey, Link] = {}
        self._arrived, self._peers_changed = asyncio.Event(), asyncio.Event()

    def get(self, key: NodeKey) -> Link | None:
        return self._links.get(key)

    async def wait_for(self, key: NodeKey) -> Link:
        while key not in self._links:
            await self._arrived.wait()
        return self._links[key]

    def set_peers(self, process_ids: set[str]) -> None:
        """Agents dial until they have reached each of these."""
        if self._peer_ids != process_ids | {self.process_id}:
            self._peer_ids = process_ids | {self.process_id}
            self._peers_changed.set()
            self._peers_changed = asyncio.Event()

    async def hold(self, key: NodeKey, link: Link, endpoint_id: str | None) -> None:
        """Until the link ends."""
        if stale := self._links.get(key):
            stale.close()
        self._links[key] = link
        self._arrived.set()
        self._arrived = asyncio.Event()
        works = [link.run(), self._tell_of_peers(link)]
        if endpoint_id:
            works.append(self._serve_replica(endpoint_id, key.attempt_id, link))
        try:
            await until_first_ends(*works)
        finally:
            if self._links.get(key) is link:
                del self._links[key]

    async def _tell_of_peers(self, link: Link) -> None:
        with suppress(ConnectionError), closing(link.open(PEERS)) as stream:
            while True:
                changed = self._peers_changed
                await stream.write(f"{' '.join(sorted(self._peer_ids))}\n".encode())
                await changed.wait()

    async def _serve_replica(self, endpoint_id: str, attempt_id: str, link: Link) -> None:
        if self.on_replica:
            await self.on_replica(endpoint_id, attempt_id, link)
        await link.closed.wait()  # People may be in a replica that takes no more requests.
