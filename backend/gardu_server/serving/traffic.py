"""What a gateway reports of its requests, about once a second."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import timedelta

from sqlalchemy import ColumnElement, delete, select

from gardu_server.core import bus
from gardu_server.core.platform import Tx
from gardu_server.serving import metrics, tokens
from gardu_server.serving.models import Gateway, KeyPace

_ALIVE = timedelta(seconds=15)
_FORGOTTEN = timedelta(days=7)
Pace = tuple[str, str]  # A key's id, and "requests" or "tokens".


@dataclass
class Batch:
    number: int
    by_endpoint: defaultdict[str, Counter[str]] = field(
        default_factory=lambda: defaultdict(Counter)
    )
    by_buyer: defaultdict[tuple[str, tokens.Tariff], Counter[str]] = field(
        default_factory=lambda: defaultdict(Counter)
    )
    spent_micro_idr: Counter[str] = field(default_factory=Counter)  # By organisation.
    paced_seconds: defaultdict[Pace, float] = field(default_factory=lambda: defaultdict(float))


def report(tx: Tx, gateway_id: str, batch: Batch, loads: dict[str, float]) -> None:
    """A batch counts once, even if it is sent again because its commit went unanswered."""
    row = tx.get(Gateway, gateway_id, with_for_update=True) or Gateway(id=gateway_id, batch=0)
    if loads.keys() - (row.loads or {}).keys():
        tx.wake(bus.ENDPOINTS)
    is_new = batch.number > row.batch
    row.batch, row.seen_at, row.loads = batch.number, tx.now, loads
    tx.add(row)
    if is_new:
        _record(tx, batch)


def report_late(tx: Tx, gateway_id: str, batch: Batch) -> None:
    """For a gateway that has ended. Once it is forgotten, nothing shows what it had reported."""
    row = tx.get(Gateway, gateway_id, with_for_update=True)
    if row and batch.number > row.batch:
        row.batch = batch.number
        _record(tx, batch)


def _record(tx: Tx, batch: Batch) -> None:
    # In one order, since other gateways lock the same rows.
    for (org_id, tariff), used in sorted(batch.by_buyer.items()):
        tokens.record(tx, org_id, tariff, used)
    for endpoint_id, counts in sorted(batch.by_endpoint.items()):
        metrics.add(tx, endpoint_id, counts)
    for (key_id, unit), seconds in sorted(batch.paced_seconds.items()):
        tx.insert_if_absent(KeyPace, key_id=key_id, unit=unit, until_s=0)
        pace = tx.get_one(KeyPace, (key_id, unit), with_for_update=True)
        pace.until_s = max(pace.until_s, tx.now.timestamp()) + seconds


def leave(tx: Tx, gateway_id: str) -> None:
    tx.change(delete(Gateway).filter_by(id=gateway_id))


def paces_until_s(tx: Tx, key_ids: Collection[str]) -> dict[Pace, float]:
    rows = tx.scalars(select(KeyPace).where(KeyPace.key_id.in_(key_ids)))
    return {(row.key_id, row.unit): row.until_s for row in rows}


def gateway_ids(tx: Tx) -> set[str]:
    return set(tx.scalars(select(Gateway.id).where(_is_alive(tx))))


def loads(tx: Tx) -> dict[str, float]:
    """By endpoint that has had a request lately, over all gateways."""
    total = defaultdict[str, float](float)
    for own in tx.scalars(select(Gateway.loads).where(_is_alive(tx))):
        for endpoint_id, load in own.items():
            total[endpoint_id] += load
    return total


def forget_old(tx: Tx) -> None:
    tx.change(delete(Gateway).where(Gateway.seen_at < tx.now - _FORGOTTEN))
    metrics.forget_old(tx)


def _is_alive(tx: Tx) -> ColumnElement[bool]:
    return Gateway.seen_at > tx.now - _ALIVE
