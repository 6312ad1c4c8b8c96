"""Stores samples, reads them back, and merges and deletes them as they age."""

import math
import secrets
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, fields
from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import ScalarSelect, SQLColumnExpression, delete, func, insert, literal, select

from gardu import models as answers
from gardu.protocol.agent import GpuSample
from gardu_server.core import leases
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Platform, Tx
from gardu_server.fleet.models import GpuTotal, Sample
from gardu_server.fleet.telemetry.advice import Tally

JOULES_PER_KWH = 3_600_000
_STORED_AS_SENT = {"device", "seconds", "energy_joules", "memory_used_mib", "temperature_c"}
_TALLY = [field.name for field in fields(Tally)]
# Samples of one step, once they are this old, become samples of the next.
_TIERS = ((0, 6 * 3600, 300), (300, 7 * 86400, 3600))
_SUMS = ("seconds", "busy_seconds", "energy_joules", "hot_seconds", "power_capped_seconds")
_PEAKS = ("memory_used_mib", "temperature_c", "at_s")


class Owner(NamedTuple):
    job_id: str
    node_rank: int


class TrendPoint(NamedTuple):
    at_s: int
    utilisation_percent: float | None
    temperature_c: float | None  # The hottest GPU's.
    power_watts: float | None  # One GPU's.


def sample_id(at_s: int, device: int) -> str:
    return f"{at_s:011d}{device:04d}{secrets.randbelow(10**12):012d}"


def record(tx: Tx, node: str, samples: Sequence[GpuSample], owners: Mapping[str, Owner]) -> None:
    """`owners` are the attempts that this node may report on."""
    rows = []
    for sample in samples:
        at_s = max(0, int(tx.now.timestamp() - sample.age_ms / 1000))
        owner, percent = owners.get(sample.attempt_id or ""), sample.utilisation_percent
        derived = {
            "id": sample_id(at_s, sample.device),
            "at_s": at_s,
            "step_seconds": 0,
            "node": node,
            "job_id": owner and owner.job_id,
            "busy_seconds": None if percent is None else sample.seconds * percent / 100,
            "hot_seconds": sample.seconds * sample.hot_fraction,
            "power_capped_seconds": sample.seconds * sample.power_capped_fraction,
        }
        rows.append(sample.model_dump(include=_STORED_AS_SENT) | derived)
    if rows:
        tx.execute(insert(Sample), rows)
    for attempt_id, owner in owners.items():
        _add_to_totals(tx, attempt_id, owner, [s for s in samples if s.attempt_id == attempt_id])


def _add_to_totals(tx: Tx, attempt_id: str, owner: Owner, samples: Sequence[GpuSample]) -> None:
    key = {"attempt_id": attempt_id, "node_rank": owner.node_rank}
    stored = tx.scalars(select(GpuTotal).filter_by(**key)).all()
    by_device = defaultdict(Tally, {total.device: _tally_of(total) for total in stored})
    for sample in samples:
        by_device[sample.device].add(sample)
    for device, tally in by_device.items():
        tx.merge(GpuTotal(**key, device=device, **asdict(tally)))


def _tally_of(total: GpuTotal) -> Tally:
    return Tally(*(getattr(total, name) for name in _TALLY))


def gpus_idle_for(tx: Tx, attempt_id: str, node_ranks: Collection[int], seconds: int) -> int:
    query = select(func.count()).where(
        GpuTotal.attempt_id == attempt_id,
        GpuTotal.node_rank.in_(node_ranks),
        GpuTotal.idle_streak_seconds >= seconds,
    )
    return tx.scalar(query) or 0


def tallies(tx: Tx, attempt_ids: Collection[str]) -> dict[str, dict[tuple[int, int], Tally]]:
    """For each attempt, by node rank and device."""
    found: dict[str, dict[tuple[int, int], Tally]] = defaultdict(dict)
    if attempt_ids:
        for total in tx.scalars(select(GpuTotal).where(GpuTotal.attempt_id.in_(attempt_ids))):
            found[total.attempt_id][total.node_rank, total.device] = _tally_of(total)
    return found


def joules_of(attempt_id: SQLColumnExpression[str]) -> ScalarSelect[float | None]:
    """For another feature's query: the energy of the attempt in each of its rows."""
    of_attempt = select(func.sum(GpuTotal.energy_joules)).where(GpuTotal.attempt_id == attempt_id)
    return of_attempt.correlate_except(GpuTotal).scalar_subquery()


def list_samples(tx: Tx, paging: PageRequest, **of: str) -> Rows[answers.Sample]:
    """Of one `job_id` or one `node`, which the caller may see."""
    rows = paginate(tx, select(Sample).filter_by(**of), Sample.id, paging, newest_first=True)
    return Rows([_view(row) for row in rows.items], rows.next_cursor)


def trend(tx: Tx, points: int, **of: str) -> list[TrendPoint]:
    """One job's or one node's GPUs together, in about so many steps of time."""
    span = select(func.min(Sample.id), func.max(Sample.id)).filter_by(**of)
    first_id, last_id = tx.execute(span).one()
    if first_id is None or last_id is None:
        return []
    seconds = max((int(last_id[:11]) - int(first_id[:11])) / points, tx.settings.telemetry_seconds)
    step = Sample.at_s // literal(math.ceil(seconds), literal_execute=True)
    total_seconds = func.nullif(func.sum(Sample.seconds), 0)
    query = select(
        func.max(Sample.at_s),
        100 * func.sum(Sample.busy_seconds) / total_seconds,
        func.max(Sample.temperature_c),
        func.sum(Sample.energy_joules) / total_seconds,
    )
    return list(
        map(TrendPoint._make, tx.execute(query.filter_by(**of).group_by(step).order_by(step)))
    )


def temperatures_c(tx: Tx) -> dict[tuple[str, int], float]:
    """Lately, by node and device."""
    since_s = int(tx.now.timestamp() - 2 * max(tx.settings.telemetry_seconds, 15))
    query = select(Sample.node, Sample.device, func.max(Sample.temperature_c))
    query = query.where(Sample.step_seconds == 0, Sample.at_s >= since_s)
    rows = tx.connection().execute(query.group_by(Sample.node, Sample.device))
    return {(node, device): heat for node, device, heat in rows if heat is not None}


def _view(row: Sample) -> answers.Sample:
    def per(figure: float | None, divisor: float) -> float | None:
        return None if figure is None else figure / divisor

    derived = {
        "at": datetime.fromtimestamp(row.at_s, UTC),
        "utilisation_percent": per(row.busy_seconds, row.seconds / 100),
        "power_watts": per(row.energy_joules, row.seconds),
        "energy_kwh": per(row.energy_joules, JOULES_PER_KWH),
    }
    return answers.Sample.model_validate(vars(row) | derived)


def downsample(platform: Platform) -> bool:
    """Merge or delete one batch of old samples. Return whether there was anything to do."""
    with platform.read() as tx:
        if _next_to_merge(tx) is None:
            return False
    with platform.write() as tx:
        leases.lock(tx, "telemetry")
        if due := _next_to_merge(tx):
            _merge(tx, *due)
    return True


def _next_to_merge(tx: Tx) -> tuple[int, int, int | None] | None:
    """A step, the time up to which its samples are to go, and the step that they become."""
    now_s, kept_seconds = tx.now.timestamp(), tx.settings.telemetry_kept_seconds
    for step_seconds, age_seconds, next_seconds in (*_TIERS, (3600, kept_seconds, 3600)):
        oldest_s = tx.scalar(select(func.min(Sample.at_s)).filter_by(step_seconds=step_seconds))
        if oldest_s is not None:
            end_s = (oldest_s // next_seconds + 1) * next_seconds
            if end_s <= now_s - kept_seconds:
                return step_seconds, end_s, None
            if end_s <= now_s - age_seconds:
                return step_seconds, end_s, next_seconds
    return None


def _merge(tx: Tx, step_seconds: int, end_s: int, next_seconds: int | None) -> None:
    old = Sample.step_seconds == step_seconds, Sample.at_s < end_s
    if next_seconds:
        key = Sample.node, Sample.device, Sample.job_id
        sums = (func.sum(getattr(Sample, name)).label(name) for name in _SUMS)
        peaks = (func.max(getattr(Sample, name)).label(name) for name in _PEAKS)
        merged = [
            row._asdict() | {"id": sample_id(row.at_s, row.device), "step_seconds": next_seconds}
            for row in tx.execute(select(*key, *sums, *peaks).where(*old).group_by(*key))
        ]
        tx.execute(insert(Sample), merged)
    tx.change(delete(Sample).where(*old))
