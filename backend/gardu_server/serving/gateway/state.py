"""A gateway's routing table and counts. One loop keeps them in step with the database."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from anyio import CapacityLimiter, to_thread

from gardu.protocol.streams import Link
from gardu_server.access.links import Links
from gardu_server.core import bus
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform
from gardu_server.serving import traffic
from gardu_server.serving.gateway import errors, journal, routing_table
from gardu_server.serving.gateway.pools import Pool
from gardu_server.serving.gateway.routing_table import RoutingTable
from gardu_server.serving.traffic import Batch

_PERIOD_SECONDS, _IDLE_PERIOD_SECONDS = 1, 5
_SHORTEST_GAP_SECONDS = 0.05  # So that no flood of wrong keys reaches the database.
_KEY_KEPT_SECONDS = 300
_REFRESH_TIMEOUT_SECONDS = 5
_RECOVER_EVERY_SECONDS = 60


class GatewayState:
    def __init__(self, platform: Platform, links: Links) -> None:
        self.id = links.process_id
        self.table = RoutingTable()
        self.pools = defaultdict[str, Pool](Pool)  # By endpoint.
        self.batch = Batch(1)
        self.journal = journal.Journal(platform, self.id)
        self.reserved_micro_idr = Counter[str]()  # For each organisation's requests in flight.
        self.key_used_at: dict[str, float] = {}  # By hash.
        self.open_by_key: set[tuple[str, object]] = set()  # A key's id, and one of its requests.
        self.is_closing = False
        self._platform, self._links = platform, links
        links.on_replica = self._serve_through
        self._unconfirmed: Batch | None = None
        self._changes = self._changes_read = 0
        self._recover_at = 0.0
        self._sync_wanted = asyncio.Event()
        self._next_refresh: asyncio.Future[bool] | None = None

    @property
    def is_stale(self) -> bool:
        """A key or an endpoint has changed since the routing table was read."""
        return self._changes != self._changes_read

    def unreported(self) -> list[Batch]:
        """What the routing table does not show yet."""
        return [self._unconfirmed, self.batch] if self._unconfirmed else [self.batch]

    def sync_soon(self) -> None:
        self._sync_wanted.set()

    async def refresh(self) -> bool:
        """Wait for a sync that begins after now. False if the database does not answer."""
        self._next_refresh = self._next_refresh or asyncio.get_running_loop().create_future()
        self.sync_soon()
        with suppress(TimeoutError):
            async with asyncio.timeout(_REFRESH_TIMEOUT_SECONDS):
                return await asyncio.shield(self._next_refresh)
        return False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        loop, ending = asyncio.get_running_loop(), asyncio.Event()
        self._thread = CapacityLimiter(1)

        def note_change() -> None:  # In the thread that made it, before that one answers.
            self._changes += 1
            loop.call_soon_threadsafe(self.sync_soon)

        with self._platform.bus.listen(bus.GATEWAYS, note_change):
            syncing = asyncio.create_task(self._sync_loop(ending))
            try:
                yield
            finally:
                ending.set()
                self.sync_soon()
                await syncing

    async def _serve_through(self, endpoint_id: str, attempt_id: str, link: Link) -> None:
        self.sync_soon()
        await self.pools[endpoint_id].follow(attempt_id, link)

    async def _sync_loop(self, ending: asyncio.Event) -> None:
        while not ending.is_set():
            await self._sync()
            await self._recover_if_due()
            await asyncio.sleep(_SHORTEST_GAP_SECONDS)
            is_idle = not (self.key_used_at or self.pools)
            with suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_PERIOD_SECONDS if is_idle else _PERIOD_SECONDS):
                    await self._sync_wanted.wait()
        for _ in self.unreported():
            await self._sync()
        self.journal.close()
        if not any(batch.by_buyer for batch in self.unreported()):  # Or the journal needs its row.
            with suppress_and_log("gateway"), self._platform.write() as tx:
                traffic.leave(tx, self.id)

    async def _recover_if_due(self) -> None:
        if time.monotonic() >= self._recover_at:
            self._recover_at = time.monotonic() + _RECOVER_EVERY_SECONDS
            await to_thread.run_sync(journal.recover, self._platform, limiter=self._thread)

    async def _sync(self) -> None:
        self._sync_wanted.clear()
        refresh, self._next_refresh, changes = self._next_refresh, None, self._changes
        if self._unconfirmed is None:
            self._unconfirmed, self.batch = self.batch, Batch(self.batch.number + 1)
        batch, loads, used_at = self._unconfirmed, self._take_loads(), dict(self.key_used_at)
        attempt_ids = [id_ for pool in self.pools.values() for id_ in pool.replicas]

        def report_and_read() -> RoutingTable | None:
            with suppress_and_log("gateway"):
                with self._platform.write() as tx:
                    traffic.report(tx, self.id, batch, loads)
                with self._platform.read() as tx:
                    return routing_table.read(tx, used_at, attempt_ids)
            return None

        if found := await to_thread.run_sync(report_and_read, limiter=self._thread):
            self._unconfirmed = None
            if batch.by_buyer:
                self.journal.keep_only(self.batch)
            self._apply(found)
        self._changes_read = changes
        self._forget_keys(used_at, is_awaited=refresh is not None)
        self._fail_unservable_calls()
        if refresh:
            refresh.set_result(found is not None)

    def _take_loads(self) -> dict[str, float]:
        loads = {}
        for endpoint_id, pool in list(self.pools.items()):
            load = pool.take_load()
            if load is not None:
                loads[endpoint_id] = round(load, 3)
            elif not pool.replicas:
                del self.pools[endpoint_id]
        return loads

    def _apply(self, found: RoutingTable) -> None:
        self.table = found
        self._links.set_peers(found.gateway_ids)
        for pool in self.pools.values():
            for attempt_id in pool.replicas.keys() & found.ended_attempt_ids:
                pool.remove(pool.replicas[attempt_id])  # A lost node closes nothing.

    def _forget_keys(self, used_at: dict[str, float], is_awaited: bool) -> None:
        """A request may have waited for this sync, however slow, to learn of its key."""
        oldest = time.monotonic() - _KEY_KEPT_SECONDS
        busy = {key_id for key_id, _ in self.open_by_key}
        for key_hash, at in used_at.items():
            holder = self.table.holders.get(key_hash)
            is_needed = holder and (is_awaited or at > oldest or holder.caller.actor in busy)
            if not is_needed and self.key_used_at[key_hash] == at:
                del self.key_used_at[key_hash]
                self.table.holders.pop(key_hash, None)

    def _fail_unservable_calls(self) -> None:
        """Fail the calls that wait for a replica which will not come."""
        pools = [pool for pool in self.pools.values() if pool.waiting]
        tables = [self.table.shared, *self.table.own.values()] if pools else []
        now = {(t.endpoint_id, t.tariff is None): t for table in tables for t in table.values()}
        for pool in pools:
            for call in list(pool.waiting):
                target = now.get((call.target.endpoint_id, call.target.tariff is None))
                if self.is_closing:
                    pool.cancel(call, errors.restarting())
                elif target is None:
                    message = "The model is gone, or the key is."
                    pool.cancel(call, errors.OpenAiError(404, "model_not_found", message))
                elif not pool.has_other_than(()) and (refusal := errors.no_replica_error(target)):
                    pool.cancel(call, refusal)
                else:
                    call.target = target
