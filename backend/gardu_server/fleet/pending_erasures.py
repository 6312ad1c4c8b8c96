"""Where a Kubernetes pool may hold an organisation's files, which no pod's agent can reach."""

from datetime import timedelta

import structlog
from sqlalchemy import delete, select, update

from gardu_server.core.platform import Tx
from gardu_server.fleet.models import Pool, PoolFiles

log = structlog.get_logger()

_SHARED_CLAIM = ""  # In place of a host.
# A host that takes no pod for this long has left its cluster.
_HOST_TIMEOUT = timedelta(days=30)


def record_cache(tx: Tx, pool: Pool, org_id: str, host: str | None) -> None:
    if host and pool.provider == "kubernetes" and pool.spec.get("cache_dir"):
        tx.insert_if_absent(PoolFiles, pool=pool.name, org_id=org_id, host=host)


def record_erasure(tx: Tx, org_id: str) -> None:
    """Each pool's next sweep deletes the organisation's files."""
    for name in tx.scalars(select(Pool.name).filter_by(provider="kubernetes")).all():
        tx.insert_if_absent(PoolFiles, pool=name, org_id=org_id, host=_SHARED_CLAIM)
    tx.change(update(PoolFiles).filter_by(org_id=org_id).values(erased_at=tx.now))


def due(tx: Tx, pool: str) -> list[PoolFiles]:
    query = select(PoolFiles).filter_by(pool=pool).where(PoolFiles.erased_at.is_not(None))
    return list(tx.scalars(query))


def record_progress(tx: Tx, files: PoolFiles, *, is_done: bool) -> None:
    if not is_done:
        if files.host == _SHARED_CLAIM or tx.now - (files.erased_at or tx.now) <= _HOST_TIMEOUT:
            return
        log.warning("a host's cache was never erased", host=files.host, org_id=files.org_id)
    tx.change(delete(PoolFiles).filter_by(pool=files.pool, org_id=files.org_id, host=files.host))
