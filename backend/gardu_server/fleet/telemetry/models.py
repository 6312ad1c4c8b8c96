from sqlalchemy import ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column

from gardu_server.core.tables import Key, Table


class Sample(Table):
    """One GPU through one stretch of time. Each figure is a sum or a peak, so rows can merge."""

    __tablename__ = "gpu_samples"
    __table_args__ = (
        Index(None, "step_seconds", "at_s"),
        Index(None, "job_id", "id"),
        Index(None, "node", "id"),
    )

    id: Mapped[Key]  # Sorts by time.
    at_s: Mapped[int]
    step_seconds: Mapped[int]  # 0 as the node sent it.
    node: Mapped[str]
    device: Mapped[int]
    job_id: Mapped[str | None]
    seconds: Mapped[float]
    busy_seconds: Mapped[float | None]
    energy_joules: Mapped[float | None]
    hot_seconds: Mapped[float]
    power_capped_seconds: Mapped[float]
    memory_used_mib: Mapped[int | None]
    temperature_c: Mapped[float | None]


class GpuTotal(Table):
    """One GPU through one attempt. It outlives the samples; `advice.Tally` has its meaning."""

    __tablename__ = "gpu_totals"

    attempt_id: Mapped[Key] = mapped_column(ForeignKey("attempts.id"))
    node_rank: Mapped[int] = mapped_column(primary_key=True)
    device: Mapped[int] = mapped_column(primary_key=True)
    samples: Mapped[int]
    seconds: Mapped[float]
    energy_joules: Mapped[float | None]
    idle_seconds: Mapped[float]
    idle_streak_seconds: Mapped[float]
    working_seconds: Mapped[float]
    busy_seconds: Mapped[float]
    clock_seconds: Mapped[float]
    starved_seconds: Mapped[float]
    throttled_seconds: Mapped[float]
