from datetime import datetime
from typing import Any

from sqlalchemy import JSON, ForeignKey, Index, LargeBinary
from sqlalchemy.orm import Mapped, mapped_column

from gardu_server.core.tables import Json, Key, Table


class Webhook(Table):
    __tablename__ = "webhooks"

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"), index=True)
    url: Mapped[str]
    events: Mapped[list[str]] = mapped_column(JSON)
    is_enabled: Mapped[bool]
    sealed_secrets: Mapped[bytes] = mapped_column(LargeBinary)  # "current", and maybe "previous".
    rotated_at: Mapped[datetime | None]
    created_at: Mapped[datetime]


class Delivery(Table):
    """One event on its way to one webhook."""

    __tablename__ = "deliveries"
    __table_args__ = (Index(None, "webhook_id", "id"),)

    id: Mapped[Key]
    org_id: Mapped[str]
    webhook_id: Mapped[str] = mapped_column(ForeignKey("webhooks.id"))
    type: Mapped[str]
    payload: Mapped[Json]
    state: Mapped[str]
    tries: Mapped[list[dict[str, Any]]] = mapped_column(JSON)
    failures: Mapped[int]  # Since it was made or replayed.
    next_try_at: Mapped[datetime | None] = mapped_column(index=True)
    created_at: Mapped[datetime] = mapped_column(index=True)


class Mail(Table):
    """An event to be sent by email. Its text and recipients are chosen when it is sent."""

    __tablename__ = "mails"
    __table_args__ = (Index(None, "org_id", "type", "created_at"),)

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"))
    member_id: Mapped[str | None]
    type: Mapped[str]
    data: Mapped[Json]
    failures: Mapped[int]
    next_try_at: Mapped[datetime | None] = mapped_column(index=True)
    created_at: Mapped[datetime]
