"""Applies what a node says it is running."""

from collections.abc import Sequence
from datetime import timedelta

from sqlalchemy import bindparam, select

from gardu.protocol.agent import AttemptReport, LogPiece, Phase, Telemetry
from gardu_server.billing.metering import meters
from gardu_server.core import bus
from gardu_server.core.errors import NotFound
from gardu_server.core.platform import Tx
from gardu_server.fleet.telemetry import service as telemetry
from gardu_server.identity.permissions import lock_org
from gardu_server.jobs import attempts, curves, hangs, logs, outcomes, states, undelivered
from gardu_server.jobs.models import Attempt, AttemptNode, agents_devices
from gardu_server.jobs.outcomes import Outcome

_ATTEMPTS = select(Attempt).where(Attempt.id.in_(bindparam("ids", expanding=True)))


def _active_seat(tx: Tx, node_id: str, attempt_id: str) -> tuple[Attempt, AttemptNode] | None:
    attempt = tx.get(Attempt, attempt_id)
    for seat in attempt.seats if attempt and attempt.launched_at else ():
        if attempt and seat.agent_id == node_id and seat.phase < Phase.DONE:
            return attempt, seat
    return None


def require_seat(tx: Tx, node_id: str, attempt_id: str) -> tuple[Attempt, AttemptNode]:
    """A node's credential reaches only the attempts that it is running."""
    found = _active_seat(tx, node_id, attempt_id)
    if found is None:
        raise NotFound("attempt on this node")
    return found


def apply_log(tx: Tx, node_id: str, piece: LogPiece) -> None:
    if found := _active_seat(tx, node_id, piece.attempt_id):
        logs.append(tx, *found, piece)


def apply_telemetry(tx: Tx, node_id: str, node_name: str, message: Telemetry) -> list[str]:
    """Return the attempts that have been idle for longer than they asked to be."""
    named = {sample.attempt_id for sample in message.samples if sample.attempt_id}
    seats = {id_: found for id_ in named if (found := _active_seat(tx, node_id, id_))}
    samples = [
        sample
        for sample in message.samples
        if sample.attempt_id not in seats
        or sample.device in agents_devices(seats[sample.attempt_id][1])
    ]
    owners = {id_: telemetry.Owner(a.job_id, seat.node_rank) for id_, (a, seat) in seats.items()}
    telemetry.record(tx, node_name, samples, owners)
    return [attempt.id for attempt, _ in seats.values() if _is_idle(tx, attempt)]


def stop_as_idle(tx: Tx, attempt_id: str) -> None:
    attempt = attempts.lock(tx, attempt_id)
    if attempt.job.state == "running" and attempt.ended_at is None:
        attempts.stop(tx, attempt, outcomes.idle(attempt.job.spec["idle_timeout"]))


def give_up(tx: Tx, node_id: str, attempt_id: str) -> None:
    """End an attempt that the server cannot follow. It is refunded, and its job restarts."""
    attempt = attempts.lock(tx, attempt_id)
    outcome = outcomes.platform_fault("server_error", "The server failed to follow the job.")
    for seat in attempt.seats:
        if seat.agent_id == node_id:
            attempts.abandon(tx, attempt, seat, outcome)


def _is_idle(tx: Tx, attempt: Attempt) -> bool:
    seconds = attempt.job.spec["idle_timeout"]
    ranks = [seat.node_rank for seat in attempt.seats if seat.phase < Phase.EXITED]
    if not (seconds and ranks) or attempt.job.spec["kind"] == "notebook":  # It judges for itself.
        return False
    idle_gpus = telemetry.gpus_idle_for(tx, attempt.id, ranks, seconds)
    return idle_gpus == len(ranks) * attempt.job.gpus_per_node


def apply(tx: Tx, node_id: str, org_id: str, reports: Sequence[AttemptReport]) -> None:
    """Safe against a report that is doubled, late, or about an attempt that has been replaced."""
    lock_org(tx, org_id)
    ids = [report.attempt_id for report in reports]
    found = tx.scalars(_ATTEMPTS, {"ids": ids}).unique().all()
    tx.keep(found)
    unstarted_ids = {attempt.id for attempt in found if attempt.started_at is None}
    metered_ids = [
        report.attempt_id
        for report in reports
        if report.phase == Phase.DONE
        or (report.elapsed_ms is not None and report.attempt_id in unstarted_ids)
    ]
    if metered_ids:
        meters.preload(tx, metered_ids)
    for report in reports:
        _apply(tx, node_id, report)


def _apply(tx: Tx, node_id: str, report: AttemptReport) -> None:
    found = _active_seat(tx, node_id, report.attempt_id)
    if found is None or report.phase < found[1].phase:
        return
    attempt, seat = found
    if report.phase == Phase.DONE and 0 < report.log_bytes > logs.received_bytes(tx, seat):
        report = report.model_copy(update={"phase": Phase.EXITED})  # The last lines come first.
    if seat.phase < Phase.EXITED:
        _note_time(tx, attempt, seat, report)
    _note_progress(attempt, seat, report)
    if attempt.job.service and report.is_serving != seat.is_serving:
        seat.is_serving = report.is_serving
        seat.serving_ms = seat.elapsed_ms if seat.serving_ms is None else seat.serving_ms
        tx.wake(bus.ENDPOINTS)
        if attempt.stop_grace_seconds:  # The other nodes wait for this.
            attempts.wake_agents(tx, attempt)
    if seat.node_rank == 0 and attempt.released_at is None:
        attempt.master_port = report.master_port
    seat.phase, seat.hogs_memory = report.phase, report.hogs_memory
    seat.finished_well = report.succeeded and not report.failure
    seat.has_checkpoints = seat.has_checkpoints or report.has_checkpoints
    _note_delivery(tx, attempt, seat, report)

    if outcome := _failure(attempt, seat, report):
        attempts.stop(tx, attempt, outcome, heard_ms=seat.elapsed_ms)
    elif _can_release(attempt):
        attempt.released_at = tx.now
        attempts.wake_agents(tx, attempt)
    if seat.phase == Phase.DONE:
        attempts.wake_agents(tx, attempt)
    attempts.settle(tx, attempt)


def _can_release(attempt: Attempt) -> bool:
    is_waiting = attempt.released_at is None and attempt.reason_code is None
    return is_waiting and all(seat.phase == Phase.READY for seat in attempt.seats)


def _note_time(tx: Tx, attempt: Attempt, seat: AttemptNode, report: AttemptReport) -> None:
    seat.is_cut_off = report.end_unknown
    if report.elapsed_ms is None or attempt.released_at is None:
        return
    # However fast a node's clock runs, nothing ran for longer than it has been allowed to.
    allowed_ms = (tx.now - attempt.released_at) // timedelta(milliseconds=1)
    elapsed_ms = max(0, min(report.elapsed_ms, allowed_ms))
    hangs.note_quiet(tx, seat, report, elapsed_ms)
    seat.elapsed_ms = max(seat.elapsed_ms, elapsed_ms)
    if attempt.started_at is None:
        age_ms = max(0, min(elapsed_ms + report.ended_ago_ms, allowed_ms))
        attempt.started_at = tx.now - timedelta(milliseconds=age_ms)
        meters.start(tx, attempt.id, attempt.started_at)
        if report.phase < Phase.DONE or len(attempt.seats) > 1:  # Or it is about to be closed.
            tx.wake(bus.METERING)
        if attempt.job.state == "starting":
            states.move(tx, attempt.job, "running", "started", "The command has started.")


def _note_delivery(tx: Tx, attempt: Attempt, seat: AttemptNode, report: AttemptReport) -> None:
    seat.has_undelivered = report.has_undelivered
    if report.phase == Phase.DONE and report.has_undelivered:
        undelivered.keep(tx, attempt, seat)
    elif attempt.ended_at and report.delivered_bytes != (seat.delivered_bytes or 0):
        # A large delivery takes as long as it takes, unless its owner has cancelled the job.
        seat.delivered_bytes = report.delivered_bytes
        if not attempt.job.cancel_requested:
            states.set_deadline(tx, attempt.job, tx.settings.collect_timeout_seconds)


def _note_progress(attempt: Attempt, seat: AttemptNode, report: AttemptReport) -> None:
    if report.progress and report.progress != seat.progress:
        seat.progress = report.progress
        curves.take(seat, report.curve)
    seen = report.milestones
    if attempt.stores_checkpoints:  # A checkpoint then counts only once it has been uploaded.
        seen = seen.model_copy(update={"snapshot_ms": None})
    if seat.first_step_ms is None:
        seat.first_step_ms = seen.first_step_ms
    # Each only rises: a restarted agent knows less than the server already does.
    for name in ("last_step_ms", "snapshot_ms", "stalled_ms"):
        if (value := getattr(seen, name)) is not None:
            setattr(seat, name, max(min(value, seat.elapsed_ms), getattr(seat, name) or 0))


def _failure(attempt: Attempt, seat: AttemptNode, report: AttemptReport) -> Outcome | None:
    if report.failure:
        return outcomes.reported(seat, report.failure)
    if attempt.reason_code is not None:
        return None
    if report.phase >= Phase.EXITED and not seat.finished_well:
        message = f"The agent on {seat.node_name} stopped the job unasked."
        return outcomes.platform_fault("node_error", message, seat.node_id)
    return hangs.verdict(attempt) if report.phase == Phase.RUNNING else None
