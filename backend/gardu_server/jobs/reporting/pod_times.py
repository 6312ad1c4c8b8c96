"""Bills an attempt by what Kubernetes saw, where its agents run from the customer's own image.

It runs from the start of its first container until the end of its last. Whatever its agents
report, it is closed only here, once its pods are gone, or at a deadline.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta

from gardu.messages import Message
from gardu_server.billing.metering import meters
from gardu_server.core import bus
from gardu_server.core.platform import Tx
from gardu_server.fleet.provisioning import KILL_SECONDS, PodTimes
from gardu_server.jobs import attempts, outcomes
from gardu_server.jobs.ending import stopping
from gardu_server.jobs.models import Attempt, Reservation
from gardu_server.jobs.outcomes import Blame, Outcome

# A pod's status may be this far behind the pod.
_STATUS_DELAY = timedelta(seconds=10)
_SHORTEST_RUN = timedelta(seconds=1)  # Kubernetes keeps whole seconds.


def record(tx: Tx, attempt_id: str, pods: Sequence[PodTimes], *, are_to_be_deleted: bool) -> None:
    attempt = attempts.lock(tx, attempt_id)
    if attempt.closed_at or not attempt.is_timed_by_pods:
        return
    if attempt.started_at is None:
        _start(tx, attempt, pods)
    attempt.pods_seen_at = tx.now
    if attempt.started_at and not attempt.is_disrupted:
        _record_disruption(tx, attempt, pods)
    is_running = any(pod.is_running for pod in pods)
    if attempt.started_at and attempt.pods_deleted_at is None:
        _advance(tx, attempt, attempt.started_at, pods)
    if not are_to_be_deleted:
        if outcome := _unpaid(tx, attempt):
            for node in attempt.nodes:
                stopping.abandon(tx, attempt, node, outcome)
    elif is_running and not attempt.is_disrupted:
        attempt.pods_deleted_at = attempt.pods_deleted_at or tx.now
    else:
        _close(tx, attempt)


def _start(tx: Tx, attempt: Attempt, pods: Sequence[PodTimes]) -> None:
    if starts := [pod.started_at for pod in pods if pod.started_at]:
        # It was after the last look and before this one, or else the machine's clock is wrong.
        earliest, first = (attempt.pods_seen_at or tx.now) - _STATUS_DELAY, min(starts)
        attempt.started_at = first if earliest <= first <= tx.now else tx.now
        meters.start(tx, attempt.id, attempt.started_at)
        tx.wake(bus.METERING)


def _advance(tx: Tx, attempt: Attempt, started_at: datetime, pods: Sequence[PodTimes]) -> None:
    starts = [pod.started_at for pod in pods if pod.started_at]
    finishes = [pod.finished_at for pod in pods if pod.finished_at]
    if any(pod.is_running and not pod.is_disrupted for pod in pods):
        _bill_for(attempt, tx.now - _STATUS_DELAY - started_at)
    elif starts and finishes:
        _bill_for(attempt, min(max(finishes) - min(starts), tx.now - started_at))


def _record_disruption(tx: Tx, attempt: Attempt, pods: Sequence[PodTimes]) -> None:
    """Only Kubernetes's word makes a fault the platform's."""
    is_deleted = len(pods) < len(attempt.nodes) or any(pod.is_deleted for pod in pods)
    by_another = is_deleted and attempt.pods_deleted_at is None
    if by_another or any(pod.is_disrupted for pod in pods):
        attempt.is_disrupted = True
        # With a grace period, since a pod that is being evicted can still save.
        outcome = Outcome("node_lost", Message("jobs.pod_disrupted"), Blame.PLATFORM)
        if attempt.blame != Blame.PLATFORM:
            stopping.stop(tx, attempt, outcome, heard_ms=0)


def _unpaid(tx: Tx, attempt: Attempt) -> Outcome | None:
    """Why any more time would be free, if it would. No agent may keep its pod for longer."""
    if attempt.reservation_id:
        reservation = tx.get_one(Reservation, attempt.reservation_id)
        ends_at = min(at for at in (reservation.ends_at, reservation.cancelled_at) if at)
        if (tx.now - ends_at).total_seconds() >= attempt.job.grace_seconds:
            return outcomes.RESERVATION_ENDED
    if not meters.is_past_funding(tx, attempt.id):
        return None
    limit = meters.advance(tx, attempt.id, attempt.billed_ms)  # The hold may only need renewing.
    is_spent = meters.is_past_funding(tx, attempt.id)
    return outcomes.limit_reached(limit) if limit and is_spent else None


def _close(tx: Tx, attempt: Attempt) -> None:
    if attempt.started_at and attempt.pods_deleted_at and not attempt.is_disrupted:
        killed_at = attempt.pods_deleted_at + timedelta(seconds=KILL_SECONDS)
        _bill_for(attempt, min(killed_at, tx.now) - attempt.started_at)
    for node in attempt.nodes:
        stopping.abandon(tx, attempt, node, outcomes.node_lost(node))
    stopping.close(tx, attempt)


def _bill_for(attempt: Attempt, length: timedelta) -> None:
    length_ms = max(length, _SHORTEST_RUN) // timedelta(milliseconds=1)
    attempt.pods_ms = max(attempt.billed_ms, length_ms)
