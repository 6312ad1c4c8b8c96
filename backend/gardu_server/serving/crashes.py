"""What the end of a replica means for its endpoint."""

from datetime import timedelta
from typing import Any

from sqlalchemy import select

from gardu_server.core import bus
from gardu_server.core.platform import Tx
from gardu_server.identity.audit import service as audit
from gardu_server.notifications.events import Event
from gardu_server.serving import service, views
from gardu_server.serving.models import Endpoint, SharedModel

CRASHED = "crashed"
HEALTHY_RUN = timedelta(minutes=10)  # Serving for so long wipes the slate.
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 5, 300
_EXHAUSTED_SECONDS = 3600
_ONLY_WAITING = (
    "insufficient_funds",
    "quota_exceeded",
    "budget_exceeded",
    "suspended",
    "queue_timeout",
)
_HOPELESS = ("bad_input", "secret_missing", "unschedulable")


def is_exhausted(tx: Tx, endpoint: Endpoint) -> bool:
    return endpoint.crashes >= tx.settings.max_replica_crashes


def backs_off(tx: Tx, endpoint: Endpoint, *, is_serving: bool) -> bool:
    if not (endpoint.crashes and endpoint.crashed_at):
        return False
    seconds = min(_FIRST_BACKOFF_SECONDS << (endpoint.crashes - 1), _LONGEST_BACKOFF_SECONDS)
    seconds = _EXHAUSTED_SECONDS if is_serving and is_exhausted(tx, endpoint) else seconds
    return tx.now < endpoint.crashed_at + timedelta(seconds=seconds)


def note_end(tx: Tx, endpoint: Endpoint, ended: views.Seen) -> None:
    row, job = ended
    row.is_open = False
    # Replicas that were started together and fail together count once.
    is_news = endpoint.crashed_at is None or row.created_at >= endpoint.crashed_at
    if endpoint.is_stopped or row.revision != views.revision_of(endpoint) or not is_news:
        return
    was_asked_to = row.retired_at or job.state == "cancelled"
    if job.served is not None and (was_asked_to or job.served >= HEALTHY_RUN):
        endpoint.crashes, endpoint.fallback = 0, None
    if was_asked_to or job.reason_code in _ONLY_WAITING:
        return
    endpoint.crashes, endpoint.crashed_at = endpoint.crashes + 1, tx.now
    said = job.reason_message or "Its command exited with code 0."
    cause = f"{said}\nSee 'gardu logs {row.job_id}'."
    if job.reason_code in _HOPELESS:
        give_up(tx, endpoint, job.reason_code, cause)
    elif is_exhausted(tx, endpoint) and not _may_be_a_buyers_doing(tx, endpoint, ended):
        message = f"Its replicas failed {endpoint.crashes} times in a row. {cause}"
        give_up(tx, endpoint, "crash_loop", message)
    else:
        endpoint.failure = {"code": CRASHED, "message": f"A replica failed. {cause}"}


def give_up(tx: Tx, endpoint: Endpoint, code: str, message: str) -> None:
    """Undo the update that led to this, or keep the replicas that serve, or else stop."""
    revision, seen = views.revision_of(endpoint), views.open_replicas(tx, [endpoint.id])
    is_serving = any(job.is_serving and row.revision == revision for row, job in seen[endpoint.id])
    if endpoint.fallback:
        _roll_back(endpoint, endpoint.fallback)
        code, message = "rolled_back", f"The update failed, and was undone. {message}"
        audit.record(tx, "system", "endpoint.rolled_back", endpoint.org_id, endpoint.id)
    elif is_serving:
        endpoint.crashes, endpoint.crashed_at = tx.settings.max_replica_crashes, tx.now
        code, message = CRASHED, f"It gets no more replicas for an hour. {message}"
    else:
        service.stop(tx, endpoint)
        audit.record(tx, "system", "endpoint.stopped", endpoint.org_id, endpoint.id, code=code)
    endpoint.failure = {"code": code, "message": message}
    service.announce(tx, endpoint, Event.ENDPOINT_FAILED, reason=endpoint.failure)
    tx.wake(bus.GATEWAYS)


def _roll_back(endpoint: Endpoint, earlier: dict[str, Any]) -> None:
    if service.goods_of(earlier["spec"]) != service.goods_of(endpoint.spec):
        endpoint.price_idr_per_gpu_hour = earlier["price_idr_per_gpu_hour"]
        endpoint.next_price_idr_per_gpu_hour = None
    endpoint.spec, endpoint.blueprint = earlier["spec"], earlier["blueprint"]
    endpoint.fallback, endpoint.is_proven, endpoint.crashes = None, True, 0


def _may_be_a_buyers_doing(tx: Tx, endpoint: Endpoint, ended: views.Seen) -> bool:
    """One customer's requests must not end a shared model for all."""
    is_shared = select(SharedModel).filter_by(endpoint_id=endpoint.id).exists()
    return (
        ended.job.served is not None
        and not endpoint.fallback
        and bool(tx.scalar(select(is_shared)))
    )
