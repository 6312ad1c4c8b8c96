"""An attempt's life: placed, launched, stopped and closed. Callers hold the organisation's lock."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta

from sqlalchemy import select

from gardu.protocol import Phase
from gardu_server.accounts.access import get_locked
from gardu_server.core import bus, outbox
from gardu_server.core.ids import new_id
from gardu_server.core.platform import Tx
from gardu_server.fleet import inventory, nodes
from gardu_server.jobs import endings, logs, states
from gardu_server.jobs.models import Attempt, Job, Seat
from gardu_server.jobs.outcomes import Blame, Outcome
from gardu_server.metering import meters

# Nodes' times are known only to a heartbeat or so, so events this close count as simultaneous.
_SAME_MOMENT_MS = 3000


def lock(tx: Tx, attempt_id: str) -> Attempt:
    return get_locked(tx, Attempt, "attempt", attempt_id)


def current(tx: Tx, job: Job) -> Attempt:
    query = select(Attempt).filter_by(job_id=job.id, number=job.attempt_count)
    return tx.scalars(query).unique().one()


def place(
    tx: Tx, job: Job, gang: Sequence[inventory.Share], reservation_id: str | None = None
) -> None:
    """Claim the GPUs and the money, and ask the worker to launch."""
    log_left_bytes = tx.settings.max_log_bytes - (
        logs.size_bytes(tx, job.id) if job.attempt_count else 0
    )
    job.attempt_count += 1
    job.not_before, job.is_restarting, job.promise_rank = None, False, None
    names = ", ".join(node.name for node in gang)
    if reservation_id:
        names += f", inside {reservation_id}"
    states.move(
        tx, job, "provisioning", "placed", f"Attempt {job.attempt_count} placed on {names}."
    )
    attempt = Attempt(
        id=new_id("att"),
        job=job,
        org_id=job.org_id,
        number=job.attempt_count,
        master_address=gang[0].address,
        reservation_id=reservation_id,
        log_limit_bytes=max(0, log_left_bytes) // len(gang),
        seats=[
            Seat(node_rank=rank, node_id=node.node_id, node_name=node.name, devices=node.devices)
            for rank, node in enumerate(gang)
        ],
    )
    tx.add(attempt)
    tx.flush()
    for seat in attempt.seats:
        nodes.claim(tx, attempt.id, seat.node_id, seat.devices)
    meters.open_meter(
        tx,
        attempt.id,
        replace(job.terms, price_idr_per_gpu_hour=attempt.price_idr_per_gpu_hour),
        org_id=job.org_id,
        job_id=job.id,
        project=job.spec["project"],
        gpu_type=job.gpu_type,
        tier="reserved" if reservation_id else job.tier,
    )
    outbox.enqueue(tx, outbox.LAUNCH_ATTEMPT, attempt.id)


def launch(tx: Tx, attempt_id: str) -> None:
    """Hand the attempt to its agents. Safe to repeat."""
    attempt = lock(tx, attempt_id)
    outbox.finish(tx, outbox.LAUNCH_ATTEMPT, attempt_id)
    if attempt.launched_at or attempt.closed_at:
        return
    attempt.launched_at = tx.now
    if len(attempt.seats) == 1:
        attempt.released_at = tx.now  # With no peers to wait for, it starts as soon as it is ready.
    if attempt.number > 1:
        logs.note(tx, attempt.job_id, f"Attempt {attempt.number}")
    states.move(tx, attempt.job, "starting", "launched", "The nodes are preparing the job.")
    wake_agents(tx, attempt)


def wake_agents(tx: Tx, attempt: Attempt) -> None:
    tx.wake(*(bus.node_topic(seat.node_id) for seat in attempt.seats))


def stop(tx: Tx, attempt: Attempt, outcome: Outcome, *, heard_ms: int | None = None) -> None:
    """End the whole gang. The first cause stands, unless `outcome` turns out to lie behind it.

    `heard_ms` is when the node that `outcome` is about was last known to be running.
    """
    if attempt.closed_at:
        return
    job = attempt.job
    is_first = attempt.reason_code is None
    if is_first or _explains(attempt, outcome, heard_ms):
        attempt.reason_code, attempt.reason_message = outcome.code, outcome.message
        attempt.blame, attempt.exit_code = outcome.blame, outcome.exit_code
        attempt.is_secondary = outcome.is_secondary
        if outcome.node_id:
            job.suspect_node_ids = sorted({*job.suspect_node_ids, outcome.node_id})
        if is_first:
            attempt.stopped_at_ms = max(seat.elapsed_ms for seat in attempt.seats)
            states.move(tx, job, "stopping", outcome.code, outcome.message, is_reason=True)
            if attempt.ended_at:  # Only the outputs are left, and they keep their time.
                states.set_deadline(tx, job, tx.settings.collect_timeout_seconds)
        else:
            job.reason_code, job.reason_message = outcome.code, outcome.message
            states.record_event(tx, job, outcome.code, outcome.message)
    # A rank that crashes while the gang is stopping does not cut the others' grace period short.
    if is_first or outcome.blame == Blame.PLATFORM:
        graces = (job.grace_seconds, outcome.grace_seconds, attempt.stop_grace_seconds)
        attempt.stop_grace_seconds = min(grace for grace in graces if grace is not None)
    wake_agents(tx, attempt)
    if attempt.launched_at is None:
        for seat in attempt.seats:
            seat.phase = Phase.DONE
    settle(tx, attempt)


def _explains(attempt: Attempt, outcome: Outcome, heard_ms: int | None) -> bool:
    if attempt.is_secondary and outcome.blame == Blame.JOB:
        return not outcome.is_secondary
    if attempt.blame == Blame.PLATFORM or outcome.blame != Blame.PLATFORM or heard_ms is None:
        return False
    if attempt.blame != Blame.JOB:
        return True  # It was being stopped gracefully, and the fault took its last chance to save.
    # When a node dies, its peers crash on the broken connection long before it is missed.
    return heard_ms <= (attempt.stopped_at_ms or 0) + _SAME_MOMENT_MS


def abandon(tx: Tx, attempt: Attempt, seat: Seat, outcome: Outcome) -> None:
    """Stop waiting for a node. If it comes back, it finds the attempt gone and kills it."""
    if seat.phase == Phase.DONE:
        return
    seat.is_cut_off = seat.phase < Phase.EXITED
    seat.phase, seat.finished_well = Phase.DONE, False
    stop(tx, attempt, outcome, heard_ms=seat.elapsed_ms if seat.is_cut_off else None)


def settle(tx: Tx, attempt: Attempt) -> None:
    """Once every node is done: fix the bill, free the GPUs, and end or requeue the job."""
    if attempt.closed_at or any(seat.phase < Phase.EXITED for seat in attempt.seats):
        return
    job = attempt.job
    if attempt.started_at and attempt.ended_at is None:
        attempt.ended_at = attempt.started_at + timedelta(milliseconds=attempt.heard_ms)
        states.set_deadline(tx, job, tx.settings.collect_timeout_seconds)
    if any(seat.phase < Phase.DONE for seat in attempt.seats):
        return
    attempt.closed_at = tx.now
    meters.close(tx, attempt.id, attempt.heard_ms)
    nodes.release(tx, attempt.id)
    endings.conclude(tx, attempt)
