from datetime import datetime

from sqlalchemy import (
    JSON,
    BigInteger,
    CheckConstraint,
    ForeignKey,
    Index,
    UniqueConstraint,
    false,
    func,
    select,
)
from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.orm import Mapped, column_property, mapped_column, relationship

from gardu.messages import Message
from gardu_server.core.tables import Json, Key, Table


class Budget(Table):
    __tablename__ = "budgets"

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"), index=True)
    project: Mapped[str | None]
    member_id: Mapped[str | None] = mapped_column(ForeignKey("members.id"))
    amount_idr: Mapped[int]
    alert_percents: Mapped[list[int]] = mapped_column(JSON)
    hard_stop: Mapped[bool]

    # A running total, since every meter asks at every step.
    month: Mapped[str]
    spent_idr: Mapped[int]
    alerted_percent: Mapped[int]

    def covers(self, project: str, member_id: str) -> bool:
        return self.project in (None, project) and self.member_id in (None, member_id)

    def spent_in_idr(self, month: str) -> int:
        return self.spent_idr if self.month == month else 0


class Quota(Table):
    __tablename__ = "quotas"

    org_id: Mapped[Key] = mapped_column(ForeignKey("orgs.id"))
    max_gpus: Mapped[int | None]
    max_queued_jobs: Mapped[int | None]
    max_gpu_hours_per_month: Mapped[float | None]
    max_storage_gb: Mapped[float | None]
    max_cpus: Mapped[int | None]  # None is the platform's default.


class Share(Table):
    """A limit on the GPUs of one type, or of one project, inside the organisation's own."""

    __tablename__ = "quota_shares"

    org_id: Mapped[Key] = mapped_column(ForeignKey("orgs.id"))
    kind: Mapped[Key]  # "gpu_type" or "project".
    name: Mapped[Key]
    max_gpus: Mapped[int]


class QuotaRequest(Table):
    __tablename__ = "quota_requests"

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"), index=True)
    member_id: Mapped[str] = mapped_column(ForeignKey("members.id"))
    limit: Mapped[str]
    gpu_type: Mapped[str | None]
    project: Mapped[str | None]
    value: Mapped[float]
    reason: Mapped[str]
    state: Mapped[str] = mapped_column(index=True)
    note: Mapped[str] = mapped_column(default="")
    created_at: Mapped[datetime]
    decided_at: Mapped[datetime | None]


class Hold(Table):
    """Money set aside for a running attempt. It is still in the balance."""

    __tablename__ = "holds"
    __table_args__ = (CheckConstraint("amount_idr >= 0", name="never_negative"),)

    attempt_id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"), index=True)
    amount_idr: Mapped[int]


class Wallet(Table):
    """The ledger's running totals for one organisation, and the terms that it buys on."""

    __tablename__ = "wallets"
    __table_args__ = (CheckConstraint("balance_idr >= 0", name="never_negative"),)

    org_id: Mapped[Key] = mapped_column(ForeignKey("orgs.id"))
    balance_idr: Mapped[int] = mapped_column(default=0)
    entries: Mapped[int] = mapped_column(default=0)
    promo_idr: Mapped[int] = mapped_column(default=0)  # Of the balance.
    expiring_idr: Mapped[int] = mapped_column(default=0)  # Of the promotional credit.
    unbilled_idr: Mapped[int] = mapped_column(default=0)
    invoiced_idr: Mapped[int] = mapped_column(default=0)  # Unpaid, and before PPN.
    debt_idr: Mapped[int] = mapped_column(default=0)
    # Statements up to here are final, so no entry may count before it.
    open_from: Mapped[datetime] = mapped_column(index=True)

    discount_basis_points: Mapped[int] = mapped_column(default=0)
    credit_limit_idr: Mapped[int] = mapped_column(default=0)
    payment_days: Mapped[int] = mapped_column(default=30)
    suspension_note: Mapped[Message | None]  # An admin's, or the platform's own.
    # As of storage's last try to collect. Here, a submit learns it with no query of its own.
    owes_for_storage: Mapped[bool] = mapped_column(default=False, server_default=false())

    warned_at: Mapped[datetime | None]
    warned_below_seconds: Mapped[int | None]

    # Read with the row, and kept in step by `wallets.set_hold`.
    held_idr: Mapped[int] = column_property(
        select(func.coalesce(func.sum(Hold.amount_idr), 0).cast(BigInteger))
        .where(Hold.org_id == org_id)
        .correlate_except(Hold)
        .scalar_subquery(),
        expire_on_flush=False,
    )
    quota: Mapped[Quota | None] = relationship(
        primaryjoin="Wallet.org_id == foreign(Quota.org_id)", viewonly=True
    )
    budgets: Mapped[list[Budget]] = relationship(
        primaryjoin="Wallet.org_id == foreign(Budget.org_id)", viewonly=True, order_by=Budget.id
    )

    @hybrid_property
    def credit_used_idr(self) -> int:
        return self.unbilled_idr + self.invoiced_idr


class Entry(Table):
    """One row holds both sides, so it always balances. Triggers refuse any UPDATE or DELETE."""

    __tablename__ = "ledger"
    __table_args__ = (
        UniqueConstraint("org_id", "number"),
        Index(None, "org_id", "counts_at", "number"),
        CheckConstraint("amount_idr > 0", name="positive"),
    )

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"))
    number: Mapped[int]
    cause: Mapped[str] = mapped_column(unique=True)
    kind: Mapped[str]
    debit: Mapped[str]
    credit: Mapped[str]
    amount_idr: Mapped[int]
    promo_idr: Mapped[int]  # Of the amount.
    balance_after_idr: Mapped[int]
    job_id: Mapped[str | None]
    attempt_id: Mapped[str | None]
    note: Mapped[Message]
    at: Mapped[datetime]
    counts_at: Mapped[datetime]  # Decides its month: use is charged a little after it happens.


class Grant(Table):
    """What is left of a promotional credit that expires."""

    __tablename__ = "grants"

    entry_id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"), index=True)
    left_idr: Mapped[int]
    expires_at: Mapped[datetime]


class Price(Table):
    """It holds until the next one for the same type and region starts."""

    __tablename__ = "prices"
    __table_args__ = (Index(None, "gpu_type", "starts_at"),)

    id: Mapped[Key]
    gpu_type: Mapped[str]
    region: Mapped[str | None]
    starts_at: Mapped[datetime]
    price_idr_per_gpu_hour: Mapped[int | None]  # None ends a region's own price.
    spot_price_idr_per_gpu_hour: Mapped[int | None]  # None follows the operator's discount.

    @property
    def is_set(self) -> bool:
        return self.price_idr_per_gpu_hour is not None


class CpuPrice(Table):
    """Of jobs with no GPU. It has at most one row."""

    __tablename__ = "cpu_prices"

    id: Mapped[Key]
    price_idr_per_cpu_hour: Mapped[int]
    price_idr_per_gib_hour: Mapped[int]
    is_withdrawn: Mapped[bool]


class TaxRules(Table):
    """They hold until later ones start."""

    __tablename__ = "tax_rules"

    starts_at: Mapped[datetime] = mapped_column(primary_key=True)
    changes: Mapped[Json]  # Only what differs, so that earlier changes carry through.
