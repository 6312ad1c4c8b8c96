"""How a machine becomes a node: a single-use token, Gardu as a wheel, and then a credential."""

import base64
import hashlib
import io
import zipfile
from collections.abc import Collection
from datetime import timedelta
from functools import cache
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

from sqlalchemy import delete, select

from gardu import models as answers
from gardu.messages import Message
from gardu.protocol.agent import Join
from gardu_server.core.errors import Conflict, Invalid, Unauthenticated, Unavailable
from gardu_server.core.ids import hash_secret, new_id, new_secret
from gardu_server.core.platform import Tx
from gardu_server.core.recovery import journal, unconfirmed
from gardu_server.fleet import nodes, pools
from gardu_server.fleet.models import JoinToken, Node, Pool
from gardu_server.fleet.nodes import Location, NodeState
from gardu_server.identity import audit, keys
from gardu_server.identity.permissions import Caller

_BAD_TOKEN = Message("fleet.bad_join_token")
_PACKAGES = ("gardu", "gardu_agent", "gardu_migrations", "gardu_server", "gardu_worker")
_WHEEL = "Wheel-Version: 1.0\nGenerator: gardu\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def create_token(
    tx: Tx,
    caller: Caller,
    region: str | None = None,
    location: Location | None = None,
    pool: str | None = None,
) -> answers.JoinToken:
    caller.require_admin()
    location = location or Location()
    if pool:
        found = _manual_pool(tx, pool)
        its_region = found.spec["region"]
        if region not in (None, its_region):
            raise Invalid("region", Message("fleet.region_of_pool", region=its_region, pool=pool))
        region = its_region
        location = location._replace(fabric=location.fabric or pools.fabric_of(found))
    tx.change(delete(JoinToken).where(JoinToken.expires_at <= tx.now).filter_by(for_node_id=None))
    secret = new_secret("join")
    token = JoinToken(
        token_hash=hash_secret(secret),
        region=region or tx.settings.region,
        pool=pool,
        **location._asdict(),
        expires_at=tx.now + timedelta(seconds=tx.settings.join_token_seconds),
    )
    tx.add(token)
    audit.record(tx, caller.actor, "join_token.created", None, pool or "fleet", region=token.region)
    return answers.JoinToken(token=secret, expires_at=token.expires_at)


def token_for(tx: Tx, node: Node, seconds: int) -> str:
    """One with which only this node of a pool can join."""
    secret, expires_at = new_secret("join"), tx.now + timedelta(seconds=seconds)
    key = {"token_hash": hash_secret(secret), "for_node_id": node.id}
    tx.add(JoinToken(**key, region=node.region, expires_at=expires_at))
    return secret


def require_token(tx: Tx, secret: str) -> JoinToken:
    token = tx.get(JoinToken, hash_secret(secret), populate_existing=True)
    if token is None or token.expires_at <= tx.now:
        raise Unauthenticated(_BAD_TOKEN)
    return token


def join(tx: Tx, request: Join) -> None:
    credential_hash = hash_secret(request.credential)
    spend_token = delete(JoinToken).filter_by(token_hash=hash_secret(request.token))
    if known := tx.scalar(select(Node).filter_by(credential_hash=credential_hash)):
        if known.name != request.name:
            raise Conflict(Message("fleet.folder_is_other_node", node=known.name))
        if tx.change(spend_token) and known.machine is None:
            journal.record(tx, "join_token.spent")
        return
    token = require_token(tx, request.token)
    fresh = {"id": new_id("node"), "state": NodeState.REMOVED, "region": token.region}
    tx.insert_if_absent(Node, name=request.name, **fresh)
    [node] = nodes.lock(tx, Node.name == request.name)
    if token.for_node_id not in (None, node.id):
        raise Unauthenticated(Message("fleet.token_for_other_node"))
    if not tx.change(spend_token):
        raise Unauthenticated(_BAD_TOKEN)
    if token.for_node_id is None:
        _join_by_hand(tx, node, token)
    tx.change(delete(JoinToken).filter_by(for_node_id=node.id))
    node.credential_hash = credential_hash
    unconfirmed.lift(tx, node.id)
    if node.attempt_id is None:  # Or it goes with its attempt.
        journal.record(tx, "node.joined", node.id)
    audit.record(tx, "system", "node.joined", None, node.id, name=node.name)


def _join_by_hand(tx: Tx, node: Node, token: JoinToken) -> None:
    if node.machine is not None or node.connection_id:
        raise Conflict(Message("fleet.node_exists", node=node.name))
    nodes.reset(node, NodeState.PROVISIONING, token.pool)
    node.region, node.fabric = token.region, token.fabric
    node.leaf, node.nvlink_domain = token.leaf, token.nvlink_domain
    if token.pool:
        spec = _manual_pool(tx, token.pool).spec
        node.gpu_type, node.gpus = spec["gpu_type"], spec["gpus_per_node"]


def _manual_pool(tx: Tx, name: str) -> Pool:
    pool = tx.get(Pool, name)
    if pool is None or pool.provider != pools.MANUAL or pool.deleted_at:
        raise Invalid("pool", Message("fleet.not_a_manual_pool", pool=name))
    return pool


def authenticate(tx: Tx, credential: str) -> str:
    """Return the id of the node that the credential belongs to."""
    # Asked first, since a restore may commit between two queries.
    is_blank = tx.scalar(select(Node.id).limit(1)) is None and not keys.any_issued(tx)
    if is_blank:  # An agent that is turned away ends its jobs.
        raise Unavailable(Message("fleet.installation_empty"))
    node_id = tx.scalar(select(Node.id).filter_by(credential_hash=hash_secret(credential)))
    if node_id is None:
        raise Unauthenticated(Message("fleet.unknown_credential"))
    if unconfirmed.is_held(tx, node_id):  # It waits, and its jobs go on.
        raise Unavailable(unconfirmed.OnHold().message)
    return node_id


def known_secrets(tx: Tx, secret_hashes: Collection[str]) -> set[str]:
    """Those that belong to a node or to a join token that has not expired."""
    of_nodes = select(Node.credential_hash).where(Node.credential_hash.in_(secret_hashes))
    tokens = select(JoinToken.token_hash).where(
        JoinToken.token_hash.in_(secret_hashes), JoinToken.expires_at > tx.now
    )
    return set(tx.scalars(of_nodes.union(tokens)))


@cache
def build_wheel() -> tuple[str, bytes]:
    """The running Gardu, which need not be on any index: the wheel's name, and repeatable bytes."""
    installed = distribution("gardu")
    stem = f"gardu-{installed.version}"
    files = {}
    for package in _PACKAGES:
        spec = find_spec(package)
        folder = Path(spec.origin if spec and spec.origin else "").parent
        for file in sorted(folder.rglob("*")):
            if file.is_file() and "__pycache__" not in file.parts:
                files[f"{package}/{file.relative_to(folder)}"] = file.read_bytes()
    for name in ("METADATA", "entry_points.txt"):
        files[f"{stem}.dist-info/{name}"] = (installed.read_text(name) or "").encode()
    files[f"{stem}.dist-info/WHEEL"] = _WHEEL.encode()
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{stem}.dist-info/RECORD"] = "".join([*record, f"{stem}.dist-info/RECORD,,\n"]).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as wheel:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return f"{stem}-py3-none-any.whl", buffer.getvalue()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
