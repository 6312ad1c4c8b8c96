from datetime import datetime

from sqlalchemy import Index
from sqlalchemy.orm import Mapped

from gardu_server.core.tables import Json, Key, Table


class AuditEntry(Table):
    """Triggers refuse any UPDATE or DELETE."""

    __tablename__ = "audit_log"
    __table_args__ = (Index(None, "org_id", "id"),)

    id: Mapped[Key]
    at: Mapped[datetime]
    actor: Mapped[str]
    action: Mapped[str]
    org_id: Mapped[str | None]
    subject: Mapped[str]
    details: Mapped[Json]
