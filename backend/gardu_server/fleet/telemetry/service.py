"""Stores samples, and reads them back."""

import math
import secrets
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, fields
from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import ScalarSelect, SQLColumnExpression, func, insert, literal, select

from gardu import models as answers
from gardu.protocol.agent import GpuSample
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.fleet.telemetry.advice import Tally
from gardu_server.fleet.telemetry.models import GpuTotal, Sample

JOULES_PER_KWH = 3_600_000
_STORED_AS_SENT = {"device", "seconds", "energy_joules", "memory_used_mib", "temperature_c"}
_TALLY = [field.name for field in fields(Tally)]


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
    totals = {total.device: total for total in tx.scalars(select(GpuTotal).filter_by(**key))}
    for sample in samples:
        if sample.device not in totals:
            totals[sample.device] = GpuTotal(**key, device=sample.device, **asdict(Tally()))
            tx.add(totals[sample.device])
        total = totals[sample.device]
        tally = _tally_of(total).plus(sample)
        for name in _TALLY:
            setattr(total, name, getattr(tally, name))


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
