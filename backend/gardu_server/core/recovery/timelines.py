"""Whether this database is the installation's own, or a copy of it."""

from pathlib import Path

from sqlalchemy import func, select, text

from gardu_server.core.birth_times import birth_ns
from gardu_server.core.errors import Unavailable
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.recovery import journal
from gardu_server.core.recovery.models import Timeline

# A dump's tables get new ids. A promotion or a point-in-time recovery starts a new WAL timeline.
_POSTGRESQL_FINGERPRINT = text(
    "SELECT concat_ws(':', (SELECT system_identifier FROM pg_control_system()), "
    "(SELECT oid FROM pg_database WHERE datname = current_database()), "
    "'timeline'::regclass::oid, left(pg_walfile_name(pg_current_wal_lsn()), 8))"
)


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


def may_have_been_put_back(tx: Tx, timeline: Timeline) -> bool:
    """A copy of PostgreSQL's own files keeps the fingerprint, but its server must start anew."""
    if address(tx) is None or timeline.pulsed_at is None:
        return False
    return bool(tx.scalar(select(func.pg_postmaster_start_time() > timeline.pulsed_at)))


def is_copy(tx: Tx) -> bool:
    timeline = tx.get(Timeline, 1)
    return timeline is not None and (timeline.is_copy or timeline.fingerprint != fingerprint(tx))


def is_in_charge(platform: Platform) -> bool:
    """Whether this process may act on what a copy shares: machines, stores, mail and webhooks."""
    with platform.read() as tx:
        return platform.has_journal and not is_copy(tx)


def series_for_document(tx: Tx) -> str | None:
    """Call it once for each number that is issued."""
    timeline = tx.get(Timeline, 1)
    if timeline and timeline.fingerprint != fingerprint(tx):
        raise Unavailable("The database has just been restored. Try again shortly.")
    journal.note(tx, "document.issued")
    return timeline.series if timeline else None
