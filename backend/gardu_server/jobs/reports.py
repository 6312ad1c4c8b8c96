"""Tells a node what it should run, and applies what it says it is running."""

from datetime import timedelta

from sqlalchemy import select

from gardu.protocol import Assignment, AttemptReport, LogPiece, Phase
from gardu_server.accounts.access import lock_org
from gardu_server.core.errors import NotFound
from gardu_server.core.platform import Tx
from gardu_server.jobs import attempts, logs, outcomes, states
from gardu_server.jobs.models import Attempt, Seat
from gardu_server.jobs.outcomes import Blame, Outcome
from gardu_server.metering import meters


def assignments(tx: Tx, node_id: str) -> list[Assignment]:
    seated = select(Seat.attempt_id).where(Seat.node_id == node_id, Seat.phase < Phase.DONE)
    query = select(Attempt).where(Attempt.id.in_(seated), Attempt.launched_at.is_not(None))
    return [
        _assignment(tx, attempt, seat)
        for attempt in tx.scalars(query.order_by(Attempt.id)).unique()
        for seat in attempt.seats
        if seat.node_id == node_id
    ]


def _assignment(tx: Tx, attempt: Attempt, seat: Seat) -> Assignment:
    job = attempt.job
    return Assignment(
        attempt_id=attempt.id,
        job_id=job.id,
        attempt_number=attempt.number,
        node_rank=seat.node_rank,
        nodes=job.nodes,
        devices=seat.devices,
        command=job.spec["command"],
        env=job.spec["env"],
        code_id=job.spec["code"],
        inputs=job.spec["inputs"],
        grace_seconds=job.grace_seconds,
        master_address=attempt.master_address,
        master_port=attempt.master_port,
        phase=Phase(seat.phase),
        may_start=attempt.released_at is not None,
        stop_grace_seconds=attempt.stop_grace_seconds,
        log_received_bytes=logs.received_bytes(tx, seat),
        log_limit_bytes=attempt.log_limit_bytes,
        max_unpacked_bytes=tx.settings.max_unpacked_bytes,
        max_output_bytes=tx.settings.max_output_bytes,
    )


def _active_seat(tx: Tx, node_id: str, attempt_id: str) -> tuple[Attempt, Seat] | None:
    attempt = tx.get(Attempt, attempt_id)
    for seat in attempt.seats if attempt and attempt.launched_at else ():
        if attempt and seat.node_id == node_id and seat.phase < Phase.DONE:
            return attempt, seat
    return None


def require_seat(tx: Tx, node_id: str, attempt_id: str) -> tuple[Attempt, Seat]:
    """A node's credential reaches only the attempts that it is running."""
    found = _active_seat(tx, node_id, attempt_id)
    if found is None:
        raise NotFound("attempt on this node")
    return found


def apply_log(tx: Tx, node_id: str, piece: LogPiece) -> None:
    if found := _active_seat(tx, node_id, piece.attempt_id):
        logs.append(tx, *found, piece)


def apply(tx: Tx, node_id: str, report: AttemptReport) -> None:
    """Safe against a report that is doubled, late, or about an attempt that has been replaced."""
    org_id = tx.scalar(select(Attempt.org_id).filter_by(id=report.attempt_id))
    if org_id is None:
        return
    lock_org(tx, org_id)
    found = _active_seat(tx, node_id, report.attempt_id)
    if found is None or report.phase < found[1].phase:
        return
    attempt, seat = found
    if report.phase == Phase.DONE and logs.received_bytes(tx, seat) < report.log_bytes:
        report = report.model_copy(update={"phase": Phase.EXITED})  # The last lines come first.
    if seat.phase < Phase.EXITED:
        _note_time(tx, attempt, seat, report)
    if report.progress and report.progress != seat.progress:
        seat.progress = report.progress
    if seat.node_rank == 0 and attempt.released_at is None:
        attempt.master_port = report.master_port
    seat.phase = report.phase
    seat.finished_well = report.exit_code == 0 and not (report.interrupted or report.failure)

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


def _note_time(tx: Tx, attempt: Attempt, seat: Seat, report: AttemptReport) -> None:
    seat.is_cut_off = report.end_unknown
    if report.elapsed_ms is None or attempt.released_at is None:
        return
    # However fast a node's clock runs, nothing ran for longer than it has been allowed to.
    allowed_ms = (tx.now - attempt.released_at) // timedelta(milliseconds=1)
    elapsed_ms = max(0, min(report.elapsed_ms, allowed_ms))
    seat.elapsed_ms = max(seat.elapsed_ms, elapsed_ms)
    if attempt.started_at is None:
        attempt.started_at = tx.now - timedelta(milliseconds=elapsed_ms)
        meters.start(tx, attempt.id, attempt.started_at)
        if attempt.job.state == "starting":
            states.move(tx, attempt.job, "running", "started", "The command has started.")


def _failure(attempt: Attempt, seat: Seat, report: AttemptReport) -> Outcome | None:
    where = f"On {seat.node_name} (node {seat.node_rank})"
    if failure := report.failure:
        message = f"{where}: {failure.message}"
        if failure.platform_fault:
            return outcomes.platform_fault(failure.code, message)
        if not failure.retriable:
            return Outcome(failure.code, message, Blame.NOBODY, None, outcomes.PEER_GRACE_SECONDS)
        return Outcome(
            failure.code, message, Blame.JOB, report.exit_code, outcomes.PEER_GRACE_SECONDS
        )
    if report.phase >= Phase.EXITED and not seat.finished_well and attempt.reason_code is None:
        return outcomes.platform_fault("node_error", f"{where}: the agent stopped the job unasked.")
    return None
