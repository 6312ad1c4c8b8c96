"""How a machine becomes a node: a single-use token, traded for a credential of its own."""

from datetime import timedelta

from sqlalchemy import delete, select

from gardu import models as answers
from gardu.protocol import Join
from gardu_server.accounts.access import Caller
from gardu_server.audit import service as audit
from gardu_server.core.errors import Conflict, Unauthenticated
from gardu_server.core.ids import hash_secret, new_id, new_secret
from gardu_server.core.platform import Tx
from gardu_server.fleet.models import JoinToken, Node
from gardu_server.fleet.nodes import Location, NodeState


def create_token(
    tx: Tx,
    caller: Caller,
    region: str | None = None,
    location: Location | None = None,
    *,
    for_node_id: str | None = None,
) -> answers.JoinToken:
    caller.require_admin()
    tx.change(delete(JoinToken).where(JoinToken.expires_at <= tx.now))
    secret = new_secret("join")
    token = JoinToken(
        token_hash=hash_secret(secret),
        region=region or tx.settings.region,
        for_node_id=for_node_id,
        **(location or Location())._asdict(),
        expires_at=tx.now + timedelta(seconds=tx.settings.join_token_seconds),
    )
    tx.add(token)
    audit.record(
        tx, caller.actor, "join_token.created", None, for_node_id or "any node", region=token.region
    )
    return answers.JoinToken(token=secret, expires_at=token.expires_at)


def join(tx: Tx, request: Join) -> None:
    credential_hash = hash_secret(request.credential)
    token = tx.get(JoinToken, hash_secret(request.token), with_for_update=True)
    if known := tx.scalar(select(Node).filter_by(credential_hash=credential_hash)):
        if known.name != request.name:
            raise Conflict(
                f"This data folder is the node '{known.name}'. Use that name, or a new folder."
            )
        if token:
            tx.delete(token)
        return
    if token is None or token.expires_at <= tx.now:
        raise Unauthenticated(
            "This join token is wrong, used or expired. Get one with 'gardu admin join-token'."
        )
    tx.insert_if_absent(
        Node,
        id=new_id("node"),
        name=request.name,
        state=NodeState.PROVISIONING,
        region=token.region,
        gpus=0,
    )
    node = tx.scalars(
        select(Node).filter_by(name=request.name).with_for_update(key_share=True)
    ).one()
    if token.for_node_id not in (None, node.id):
        raise Unauthenticated("This join token was made for another node.")
    if token.for_node_id is None:
        if node.state != NodeState.REMOVED and (node.pool or node.connection_id):
            raise Conflict(f"There is a node '{node.name}' already. Choose another --name.")
        node.state, node.region = NodeState.PROVISIONING, token.region
        node.fabric, node.leaf, node.nvlink_domain = token.fabric, token.leaf, token.nvlink_domain
        node.pool = node.machine = None
    node.credential_hash = credential_hash
    tx.delete(token)
    audit.record(tx, "system", "node.joined", None, node.id, name=node.name)


def authenticate(tx: Tx, credential: str) -> str:
    """Return the id of the node that the credential speaks for."""
    node_id = tx.scalar(select(Node.id).filter_by(credential_hash=hash_secret(credential)))
    if node_id is None:
        raise Unauthenticated("This node's credential is not known here. Join with a new token.")
    return node_id
