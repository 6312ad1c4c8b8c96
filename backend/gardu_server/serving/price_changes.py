"""An endpoint follows the price list, a day later."""

from datetime import timedelta

from gardu_server.billing import prices
from gardu_server.core.platform import Tx
from gardu_server.identity.audit import service as audit
from gardu_server.notifications.events import Event
from gardu_server.serving import service
from gardu_server.serving.models import Endpoint

NOTICE = timedelta(days=1)


def is_due(tx: Tx, endpoint: Endpoint) -> bool:
    coming_idr = _coming_idr(tx, endpoint)
    if coming_idr != endpoint.next_price_idr_per_gpu_hour:
        return True
    return coming_idr is not None and tx.now >= (endpoint.price_changes_at or tx.now)


def follow(tx: Tx, endpoint: Endpoint) -> None:
    if not is_due(tx, endpoint):
        return
    coming_idr = _coming_idr(tx, endpoint)
    if coming_idr is None:
        endpoint.next_price_idr_per_gpu_hour = endpoint.price_changes_at = None
    elif coming_idr == endpoint.next_price_idr_per_gpu_hour:
        endpoint.price_idr_per_gpu_hour, endpoint.next_price_idr_per_gpu_hour = coming_idr, None
    else:
        endpoint.next_price_idr_per_gpu_hour = coming_idr
        endpoint.price_changes_at = at = tx.now + NOTICE
        change = {
            "before_idr": endpoint.price_idr_per_gpu_hour,
            "after_idr": coming_idr,
            "at": at.isoformat(),
        }
        audit.record(
            tx, "system", Event.ENDPOINT_PRICE_NOTICE, endpoint.org_id, endpoint.id, **change
        )
        service.announce(tx, endpoint, Event.ENDPOINT_PRICE_NOTICE, **change)


def _coming_idr(tx: Tx, endpoint: Endpoint) -> int | None:
    gpu_type, tier, region = service.goods_of(endpoint.spec)
    # One pass looks at every endpoint, and most of them ask the same.
    known = tx.info.setdefault("rates", {})
    if (key := (gpu_type, tier, endpoint.org_id)) not in known:
        known[key] = prices.rates(tx, *key)
    rate = prices.rate_in(known[key], region)
    return rate.price_idr if rate and rate.price_idr != endpoint.price_idr_per_gpu_hour else None
