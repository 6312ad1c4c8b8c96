"""The nodes' shared mounts, and which node looks after each."""

from sqlalchemy import func, select

from gardu_server.core.platform import Tx
from gardu_server.fleet.models import Node, Pool


def of_node(tx: Tx, node_id: str) -> str | None:
    node = tx.get_one(Node, node_id)
    return node.mount_id if node.has_shared_dir else None


def only_one_by_region(tx: Tx) -> dict[str, str]:
    """For each region whose connected nodes have one mount among them, that mount."""
    query = select(Node.region, func.min(Node.mount_id)).group_by(Node.region)
    query = query.where(Node.has_shared_dir, Node.connection_id.is_not(None))
    query = query.where(Node.attempt_id.is_(None)).having(func.count(Node.mount_id.distinct()) == 1)
    return {row[0]: row[1] for row in tx.rows(query)}


def in_care_of(tx: Tx, node_id: str) -> str | None:
    """Its mount, if it is the first of the mount's connected nodes. One walk of it is enough."""
    node = tx.get_one(Node, node_id)
    if not (node.has_shared_dir and node.mount_id):
        return None
    # A pod sees only its own job's folder, and may run a customer's image.
    if node.pool and tx.get_one(Pool, node.pool).provider == "kubernetes":
        return None
    peers = select(Node.id).filter_by(mount_id=node.mount_id).where(Node.connection_id.is_not(None))
    return node.mount_id if tx.scalar(peers.order_by(Node.id).limit(1)) == node_id else None
