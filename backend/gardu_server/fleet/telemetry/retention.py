"""Merges old samples into longer ones, and deletes the oldest."""

from sqlalchemy import delete, func, insert, select

from gardu_server.core import leases
from gardu_server.core.platform import Platform, Tx
from gardu_server.fleet.telemetry.models import Sample
from gardu_server.fleet.telemetry.service import sample_id

# Samples of one step, once they are this old, become samples of the next.
_TIERS = ((0, 6 * 3600, 300), (300, 7 * 86400, 3600))
_SUMS = ("seconds", "busy_seconds", "energy_joules", "hot_seconds", "power_capped_seconds")
_PEAKS = ("memory_used_mib", "temperature_c", "at_s")


def downsample(platform: Platform) -> bool:
    """Do one short transaction's worth. Return whether there was anything to do."""
    with platform.read() as tx:
        if _due(tx) is None:
            return False
    with platform.write() as tx:
        leases.lock(tx, "telemetry")
        if due := _due(tx):
            _replace(tx, *due)
    return True


def _due(tx: Tx) -> tuple[int, int, int | None] | None:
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


def _replace(tx: Tx, step_seconds: int, end_s: int, next_seconds: int | None) -> None:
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
