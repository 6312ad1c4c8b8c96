from datetime import date, datetime

from sqlalchemy import ForeignKey, Index, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from gardu_server.core.tables import Json, Key, Table


class Profile(Table):
    __tablename__ = "billing_profiles"

    org_id: Mapped[Key] = mapped_column(ForeignKey("orgs.id"))
    name: Mapped[str | None]
    address: Mapped[str]
    email: Mapped[str | None]
    npwp: Mapped[str | None]
    nik: Mapped[str | None]
    nitku: Mapped[str | None]
    buyer_type: Mapped[str]
    language: Mapped[str]


class Sale(Table):
    """What an invoice is for, and how it stands. Its documents never change."""

    __tablename__ = "sales"

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"), index=True)
    top_up_id: Mapped[str | None]
    month: Mapped[str | None]
    invoice_id: Mapped[str | None]  # The latest, where one has replaced another.
    levy: Mapped[Json]  # `tax.Levy`.
    credited_price_idr: Mapped[int]
    settlement: Mapped[Json | None]
    is_open: Mapped[bool] = mapped_column(index=True)  # Something is yet to be paid.
    due_on: Mapped[date | None]
    remind_at: Mapped[datetime | None] = mapped_column(index=True)


class Document(Table):
    """Triggers refuse any UPDATE or DELETE."""

    __tablename__ = "documents"
    __table_args__ = (UniqueConstraint("kind", "year", "sequence"), Index(None, "org_id", "id"))

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"))
    sale_id: Mapped[str] = mapped_column(ForeignKey("sales.id"), index=True)
    kind: Mapped[str]
    year: Mapped[int]
    sequence: Mapped[int]
    issued_at: Mapped[datetime] = mapped_column(index=True)
    content: Mapped[Json]  # `documents.Content`.


class Statement(Table):
    """A closed month. Triggers refuse any UPDATE or DELETE."""

    __tablename__ = "statements"

    org_id: Mapped[Key] = mapped_column(ForeignKey("orgs.id"))
    month: Mapped[Key]
    content: Mapped[Json]  # `statements.Content`.


class TopUp(Table):
    __tablename__ = "top_ups"
    __table_args__ = (Index(None, "org_id", "id"), Index(None, "state", "org_id"))

    id: Mapped[Key]  # Also its order id at the gateway.
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"))
    method: Mapped[str]
    levy: Mapped[Json]  # `tax.Levy`, fixed when it is made.
    state: Mapped[str]  # A paid one is shown as reversed once its sale is credited in full.
    reason: Mapped[str | None]  # Why it is unpaid, unless the customer cancelled it.
    # For a payment that did not match its order: the top-up that the gateway knows it under.
    order_id: Mapped[str | None] = mapped_column(index=True)
    sale_id: Mapped[str | None] = mapped_column(ForeignKey("sales.id"))
    payment_url: Mapped[str | None]
    created_at: Mapped[datetime]
    expires_at: Mapped[datetime | None]
    paid_at: Mapped[datetime | None]

    # The gateway is polled in case a notification is lost: less often as the last change recedes.
    news_at: Mapped[datetime]
    ask_at: Mapped[datetime | None] = mapped_column(index=True)


class Payment(Table):
    """A try at the gateway that succeeded. An order may have many that did not."""

    __tablename__ = "payments"

    transaction_id: Mapped[Key]
    top_up_id: Mapped[str] = mapped_column(ForeignKey("top_ups.id"), index=True)
    sale_id: Mapped[str | None] = mapped_column(ForeignKey("sales.id"))  # None if not sold.
