"""Who may get into a job, and the record of who did."""

from typing import NamedTuple

from gardu.messages import Message
from gardu.protocol.agent import Phase
from gardu_server.access.links import NodeKey
from gardu_server.core.errors import Conflict, Forbidden, Invalid
from gardu_server.core.platform import Tx
from gardu_server.fleet import joining
from gardu_server.identity import audit, keys
from gardu_server.identity.permissions import Caller, Permission, pin_org
from gardu_server.jobs import attempts
from gardu_server.jobs import service as jobs


class Admission(NamedTuple):
    """To one node of one attempt."""

    caller: Caller
    org_id: str
    job_id: str
    node: NodeKey


def admit(tx: Tx, secret: str, job_id: str, node_rank: int) -> Admission:
    return admit_caller(tx, keys.authenticate(tx, secret), job_id, node_rank)


def admit_caller(tx: Tx, caller: Caller, job_id: str, node_rank: int) -> Admission:
    job = _enterable_job(tx, caller, job_id)
    if not 0 <= node_rank < job.nodes:
        raise Invalid("node", Message("access.no_such_node", count=job.nodes, last=job.nodes - 1))
    if job.finished_at:
        raise Conflict(Message("access.job_ended"), code="job_ended")
    attempt = attempts.current(tx, job) if job.state in ("running", "stopping") else None
    if attempt is None or attempt.started_at is None:
        raise Conflict(Message("access.not_running"), code="not_running")
    if attempt.nodes[node_rank].phase >= Phase.EXITED:
        raise Conflict(Message("access.node_ended", node=node_rank), code="node_ended")
    return Admission(caller, job.org_id, job.id, NodeKey(attempt.id, node_rank))


def recheck(tx: Tx, secret: str, job_id: str) -> None:
    _enterable_job(tx, keys.authenticate(tx, secret), job_id)


def _enterable_job(tx: Tx, caller: Caller, job_id: str) -> jobs.Job:
    job = jobs.find(tx, caller, job_id.replace("\0", ""))
    caller.require(Permission.RUN_JOBS)
    if caller.member_id != job.member_id and not caller.may(Permission.MANAGE):
        raise Forbidden(Message("access.not_yours"))
    return job


def record_entry(tx: Tx, admitted: Admission, target: str) -> None:
    pin_org(tx, admitted.org_id)
    details = {
        "member_id": admitted.caller.member_id,
        "node": admitted.node.node_rank,
        "through": target.strip("/").replace("/", " "),
    }
    audit.record(
        tx, admitted.caller.actor, "job.entered", admitted.org_id, admitted.job_id, **details
    )


def admit_agent(tx: Tx, credential: str, attempt_id: str) -> tuple[NodeKey, str | None]:
    """Also the endpoint whose requests this node is to be given."""
    attempt, node = attempts.require_active(tx, joining.authenticate(tx, credential), attempt_id)
    endpoint_id = None if node.node_rank else attempt.job.endpoint_id
    return NodeKey(attempt.id, node.node_rank), endpoint_id
