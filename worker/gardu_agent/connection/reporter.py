"""Sends logs, reports and telemetry over one connection, and remembers what it has sent."""

import codecs
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import structlog

from gardu.protocol.agent import (
    Assignment,
    AttemptReport,
    LogPiece,
    Metrics,
    Phase,
    Report,
    Software,
    Telemetry,
)
from gardu_agent.attempts.attempt import Attempt
from gardu_agent.errors import agent_failure
from gardu_agent.health.monitor import Monitor
from gardu_agent.storage.file_tree import read_from

log = structlog.get_logger()

_PIECE_BYTES = 128 * 1024
_MOST_SHARED_BYTES = 2**20  # In one message, for several attempts.
# The more points an attempt has, the less often they go, so the load on the server stays the same.
_POINTS_A_HEARTBEAT, _LEAST_HEARTBEATS_APART = 256, 2


def _urgent_part(report: AttemptReport) -> object:
    """A change in these is sent at once, without waiting for a heartbeat."""
    saved = report.milestones.snapshot_ms, report.has_checkpoints
    joining = report.has_joined_gang, report.pinned_packages is not None
    return report.phase, report.failure, saved, report.is_serving, joining


_NOTHING_URGENT = _urgent_part(AttemptReport(attempt_id="none", phase=Phase.PREPARING))


class Reporter:
    """Nothing is acknowledged: the server takes messages in order or drops the connection."""

    def __init__(self, send: Callable[[str], Awaitable[None]], monitor: Monitor) -> None:
        self._send, self._monitor = send, monitor
        self._sent_condition = monitor.condition
        self._log_offsets: dict[str, int] = {}
        self._sent: dict[str, object] = {}
        self._sent_metrics: dict[str, tuple[Metrics, float]] = {}  # And when the next are due.
        self._sent_software: dict[str, Software] = {}
        self._heartbeat_at = 0.0
        self._sent_leaving = False

    def follow(self, assignments: Sequence[Assignment]) -> None:
        """A new connection resumes each log where the server's copy ends."""
        self._log_offsets = {
            found.attempt_id: self._log_offsets.get(found.attempt_id, found.log_received_bytes)
            for found in assignments
        }
        self._sent = {id_: sent for id_, sent in self._sent.items() if id_ in self._log_offsets}
        for attempt_id in self._sent_metrics.keys() - self._log_offsets.keys():
            del self._sent_metrics[attempt_id]
        for attempt_id in self._sent_software.keys() - self._log_offsets.keys():
            del self._sent_software[attempt_id]

    def seconds_to_heartbeat(self) -> float:
        return max(0, self._heartbeat_at - time.monotonic())

    async def send_updates(
        self, attempts: Sequence[Attempt], heartbeat_seconds: float, *, leaving: bool
    ) -> bool:
        """Send new log lines, then what has changed. Return whether more lines are waiting."""
        is_heartbeat = self.seconds_to_heartbeat() == 0
        reports, has_more = [], False
        for attempt in attempts:
            attempt_id = attempt.id
            try:
                report = attempt.report()
            except Exception as error:  # The node's other attempts must still be heard.
                log.exception("an attempt cannot be reported", attempt_id=attempt_id)
                attempt.stop(0)  # It is refunded, and restarts elsewhere.
                failure = agent_failure(error)
                report = AttemptReport(attempt_id=attempt_id, phase=attempt.phase, failure=failure)
            if await self._send_log(attempt, is_complete=report.phase >= Phase.EXITED):
                has_more = True
                report.phase = min(report.phase, Phase.EXITED)
            if attempt.metrics.latest:
                await self._send_metrics(attempt.metrics.latest, report.phase, heartbeat_seconds)
            report.log_bytes = self._log_offsets.get(attempt_id, 0)
            report.crowds_disk = report.phase == Phase.EXITED and self._monitor.is_disk_crowded()
            urgent = _urgent_part(report)
            is_new = urgent != self._sent.get(attempt_id, _NOTHING_URGENT)
            has_totals = report.phase >= Phase.RUNNING or report.outbound_bytes
            if is_new or (is_heartbeat and has_totals):
                self._sent[attempt_id] = urgent
                reports.append(self._without_known_software(report))
        # Before the reports: once an attempt is done, the server takes no more of its samples.
        ended = [report.attempt_id for report in reports if report.phase >= Phase.EXITED]
        if samples := self._monitor.take_samples(ended):
            await self._send(Telemetry(samples=samples).model_dump_json())
        condition = self._monitor.condition
        is_new = (leaving, condition) != (self._sent_leaving, self._sent_condition)
        if reports or is_heartbeat or is_new:
            await self._send_report(Report(attempts=reports, leaving=leaving, condition=condition))
            self._sent_leaving, self._sent_condition = leaving, condition
        if is_heartbeat:
            self._heartbeat_at = time.monotonic() + heartbeat_seconds
        return has_more

    async def _send_report(self, message: Report) -> None:
        """Jobs choose their packages' names, and too long a message would cut the node off."""
        text = message.model_dump_json()
        if len(text) <= _MOST_SHARED_BYTES or len(message.attempts) < 2:
            await self._send(text)
            return
        for report in message.attempts:
            await self._send(message.model_copy(update={"attempts": [report]}).model_dump_json())

    async def _send_metrics(self, metrics: Metrics, phase: Phase, heartbeat_seconds: float) -> None:
        """The last go at once, since the server takes none after the attempt is done."""
        sent, due_at = self._sent_metrics.get(metrics.attempt_id, (None, 0.0))
        if metrics is sent or (phase < Phase.EXITED and time.monotonic() < due_at):
            return
        await self._send(metrics.model_dump_json())
        points = sum(len(curve.points) for curve in metrics.curves.values())
        seconds = heartbeat_seconds * max(_LEAST_HEARTBEATS_APART, points / _POINTS_A_HEARTBEAT)
        self._sent_metrics[metrics.attempt_id] = metrics, time.monotonic() + seconds

    def _without_known_software(self, report: AttemptReport) -> AttemptReport:
        """It would be most of every heartbeat."""
        if report.software == self._sent_software.get(report.attempt_id):
            report.software = None
        elif report.software:
            self._sent_software[report.attempt_id] = report.software
        return report

    async def _send_log(self, attempt: Attempt, *, is_complete: bool) -> bool:
        attempt_id = attempt.id
        start = self._log_offsets.get(attempt_id)
        if start is None:
            return False
        text, end = next_log_piece(attempt.workspace.log_file, start, is_complete=is_complete)
        if not text:
            return False
        self._log_offsets[attempt_id] = end
        await self._send(
            LogPiece(attempt_id=attempt_id, start=start, end=end, text=text).model_dump_json()
        )
        return bool(next_log_piece(attempt.workspace.log_file, end, is_complete=is_complete)[0])


def next_log_piece(path: Path, offset: int, *, is_complete: bool) -> tuple[str, int]:
    """The next whole lines, so that nodes' lines never mix, and the offset after them."""
    data = read_from(path, offset, _PIECE_BYTES)
    if is_complete and len(data) < _PIECE_BYTES:
        return data.decode(errors="replace"), offset + len(data)
    if end := max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1:
        return data[:end].decode(errors="replace"), offset + end
    if len(data) < _PIECE_BYTES:
        return "", offset
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    text = decoder.decode(data)
    cut_character, _ = decoder.getstate()
    return text, offset + len(data) - len(cut_character)
