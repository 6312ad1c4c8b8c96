"""Notices lost nodes and missed deadlines.

It runs in the API, where agents connect, and judges only time through which it was listening.
So the server's own downtime never makes a healthy node look lost.
"""

import asyncio
import threading
from contextlib import AbstractContextManager
from datetime import datetime, timedelta

from gardu_server.core import bus
from gardu_server.core.loop import running_loop
from gardu_server.core.platform import Platform
from gardu_server.fleet import nodes
from gardu_server.jobs import states
from gardu_server.jobs.ending import repairs, undelivered

_HEARTBEATS_PER_SECOND, _SLOWEST_HEARTBEAT_SECONDS = 100, 3


class Watchdog:
    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        dead_seconds = platform.settings.node_dead_seconds
        self._slowest_heartbeat_seconds = dead_seconds / 5
        self._period = timedelta(seconds=min(1.0, dead_seconds / 5) / 2)
        self.connections = 0
        # Short of the setting, so that the loss is acted on within it.
        self._silence = timedelta(seconds=dead_seconds) - 2 * self._period
        self._heard_at: dict[str, datetime] = {}
        self._lock = threading.Lock()
        self._listening_since = platform.clock()
        self._last_look_at: datetime | None = None
        self._event_loop_ran_at: datetime | None = None

    @property
    def heartbeat_seconds(self) -> float:
        """A large fleet reports less often, so that listening to it leaves time for the rest."""
        wanted_seconds = max(1.0, self.connections / _HEARTBEATS_PER_SECOND)
        return min(wanted_seconds, self._slowest_heartbeat_seconds, _SLOWEST_HEARTBEAT_SECONDS)

    @property
    def is_crowded(self) -> bool:
        """The fleet reports as seldom as is safe, and still more often than all can be written."""
        return self.connections > _HEARTBEATS_PER_SECOND * _SLOWEST_HEARTBEAT_SECONDS

    def running(self) -> AbstractContextManager[None]:
        return running_loop(self._platform, bus.WATCHDOG, self.step, self._period.total_seconds())

    async def follow_event_loop(self) -> None:
        """Runs in the event loop that serves the agents' connections."""
        while True:
            self._event_loop_ran_at = self._platform.clock()
            await asyncio.sleep(self._period.total_seconds())

    def step(self) -> None:
        """No node can be heard while that loop is starting or blocked."""
        ran_at = self._event_loop_ran_at
        if ran_at is None or self._platform.clock() - ran_at > self._silence / 2:
            self._last_look_at = None
        self.look()

    def hear(self, node_id: str) -> None:
        """Note a sign of life. All are written together, in one transaction for each look."""
        with self._lock:
            self._heard_at[node_id] = self._platform.clock()

    def look(self) -> None:
        platform = self._platform
        # Left unset if this look fails, so that listening starts again when the database is back.
        last_look_at, self._last_look_at = self._last_look_at, None
        now = platform.clock()
        with self._lock:
            heard_at, self._heard_at = self._heard_at, {}
        # Even with nothing to write: while SQLite's writer is taken, nodes wait for it unheard.
        with platform.write() as tx:
            if heard_at:
                nodes.record_heard(tx, heard_at)
        with platform.read() as tx:
            silent = nodes.silent_since(tx, now - self._silence)
        looked_at = platform.clock()
        if last_look_at is None or looked_at - last_look_at > self._silence / 2:
            self._listening_since = looked_at
        listened = now - self._listening_since
        if listened >= self._silence:
            for node_id in silent:
                with platform.write() as tx:
                    nodes.mark_lost(tx, node_id, now - self._silence)
        repairs.leave_unfit_nodes(platform)
        undelivered.expire(platform)
        longest_stop_seconds = platform.settings.max_grace_seconds + states.KILL_TIMEOUT_SECONDS
        is_new = listened.total_seconds() < longest_stop_seconds
        repairs.enforce_deadlines(platform, judges_nodes=not is_new)
        self._last_look_at = looked_at  # Not now, or a freeze since then would pass for listening.
