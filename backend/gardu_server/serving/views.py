"""Endpoints as the API shows them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import func, select

from gardu import models as answers
from gardu.models import FINAL_STATES
from gardu_server.billing.metering import meters
from gardu_server.core import origins
from gardu_server.core.platform import Tx
from gardu_server.core.translation import translate
from gardu_server.jobs import replicas
from gardu_server.serving.models import Endpoint, Replica


class OpenReplica(NamedTuple):
    row: Replica
    job: replicas.Status


def open_replicas(
    tx: Tx, endpoint_ids: Sequence[str] | None = None
) -> dict[str, list[OpenReplica]]:
    query = select(Replica).filter_by(is_open=True).order_by(Replica.job_id)
    if endpoint_ids is not None:
        query = query.where(Replica.endpoint_id.in_(endpoint_ids))
    rows, found = tx.scalars(query).all(), defaultdict(list)
    statuses = replicas.statuses(tx, [row.job_id for row in rows]) if rows else {}
    for row in rows:
        found[row.endpoint_id].append(OpenReplica(row, statuses[row.job_id]))
    return found


def describe(tx: Tx, endpoints: Sequence[Endpoint]) -> list[answers.Endpoint]:
    seen = open_replicas(tx, [endpoint.id for endpoint in endpoints])
    return [_endpoint(tx, endpoint, seen[endpoint.id]) for endpoint in endpoints]


def _endpoint(tx: Tx, endpoint: Endpoint, seen: list[OpenReplica]) -> answers.Endpoint:
    revision = endpoint.revision
    listed = [
        answers.Replica.model_validate(
            {
                "job_id": row.job_id,
                "state": _state(row, job),
                "is_current": row.revision == revision,
            }
        )
        for row, job in seen
        if job.state not in FINAL_STATES
    ]
    ready = [replica for replica in listed if replica.state == "ready"]
    if endpoint.is_stopped:
        state = "stopped" if endpoint.name else "deleted"
    elif not ready:
        state = "starting" if endpoint.wanted_replicas else "idle"
    else:
        state = "ready" if all(replica.is_current for replica in ready) else "updating"
    spec, change, reason = endpoint.spec, None, None
    if endpoint.reason:
        code, message = endpoint.reason
        reason = answers.Reason(code=code, message=translate(message))
    units = spec.nodes * spec.gpus_per_node or 1  # With no GPU, the price is a replica's.
    next_idr = endpoint.next_price_idr_per_gpu_hour
    if next_idr is not None:
        change = {"at": endpoint.price_changes_at, "price_idr_per_hour": units * next_idr}
    job_ids = select(Replica.job_id).filter_by(endpoint_id=endpoint.id)
    cost_idr, refunded_idr = meters.totals_idr(tx, job_ids)
    status = {
        "id": endpoint.id,
        "spec": endpoint.stored_spec,
        "url": origins.origin_of(tx.settings, endpoint.id) if spec.command else None,
        "state": state,
        "reason": reason,
        "wanted_replicas": endpoint.wanted_replicas,
        "ready_replicas": len(ready),
        "replicas": listed,
        "newest_job_id": tx.scalar(job_ids.with_only_columns(func.max(Replica.job_id))),
        "price_idr_per_hour": units * endpoint.price_idr_per_gpu_hour,
        "price_change": change,
        "cost_idr": cost_idr,
        "refunded_idr": refunded_idr,
        "created_at": endpoint.created_at,
    }
    return answers.Endpoint.model_validate(endpoint.stored_spec | status)


def _state(row: Replica, job: replicas.Status) -> str:
    if row.retired_at or job.state == "stopping":
        return "retiring"
    if job.is_serving:
        return "ready"
    return "waiting" if job.state == "queued" else "starting"
