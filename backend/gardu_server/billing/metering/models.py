from datetime import datetime

from sqlalchemy import ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column, relationship

from gardu_server.billing.metering.rules import Terms
from gardu_server.billing.models import Hold
from gardu_server.core.tables import Key, Table


class Meter(Table):
    """One attempt's running totals."""

    __tablename__ = "meters"
    __table_args__ = (Index(None, "org_id", "closed_at"),)

    attempt_id: Mapped[Key] = mapped_column(ForeignKey("attempts.id"))
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"))
    job_id: Mapped[str] = mapped_column(index=True)
    job_name: Mapped[str]
    project: Mapped[str]
    member_id: Mapped[str]
    labels: Mapped[str]  # Sorted JSON, as text so that reports can group by it.
    region: Mapped[str]
    gpu_type: Mapped[str]
    tier: Mapped[str]  # The job's, or "reserved" inside a reservation.
    gpus: Mapped[int]
    price_idr_per_gpu_hour: Mapped[int]
    list_price_idr_per_gpu_hour: Mapped[int]
    # Of a job with no GPU, on all its nodes together.
    millicpus: Mapped[int] = mapped_column(default=0, server_default="0")  # As `max_cpus` counts.
    cpu_idr_per_hour: Mapped[int] = mapped_column(default=0, server_default="0")
    list_cpu_idr_per_hour: Mapped[int] = mapped_column(default=0, server_default="0")
    grace_seconds: Mapped[int]
    runtime_left_seconds: Mapped[int | None]
    cost_left_idr: Mapped[int | None]

    started_at: Mapped[datetime | None]
    seconds: Mapped[int] = mapped_column(default=0)
    cost_idr: Mapped[int] = mapped_column(default=0)
    refunded_idr: Mapped[int] = mapped_column(default=0)
    paid_idr: Mapped[int] = mapped_column(default=0)  # Neither promotional nor refunded.
    funded_seconds: Mapped[int] = mapped_column(default=0)
    due_at: Mapped[datetime | None] = mapped_column(index=True)
    closed_at: Mapped[datetime | None]
    hold: Mapped[Hold | None] = relationship(
        primaryjoin="Meter.attempt_id == foreign(Hold.attempt_id)", cascade="all, delete-orphan"
    )

    @property
    def terms(self) -> Terms:
        return Terms(
            self.gpus,
            self.price_idr_per_gpu_hour,
            self.grace_seconds,
            self.runtime_left_seconds,
            self.cost_left_idr,
            self.cpu_idr_per_hour,
        )


class RecentUse(Table):
    """For fair share: a moving average of the GPUs that an organisation has had in use."""

    __tablename__ = "recent_use"

    org_id: Mapped[Key] = mapped_column(ForeignKey("orgs.id"))
    gpu_type: Mapped[Key]
    tier: Mapped[Key]
    gpus: Mapped[float]
    at: Mapped[datetime]


class Refund(Table):
    """Time that the platform lost. What is past the daily cap waits for an admin."""

    __tablename__ = "refunds"
    __table_args__ = (Index(None, "org_id", "created_at"),)

    id: Mapped[Key]
    attempt_id: Mapped[str] = mapped_column(ForeignKey("meters.attempt_id"), unique=True)
    org_id: Mapped[str]
    job_id: Mapped[str]
    cause: Mapped[str]
    seconds: Mapped[int]
    amount_idr: Mapped[int]
    automatic_idr: Mapped[int]
    paid_idr: Mapped[int]
    state: Mapped[str]
    note: Mapped[str]
    created_at: Mapped[datetime]


class UsageRecord(Table):
    """The seconds [first_second, end_second) of an attempt. Triggers refuse any change."""

    __tablename__ = "usage_records"
    __table_args__ = (Index(None, "org_id", "period"),)

    attempt_id: Mapped[Key] = mapped_column(ForeignKey("meters.attempt_id"))
    first_second: Mapped[int] = mapped_column(primary_key=True)
    end_second: Mapped[int]
    org_id: Mapped[str]
    period: Mapped[int]  # Quarter hours since 1970.
    gpu_seconds: Mapped[int]
    cost_idr: Mapped[int]
    written_off_idr: Mapped[int]
