"""What the end of a replica means for its endpoint."""

from datetime import timedelta
from typing import Any

from sqlalchemy import select

from gardu.messages import Message, lines
from gardu_server.core import bus
from gardu_server.core.platform import Tx
from gardu_server.identity import audit
from gardu_server.notifications.events import Event
from gardu_server.serving import service, views
from gardu_server.serving.models import Endpoint, ResolvedSpec, SharedModel, stored_reason

CRASHED = "crashed"
HEALTHY_RUN = timedelta(minutes=10)  # Serving for so long resets the count of crashes.
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 5, 300
_EXHAUSTED_SECONDS = 3600
_NOT_CRASHES = (
    "insufficient_funds",
    "quota_exceeded",
    "budget_exceeded",
    "suspended",
    "queue_timeout",
)
_PERMANENT = ("bad_input", "secret_missing", "unschedulable")


def is_exhausted(tx: Tx, endpoint: Endpoint) -> bool:
    return endpoint.crashes >= tx.settings.max_replica_crashes


def backs_off(tx: Tx, endpoint: Endpoint, *, is_serving: bool) -> bool:
    if not (endpoint.crashes and endpoint.crashed_at):
        return False
    seconds = min(_FIRST_BACKOFF_SECONDS << (endpoint.crashes - 1), _LONGEST_BACKOFF_SECONDS)
    seconds = _EXHAUSTED_SECONDS if is_serving and is_exhausted(tx, endpoint) else seconds
    return tx.now < endpoint.crashed_at + timedelta(seconds=seconds)


def handle_end(tx: Tx, endpoint: Endpoint, ended: views.OpenReplica) -> None:
    row, job = ended
    row.is_open = False
    # Replicas that were started together and fail together count once.
    is_new_crash = endpoint.crashed_at is None or row.created_at >= endpoint.crashed_at
    if endpoint.is_stopped or row.revision != endpoint.revision or not is_new_crash:
        return
    was_stopped = row.retired_at or job.state == "cancelled"
    if job.served is not None and (was_stopped or job.served >= HEALTHY_RUN):
        endpoint.crashes, endpoint.fallback = 0, None
    if was_stopped or job.reason_code in _NOT_CRASHES:
        return
    endpoint.crashes, endpoint.crashed_at = endpoint.crashes + 1, tx.now
    cause = lines(
        job.reason_message or Message("serving.command_exited"),
        Message("serving.see_logs", job_id=row.job_id),
    )
    if job.reason_code in _PERMANENT:
        give_up(tx, endpoint, job.reason_code, cause)
    elif is_exhausted(tx, endpoint) and not _may_be_caused_by_a_caller(tx, endpoint, ended):
        message = Message("serving.crash_loop", crashes=endpoint.crashes, cause=cause)
        give_up(tx, endpoint, "crash_loop", message)
    else:
        endpoint.failure = stored_reason(CRASHED, Message("serving.replica_failed", cause=cause))


def give_up(tx: Tx, endpoint: Endpoint, code: str, message: Message) -> None:
    """Undo the update that led to this, or keep the replicas that serve, or else stop."""
    revision, seen = endpoint.revision, views.open_replicas(tx, [endpoint.id])
    is_serving = any(job.is_serving and row.revision == revision for row, job in seen[endpoint.id])
    if endpoint.fallback:
        _roll_back(endpoint, endpoint.fallback)
        code, message = "rolled_back", Message("serving.rolled_back", cause=message)
        audit.record(tx, "system", "endpoint.rolled_back", endpoint.org_id, endpoint.id)
    elif is_serving:
        endpoint.crashes, endpoint.crashed_at = tx.settings.max_replica_crashes, tx.now
        code, message = CRASHED, Message("serving.paused_for_an_hour", cause=message)
    else:
        service.stop(tx, endpoint)
        audit.record(tx, "system", "endpoint.stopped", endpoint.org_id, endpoint.id, code=code)
    endpoint.failure = stored_reason(code, message)
    service.announce(tx, endpoint, Event.ENDPOINT_FAILED, reason={"code": code, "message": message})
    tx.wake(bus.GATEWAYS)


def _roll_back(endpoint: Endpoint, earlier: dict[str, Any]) -> None:
    if ResolvedSpec.model_validate(earlier["spec"]).price_key != endpoint.spec.price_key:
        endpoint.price_idr_per_gpu_hour = earlier["price_idr_per_gpu_hour"]
        endpoint.next_price_idr_per_gpu_hour = None
    endpoint.stored_spec, endpoint.template = earlier["spec"], earlier["blueprint"]
    endpoint.fallback, endpoint.is_proven, endpoint.crashes = None, True, 0


def _may_be_caused_by_a_caller(tx: Tx, endpoint: Endpoint, ended: views.OpenReplica) -> bool:
    """One customer's requests must not end a shared model for all."""
    is_shared = select(SharedModel).filter_by(endpoint_id=endpoint.id).exists()
    return (
        ended.job.served is not None
        and not endpoint.fallback
        and bool(tx.scalar(select(is_shared)))
    )
