"""Where a Kubernetes pool may hold an organisation's files, which no pod's agent can reach."""

from datetime import datetime, timedelta

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Mapped

from gardu_server.core.platform import Tx
from gardu_server.core.tables import Key, Table
from gardu_server.fleet.models import Pool

SHARED_CLAIM = ""  # In place of a host.
# A host that takes no pod for this long has left its cluster.
HOST_PATIENCE = timedelta(days=30)


class Leftover(Table):
    __tablename__ = "pool_leftovers"

    pool: Mapped[Key]
    org_id: Mapped[Key]
    host: Mapped[Key]
    erased_at: Mapped[datetime | None]


def note_cache(tx: Tx, pool: Pool, org_id: str, host: str | None) -> None:
    if host and pool.provider == "kubernetes" and pool.spec.get("cache_dir"):
        tx.insert_if_absent(Leftover, pool=pool.name, org_id=org_id, host=host)


def note_erasure(tx: Tx, org_id: str) -> None:
    """Each pool's next sweep deletes them."""
    for name in tx.scalars(select(Pool.name).filter_by(provider="kubernetes")).all():
        tx.insert_if_absent(Leftover, pool=name, org_id=org_id, host=SHARED_CLAIM)
    tx.change(update(Leftover).filter_by(org_id=org_id).values(erased_at=tx.now))


def due(tx: Tx, pool: str) -> list[Leftover]:
    query = select(Leftover).filter_by(pool=pool).where(Leftover.erased_at.is_not(None))
    return list(tx.scalars(query))


def is_hopeless(tx: Tx, leftover: Leftover) -> bool:
    waited = tx.now - (leftover.erased_at or tx.now)
    return leftover.host != SHARED_CLAIM and waited > HOST_PATIENCE


def forget(tx: Tx, leftover: Leftover) -> None:
    key = {"pool": leftover.pool, "org_id": leftover.org_id, "host": leftover.host}
    tx.change(delete(Leftover).filter_by(**key))
