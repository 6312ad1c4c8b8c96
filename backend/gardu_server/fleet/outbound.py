"""What an organisation's jobs may reach outside their private networks, and how fast."""

from collections.abc import Collection, Sequence

from sqlalchemy import bindparam, select

from gardu import models as answers
from gardu.messages import Message
from gardu.protocol.agent import OutboundPolicy
from gardu_server.core.errors import Conflict
from gardu_server.core.platform import Tx
from gardu_server.fleet.models import Node, OrgNetwork, Pool

_OF_ORGS = select(OrgNetwork).where(OrgNetwork.org_id.in_(bindparam("org_ids", expanding=True)))
_ALLOWED_ON_NODE = select(Pool.allowed_destinations).join(Node).filter_by(id=bindparam("node_id"))


def settings_by_org(tx: Tx, org_ids: Collection[str]) -> dict[str, answers.NetworkSettings]:
    found = dict.fromkeys(org_ids, answers.NetworkSettings())
    for row in tx.scalars(_OF_ORGS, {"org_ids": list(org_ids)}):
        found[row.org_id] = answers.NetworkSettings.model_validate(row)
    return found


def settings_of(tx: Tx, org_id: str) -> answers.NetworkSettings:
    return settings_by_org(tx, [org_id])[org_id]


def orgs_with_outbound_off(tx: Tx) -> set[str]:
    return set(tx.scalars(select(OrgNetwork.org_id).filter_by(outbound_enabled=False)))


def store(tx: Tx, org_id: str, settings: answers.NetworkSettings) -> None:
    """The caller has locked the organisation."""
    if settings.rdma_pkey is not None:
        owner = tx.scalar(select(OrgNetwork.org_id).filter_by(rdma_pkey=settings.rdma_pkey))
        if owner not in (None, org_id):
            pkey = f"{settings.rdma_pkey:#06x}"
            raise Conflict(Message("fleet.pkey_taken", pkey=pkey, org_id=owner))
    tx.merge(OrgNetwork(org_id=org_id, **dict(settings)))


def allowed_on_node(tx: Tx, node_id: str) -> list[str]:
    return _with_the_platforms(tx, tx.scalar(_ALLOWED_ON_NODE, {"node_id": node_id}))


def policy_on_pool(tx: Tx, org_id: str, pool_name: str) -> OutboundPolicy:
    allowed = _with_the_platforms(tx, tx.get_one(Pool, pool_name).allowed_destinations)
    return policy(settings_of(tx, org_id), allowed)


def policy(
    settings: answers.NetworkSettings, allowed: list[str], job_mbit_per_s: int | None = None
) -> OutboundPolicy:
    return OutboundPolicy(
        is_enabled=settings.outbound_enabled,
        allowed=allowed,
        allows_mail=settings.mail_allowed,
        max_mbit_per_s=job_mbit_per_s or settings.max_mbit_per_s,
    )


def _with_the_platforms(tx: Tx, of_pool: Sequence[str] | None) -> list[str]:
    return [*tx.settings.allowed_destinations, *(of_pool or ())]
