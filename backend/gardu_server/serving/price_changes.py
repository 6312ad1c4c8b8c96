"""An endpoint takes a new list price after a day's notice."""

from datetime import timedelta

from gardu_server.billing import prices
from gardu_server.core.platform import Tx
from gardu_server.identity import audit
from gardu_server.notifications.events import Event
from gardu_server.serving import service
from gardu_server.serving.models import Endpoint

NOTICE = timedelta(days=1)


def is_due(tx: Tx, endpoint: Endpoint) -> bool:
    new_idr = _new_price_idr(tx, endpoint)
    if new_idr != endpoint.next_price_idr_per_gpu_hour:
        return True
    return new_idr is not None and tx.now >= (endpoint.price_changes_at or tx.now)


def announce_or_apply(tx: Tx, endpoint: Endpoint) -> None:
    if not is_due(tx, endpoint):
        return
    new_idr = _new_price_idr(tx, endpoint)
    if new_idr is None:
        endpoint.next_price_idr_per_gpu_hour = endpoint.price_changes_at = None
    elif new_idr == endpoint.next_price_idr_per_gpu_hour:
        endpoint.price_idr_per_gpu_hour, endpoint.next_price_idr_per_gpu_hour = new_idr, None
    else:
        endpoint.next_price_idr_per_gpu_hour = new_idr
        endpoint.price_changes_at = at = tx.now + NOTICE
        change = {
            "before_idr": endpoint.price_idr_per_gpu_hour,
            "after_idr": new_idr,
            "at": at.isoformat(),
        }
        audit.record(
            tx, "system", Event.ENDPOINT_PRICE_NOTICE, endpoint.org_id, endpoint.id, **change
        )
        service.announce(tx, endpoint, Event.ENDPOINT_PRICE_NOTICE, **change)


def _new_price_idr(tx: Tx, endpoint: Endpoint) -> int | None:
    gpu_type, tier, region = endpoint.spec.price_key
    # One pass looks at every endpoint, and most of them ask the same.
    known = tx.info.setdefault("rates", {})
    key = gpu_type, tier, endpoint.org_id
    if key not in known:
        known[key] = prices.rates(tx, *key)
    rate = prices.rate_in(known[key], region)
    return rate.price_idr if rate and rate.price_idr != endpoint.price_idr_per_gpu_hour else None
