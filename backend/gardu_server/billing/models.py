from datetime import datetime

from sqlalchemy import CheckConstraint, ForeignKey, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from gardu_server.core.tables import Key, Table


class Wallet(Table):
    """The ledger's running total for one organisation."""

    __tablename__ = "wallets"
    __table_args__ = (CheckConstraint("balance_idr >= 0", name="never_negative"),)

    org_id: Mapped[Key] = mapped_column(ForeignKey("orgs.id"))
    balance_idr: Mapped[int]
    entries: Mapped[int]


class Entry(Table):
    """One row holds both sides, so the books balance. Triggers refuse any UPDATE or DELETE."""

    __tablename__ = "ledger"
    __table_args__ = (
        UniqueConstraint("org_id", "number"),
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
    balance_after_idr: Mapped[int]
    job_id: Mapped[str | None]
    attempt_id: Mapped[str | None]
    note: Mapped[str]
    at: Mapped[datetime]


class Hold(Table):
    """Money set aside for a running attempt. It is still in the balance."""

    __tablename__ = "holds"
    __table_args__ = (CheckConstraint("amount_idr >= 0", name="never_negative"),)

    attempt_id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"), index=True)
    amount_idr: Mapped[int]


class Price(Table):
    __tablename__ = "prices"

    name: Mapped[Key]
    price_idr_per_gpu_hour: Mapped[int]
    spot_price_idr_per_gpu_hour: Mapped[int | None]  # None follows the operator's discount.
