"""Which node looks after the checkpoints on a shared mount."""

from sqlalchemy import select

from gardu_server.core.platform import Tx
from gardu_server.fleet.models import Node, Pool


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
