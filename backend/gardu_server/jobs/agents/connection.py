"""One agent's connection, apart from the socket that carries it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import structlog
from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from gardu.protocol.agent import (
    Condition,
    Desired,
    Hello,
    LogPiece,
    Metrics,
    Phase,
    Report,
    Telemetry,
)
from gardu_server.core import metrics
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform
from gardu_server.fleet import nodes
from gardu_server.identity import accounts
from gardu_server.jobs.agents.watchdog import Watchdog
from gardu_server.jobs.ending import undelivered
from gardu_server.jobs.launching import assignments, launch
from gardu_server.jobs.logs import LogGap
from gardu_server.jobs.reporting import reports
from gardu_server.storage.volumes import mounts

log = structlog.get_logger()

# Each report has these in full, so the next one makes up for one that is skipped.
_RUNNING_TOTALS: dict[str, Any] = {
    **dict.fromkeys(("elapsed_ms", "quiet_ms", "log_bytes", "progress", "curve"), True),
    "outbound_bytes": True,
    "milestones": {"last_step_ms"},
}


class AgentConnection:
    def __init__(self, platform: Platform, watchdog: Watchdog, node_id: str, hello: Hello) -> None:
        self._platform = platform
        self._watchdog = watchdog
        self._hello = hello
        self._condition = Condition()
        self._org_ids: dict[str, str] = {}  # Of each attempt that the node was last told to run.
        self._last_written: object = None
        self.node_id = node_id
        with platform.write() as tx:
            self._connection_id = nodes.connect(tx, node_id, hello)
            awaiting = launch.waiting_for(tx, node_id)
        for attempt_id in awaiting:
            with suppress_and_log("launch", attempt_id=attempt_id), platform.write() as tx:
                launch.launch(tx, attempt_id)

    def desired(self) -> Desired | None:
        """What the node should run, or None if this connection no longer speaks for it."""
        with self._platform.read() as tx:
            if (current := nodes.if_current(tx, self.node_id, self._connection_id)) is None:
                return None
            wanted, broken_ids = assignments.of_node(tx, self.node_id)
            self._org_ids = {found.attempt_id: found.org_id for found in wanted}
            desired = Desired(
                assignments=wanted,
                heartbeat_seconds=self._watchdog.heartbeat_seconds,
                telemetry_seconds=tx.settings.telemetry_seconds,
                self_test_id=current.self_test_id,
                undelivered=undelivered.of_node(tx, self.node_id) if current.keeps_files else [],
                erasures=accounts.count_erased(tx),
                mount_requests=mounts.checksum_of_requests(tx),
            )
        for attempt_id in broken_ids:
            self._give_up(attempt_id)
        return desired

    def receive(self, message: Report | LogPiece | Telemetry | Metrics) -> None:
        self._watchdog.hear(self.node_id)
        if isinstance(message, LogPiece):
            self._write_or_give_up(message.attempt_id, reports.apply_log, message)
        elif isinstance(message, Metrics):
            self._write(reports.apply_metrics, message)
        elif isinstance(message, Telemetry):
            with suppress_and_log("telemetry", node_id=self.node_id):
                self._record_telemetry(message)
        elif not self._can_skip(message):
            self._apply(message)

    def close(self) -> None:
        with self._platform.write() as tx:
            nodes.disconnect(tx, self.node_id, self._connection_id)

    def _can_skip(self, message: Report) -> bool:
        """A crowded server writes every other report that says only that the work goes on."""
        before, self._last_written = self._last_written, None
        if not self._watchdog.is_crowded or any(r.phase != Phase.RUNNING for r in message.attempts):
            return False
        essentials = message.model_dump(exclude={"attempts": {"__all__": _RUNNING_TOTALS}})
        if essentials != before:
            self._last_written = essentials
        return essentials == before

    def _apply(self, message: Report) -> None:
        if message.leaving:
            self.close()
        # Before the failure that it causes, or the job could restart on the same GPU.
        if message.condition != self._condition:
            with self._platform.write() as tx:
                nodes.record_condition(tx, self.node_id, self._hello, message.condition)
            self._condition = message.condition
        by_org, org_ids = defaultdict(list), self._org_ids
        for report in message.attempts:
            if report.attempt_id in org_ids:
                by_org[org_ids[report.attempt_id]].append(report)
        for org_id, its_reports in by_org.items():
            if not self._write(reports.apply, org_id, its_reports):
                for report in its_reports:
                    self._write_or_give_up(report.attempt_id, reports.apply, org_id, [report])
            self._watchdog.hear(self.node_id)

    def _write(self, apply: Callable[..., None], *arguments: object) -> bool:
        """Return False if it failed. An error that reconnecting would mend is raised."""
        try:
            with self._platform.write() as tx:
                apply(tx, self.node_id, *arguments)
        except (LogGap, OperationalError, PoolTimeout):
            raise
        except Exception:
            metrics.FAILURES.labels("agent's report").inc()
            log.exception("an agent's report could not be written", node_id=self.node_id)
            return False
        return True

    def _write_or_give_up(
        self, attempt_id: str, apply: Callable[..., None], *arguments: object
    ) -> None:
        """One job's trouble ends that job alone. The second try is for a race that was lost."""
        if not (self._write(apply, *arguments) or self._write(apply, *arguments)):
            self._give_up(attempt_id)

    def _give_up(self, attempt_id: str) -> None:
        with suppress_and_log("giving up", attempt_id=attempt_id), self._platform.write() as tx:
            reports.give_up(tx, self.node_id, attempt_id)

    def _record_telemetry(self, message: Telemetry) -> None:
        with self._platform.write() as tx:
            current = nodes.if_current(tx, self.node_id, self._connection_id)
            idle = current and reports.apply_telemetry(tx, self.node_id, current.name, message)
        for attempt_id in idle or ():
            with self._platform.write() as tx:
                reports.stop_as_idle(tx, attempt_id)
