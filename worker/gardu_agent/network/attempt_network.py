"""An attempt's private network on this node: each set-up command's in turn, and then the job's."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import structlog

from gardu.messages import Message
from gardu.protocol.agent import GangNetwork, OutboundPolicy, Peer
from gardu_agent.errors import NodeError
from gardu_agent.network import gang
from gardu_agent.network.namespace import Namespace
from gardu_agent.network.private import PrivateNetwork

log = structlog.get_logger()

_RESOLVE_SECONDS = 30  # How often the allowed host names are looked up again.
_RETRY_SECONDS = 1
_SLIRP_POLL_SECONDS = 1


class AttemptNetwork:
    def __init__(self, policy: OutboundPolicy) -> None:
        self.has_joined_gang = False
        self._policy = policy
        # An adopted attempt begins with the policy that it was started with, which may be stale.
        self._is_policy_current = asyncio.Event()
        self._policy_changed = asyncio.Event()
        self._current: PrivateNetwork | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._earlier_bytes = 0

    @property
    def namespace(self) -> Namespace | None:
        return self._current.namespace if self._current else None

    @property
    def outbound_bytes(self) -> int:
        return self._earlier_bytes + (self._current.outbound_bytes if self._current else 0)

    async def connect(
        self,
        pid: int,
        rank: int,
        gang_network: GangNetwork | None,
        start_fifo: Path,
        charge: Callable[[int], None],
    ) -> None:
        """`pid` is process 1 of a command that has yet to start. `charge` gets slirp4netns's."""
        try:
            self._current = network = await asyncio.to_thread(
                PrivateNetwork, pid, rank, gang_network, start_fifo
            )
            if slirp_pid := await asyncio.to_thread(network.connect, self._policy):
                await asyncio.to_thread(charge, slirp_pid)
        except OSError as error:
            cause = error.strerror or str(error)
            raise NodeError(Message("agent.network_failed", cause=cause)) from None
        self.has_joined_gang = gang_network is not None
        self._look_after(network, charge)

    async def adopt(
        self, pid: int, rank: int, gang_network: GangNetwork | None, start_fifo: Path
    ) -> None:
        """That of a command which an earlier agent started."""
        with suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
            self._current = await asyncio.to_thread(
                PrivateNetwork, pid, rank, gang_network, start_fifo
            )
            self._policy_changed.set()
            self._look_after(self._current, None)

    def set_policy(self, policy: OutboundPolicy) -> None:
        """As the server has just sent it."""
        self._is_policy_current.set()
        if policy != self._policy:
            self._policy = policy
            self._policy_changed.set()

    async def await_peers(
        self, rank: int, latest: Callable[[], GangNetwork | None], give_up: Callable[[], bool]
    ) -> None:
        """Or a firewall between the nodes would leave the job hanging, on the meter."""
        gang_network, namespace = latest(), self.namespace
        if gang_network is None or namespace is None:
            return
        for other, peer in enumerate(gang_network.peers):

            def latest_peer(other: int = other) -> Peer:
                return (latest() or gang_network).peers[other]

            if other == rank or await gang.reaches(namespace, other, latest_peer, give_up):
                continue
            if not give_up():
                where = {"rank": other, "address": peer.address, "port": gang.VXLAN_PORT}
                raise NodeError(Message("agent.peer_unreachable", **where))

    async def close(self) -> None:
        while self._tasks:
            self._tasks.pop().cancel()
        if self._current:
            self._earlier_bytes = self.outbound_bytes
            network, self._current = self._current, None
            await asyncio.to_thread(network.close)

    def _look_after(self, network: PrivateNetwork, charge: Callable[[int], None] | None) -> None:
        self._tasks.append(asyncio.create_task(self._follow_policy(network)))
        self._tasks.append(asyncio.create_task(_keep_connected(network, charge)))

    async def _follow_policy(self, network: PrivateNetwork) -> None:
        await self._is_policy_current.wait()
        pause_seconds = _RESOLVE_SECONDS
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(pause_seconds):
                    await self._policy_changed.wait()
            self._policy_changed.clear()
            try:
                await asyncio.to_thread(network.follow, self._policy)
                pause_seconds = _RESOLVE_SECONDS
            except OSError as error:
                log.warning("a job's outbound rules were not updated", error=str(error))
                pause_seconds = _RETRY_SECONDS


async def _keep_connected(network: PrivateNetwork, charge: Callable[[int], None] | None) -> None:
    """Or a job whose slirp4netns has died would reach nothing for the rest of its paid time."""
    while True:
        await asyncio.sleep(_SLIRP_POLL_SECONDS)
        try:
            if slirp_pid := await asyncio.to_thread(network.keep_connected):
                log.warning("a job's slirp4netns had ended, and was started again")
                if charge:
                    await asyncio.to_thread(charge, slirp_pid)
        except OSError as error:
            log.warning("a job's slirp4netns cannot be started again", error=str(error))
