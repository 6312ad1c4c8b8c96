"""What the end of a replica means for its endpoint."""

from datetime import datetime, timedelta

from gardu_server.audit import service as audit
from gardu_server.core import bus
from gardu_server.core.platform import Tx
from gardu_server.serving import service, views
from gardu_server.serving.models import Endpoint

CRASHED = "crashed"
HEALTHY_RUN = timedelta(minutes=10)  # Serving for so long wipes the slate.
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 5, 300
_ONLY_WAITING = ("insufficient_funds", "quota_exceeded", "queue_timeout")
_HOPELESS = ("bad_input", "secret_missing", "unschedulable")


def backs_off(endpoint: Endpoint, now: datetime) -> bool:
    if not (endpoint.crashes and endpoint.crashed_at):
        return False
    seconds = min(_FIRST_BACKOFF_SECONDS << (endpoint.crashes - 1), _LONGEST_BACKOFF_SECONDS)
    return now < endpoint.crashed_at + timedelta(seconds=seconds)


def note_end(tx: Tx, endpoint: Endpoint, ended: views.Seen) -> None:
    row, job = ended
    row.is_open = False
    # Replicas that were started together and fail together count once.
    is_news = endpoint.crashed_at is None or row.created_at >= endpoint.crashed_at
    if endpoint.is_stopped or row.revision != views.revision_of(endpoint) or not is_news:
        return
    was_asked_to = row.retired_at or job.state == "cancelled"
    if job.served is not None and (was_asked_to or job.served >= HEALTHY_RUN):
        endpoint.crashes = 0
    if was_asked_to or job.reason_code in _ONLY_WAITING:
        return
    endpoint.crashes, endpoint.crashed_at = endpoint.crashes + 1, tx.now
    cause = (
        f"{job.reason_message or 'Its command exited with code 0.'} See 'gardu logs {row.job_id}'."
    )
    if job.reason_code in _HOPELESS:
        give_up(tx, endpoint, job.reason_code, cause)
    elif endpoint.crashes >= tx.settings.max_replica_crashes:
        message = f"Its replicas failed {endpoint.crashes} times in a row. {cause}"
        give_up(tx, endpoint, "crash_loop", message)
    else:
        endpoint.failure = {"code": CRASHED, "message": f"A replica failed. {cause}"}


def give_up(tx: Tx, endpoint: Endpoint, code: str, message: str) -> None:
    """Undo the update that led to this, or else stop the endpoint."""
    if endpoint.fallback:
        for column, value in endpoint.fallback.items():
            setattr(endpoint, column, value)
        endpoint.fallback, endpoint.is_proven, endpoint.crashes = None, True, 0
        endpoint.next_price_idr_per_gpu_hour = None
        code, message = "rolled_back", f"The update failed, and was undone. {message}"
        tx.wake(bus.GATEWAYS)
    else:
        service.stop(tx, endpoint)
    endpoint.failure = {"code": code, "message": message}
    action = "endpoint.stopped" if endpoint.is_stopped else "endpoint.rolled_back"
    audit.record(tx, "system", action, endpoint.org_id, endpoint.id, name=endpoint.name)
