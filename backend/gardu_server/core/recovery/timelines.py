"""Whether this database is the installation's own, or a copy of it."""

from datetime import datetime
from pathlib import Path
from typing import Any

from sqlalchemy import JSON, func, select, text
from sqlalchemy.orm import Mapped, mapped_column

from gardu.messages import Message
from gardu_server.core.birth_times import birth_ns
from gardu_server.core.errors import Unavailable
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.recovery import journal
from gardu_server.core.tables import Table

# A dump's tables get new ids. A promotion or a point-in-time recovery starts a new WAL timeline.
_POSTGRESQL_FINGERPRINT = text(
    "SELECT concat_ws(':', (SELECT system_identifier FROM pg_control_system()), "
    "(SELECT oid FROM pg_database WHERE datname = current_database()), "
    "'timeline'::regclass::oid, left(pg_walfile_name(pg_current_wal_lsn()), 8))"
)


class Timeline(Table):
    """One row. A database that has been restored or copied starts a new timeline."""

    __tablename__ = "timeline"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    name: Mapped[str]  # Also its folder in the journal.
    fingerprint: Mapped[str]  # Of the database that it began in.
    store_folder: Mapped[str | None]  # Of the store that has its journal. None for a bucket.
    started_ns: Mapped[int]  # When that store got its first file. A copied store differs.
    pulse: Mapped[int]  # A heartbeat. An older database's is behind the one in the journal.
    pulsed_at: Mapped[datetime | None]
    address: Mapped[str | None]  # Of PostgreSQL, at that pulse.
    series: Mapped[str | None]  # Part of its invoice numbers, so that none is issued twice.
    is_copy: Mapped[bool]  # Until it takes over.
    ancestors: Mapped[list[dict[str, Any]]] = mapped_column(JSON)  # Those not yet taken over from.


def current(tx: Tx) -> Timeline | None:
    """None until a server has run."""
    return tx.get(Timeline, 1)


def fingerprint(tx: Tx) -> str:
    """What a copy of the database does not share with it."""
    url = tx.platform.engines.writer.url
    if url.get_backend_name() == "sqlite":
        return fingerprint_of_file(Path(str(url.database)))
    return str(tx.scalar(_POSTGRESQL_FINGERPRINT))


def fingerprint_of_file(database: Path) -> str:
    # An inode's number is used again, but no copy keeps a file's birth time.
    marker = database.with_name(f"{database.name}-id")
    if not marker.exists():
        marker.open("a").close()
    return f"{database.stat().st_ino}:{birth_ns(marker)}"


def address(tx: Tx) -> str | None:
    """None for SQLite."""
    url = tx.platform.engines.writer.url
    if url.get_backend_name() == "sqlite":
        return None
    return f"{url.host or url.query.get('host')}:{url.port or 5432}/{url.database}"


def has_failed_over(tx: Tx, timeline: Timeline) -> bool:
    """Whether another PostgreSQL answers at the address where the original did."""
    is_same_address = timeline.address is not None and timeline.address == address(tx)
    return is_same_address and timeline.fingerprint != fingerprint(tx)


def has_restarted_since_pulse(tx: Tx, timeline: Timeline) -> bool:
    """A copy of PostgreSQL's own files keeps the fingerprint, but its server must start anew."""
    if address(tx) is None or timeline.pulsed_at is None:
        return False
    return bool(tx.scalar(select(func.pg_postmaster_start_time() > timeline.pulsed_at)))


def has_moved(tx: Tx) -> bool:
    """Whether this is another database than the one that the timeline began in."""
    timeline = current(tx)
    return timeline is not None and timeline.fingerprint != fingerprint(tx)


def is_copy(tx: Tx) -> bool:
    timeline = current(tx)
    return timeline is not None and (timeline.is_copy or has_moved(tx))


def is_in_charge(platform: Platform) -> bool:
    """Whether this process may act on what a copy shares: machines, stores, mail and webhooks."""
    with platform.read() as tx:
        return platform.has_journal and not is_copy(tx)


def series_for_document(tx: Tx) -> str | None:
    """Call it once for each number that is issued."""
    timeline = current(tx)
    if has_moved(tx):
        raise Unavailable(Message("ops.just_restored"))
    journal.record(tx, "document.issued")
    return timeline.series if timeline else None
