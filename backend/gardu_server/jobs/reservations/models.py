from datetime import datetime

from sqlalchemy import ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column

from gardu_server.core.tables import Json, Key, Table


class Reservation(Table):
    __tablename__ = "reservations"
    __table_args__ = (Index(None, "org_id", "id"),)

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"))
    gpu_type: Mapped[str]
    region: Mapped[str | None]
    nodes: Mapped[int]
    gpus_per_node: Mapped[int]
    is_dedicated: Mapped[bool]
    duration_seconds: Mapped[int]
    starts_at: Mapped[datetime | None]
    ends_at: Mapped[datetime | None] = mapped_column(index=True)
    price_idr: Mapped[int]
    refunded_idr: Mapped[int]
    note: Mapped[str]
    devices_by_node: Mapped[Json]  # Empty until it is booked.
    created_at: Mapped[datetime]
    booked_at: Mapped[datetime | None]
    cancelled_at: Mapped[datetime | None]
