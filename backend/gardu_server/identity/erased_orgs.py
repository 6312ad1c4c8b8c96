"""Which organisations have been erased, for the nodes that may still hold their files."""

from collections.abc import Collection
from datetime import timedelta

from sqlalchemy import func, select

from gardu_server.core.platform import Tx
from gardu_server.identity.models import Org

_COUNT_LIFETIME = timedelta(seconds=5)  # Every node asks every few seconds.


def count(tx: Tx) -> int:
    query = select(func.count(Org.erased_at))
    return int(tx.platform.cached("erasures", _COUNT_LIFETIME, lambda: tx.scalar(query) or 0))


def among(tx: Tx, org_ids: Collection[str]) -> set[str]:
    return set(tx.scalars(select(Org.id).where(Org.id.in_(org_ids), Org.erased_at.is_not(None))))
