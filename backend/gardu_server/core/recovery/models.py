from datetime import datetime
from typing import Any

from sqlalchemy import JSON
from sqlalchemy.orm import Mapped, mapped_column

from gardu_server.core.tables import Key, Table


class Timeline(Table):
    """One row. A database that has been restored or copied starts a new timeline."""

    __tablename__ = "timeline"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    name: Mapped[str]  # Also its folder in the journal.
    fingerprint: Mapped[str]  # Of the database that it began in.
    store_folder: Mapped[str | None]  # Of the store that has its journal. None for a bucket.
    started_ns: Mapped[int]  # When that store got its first file. A copied store differs.
    pulse: Mapped[int]  # Counts up here and then in the journal, so an older database shows.
    pulsed_at: Mapped[datetime | None]
    address: Mapped[str | None]  # Of PostgreSQL, at that pulse.
    series: Mapped[str | None]  # In the numbers of its documents.
    is_copy: Mapped[bool]  # Until it takes over.
    ancestors: Mapped[list[dict[str, Any]]] = mapped_column(JSON)  # That it has not replaced yet.


class JournalEntry(Table):
    """A change that a restore must not undo. It holds ids, and nobody's words."""

    __tablename__ = "journal_entries"

    id: Mapped[Key]
    action: Mapped[str]
    subject: Mapped[str]
    role: Mapped[str | None]
    is_saved: Mapped[bool] = mapped_column(index=True)  # In the store.


class Unconfirmed(Table):
    """A key, member, admin or node that a restore brought back, and that may have been revoked."""

    __tablename__ = "unconfirmed"

    id: Mapped[Key]
    kind: Mapped[str]
    org_id: Mapped[str | None]
