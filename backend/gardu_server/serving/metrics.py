"""Each endpoint's requests, minute by minute. Only counts are kept."""

import math
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import delete, select

from gardu import models as answers
from gardu.messages import Message
from gardu_server.billing.metering import usage
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import Caller
from gardu_server.serving import service
from gardu_server.serving.models import Minute, Replica

_BUCKET_RATIO = 1.1
_BUCKET = "first_token_"
_MOST_STEPS = 300
_COUNTS = ("requests", "errors", "refused", "input_tokens", "output_tokens")


def first_token_bucket(seconds: float) -> str:
    return f"{_BUCKET}{round(math.log(max(seconds * 1000, 1), _BUCKET_RATIO))}"


def add(tx: Tx, endpoint_id: str, counts: Counter[str]) -> None:
    key = {"endpoint_id": endpoint_id, "minute": int(tx.now.timestamp() // 60)}
    tx.insert_if_absent(Minute, **key, counts={})
    row = tx.get_one(Minute, key, with_for_update=True)
    row.counts = dict(Counter(row.counts) + counts)


def forget_old(tx: Tx) -> None:
    oldest_s = tx.now.timestamp() - tx.settings.telemetry_kept_seconds
    tx.change(delete(Minute).where(Minute.minute < oldest_s // 60))


def report(
    tx: Tx, caller: Caller, name: str, start: datetime | None, end: datetime | None
) -> answers.EndpointFigures:
    endpoint, zone = service.find(tx, caller, name), tx.settings.time_zone
    end = end or tx.now + timedelta(minutes=1)
    start, end = (
        moment if moment.tzinfo else moment.replace(tzinfo=zone)
        for moment in (start or end - timedelta(days=1), end)
    )
    if start > end:
        raise Invalid("from", Message("serving.later_than_to"))
    first, stop = (math.ceil(moment.timestamp() / 60) for moment in (start, end))
    step_minutes = max(1, math.ceil((stop - first) / _MOST_STEPS))
    query = select(Minute.minute, Minute.counts).filter_by(endpoint_id=endpoint.id)
    total, steps = Counter[str](), defaultdict[int, Counter[str]](Counter)
    for minute, counts in tx.execute(query.where(Minute.minute >= first, Minute.minute < stop)):
        total.update(counts)
        steps[minute - (minute - first) % step_minutes].update(counts)
    job_ids = select(Replica.job_id).filter_by(endpoint_id=endpoint.id)
    return answers.EndpointFigures(
        **_traffic(total),
        cost_idr=usage.cost_of_jobs_idr(tx, endpoint.org_id, job_ids, start, end),
        step_seconds=step_minutes * 60,
        steps=[
            answers.TrafficStep(started_at=datetime.fromtimestamp(at * 60, UTC), **_traffic(counts))
            for at, counts in sorted(steps.items())
        ],
    )


def _traffic(counts: Counter[str]) -> dict[str, Any]:
    seconds = counts["generating_us"] / 1e6
    return {name: counts[name] for name in _COUNTS} | {
        "first_token_ms_median": _first_token_ms(counts, 0.5),
        "first_token_ms_p95": _first_token_ms(counts, 0.95),
        "output_tokens_per_s": counts["output_tokens"] / seconds if seconds else None,
    }


def _first_token_ms(counts: Counter[str], share: float) -> int | None:
    buckets = {int(k.removeprefix(_BUCKET)): n for k, n in counts.items() if k.startswith(_BUCKET)}
    left = share * sum(buckets.values())
    for bucket in sorted(buckets):
        left -= buckets[bucket]
        if left <= 0:
            return round(_BUCKET_RATIO**bucket)
    return None
