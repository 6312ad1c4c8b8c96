"""Tells nodes' and join tokens' secrets from wrong ones, many at once."""

from collections.abc import Collection

from sqlalchemy import select

from gardu_server.core.platform import Tx
from gardu_server.fleet.models import JoinToken, Node


def known(tx: Tx, secret_hashes: Collection[str]) -> set[str]:
    nodes = select(Node.credential_hash).where(Node.credential_hash.in_(secret_hashes))
    tokens = select(JoinToken.token_hash).where(
        JoinToken.token_hash.in_(secret_hashes), JoinToken.expires_at > tx.now
    )
    return set(tx.scalars(nodes.union(tokens)))
