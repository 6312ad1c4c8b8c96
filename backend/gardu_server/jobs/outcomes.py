"""Why an attempt is stopped, and who is to blame for it."""

from dataclasses import dataclass, replace
from enum import StrEnum

from gardu.messages import Message, sentences
from gardu.protocol.agent import Failure
from gardu_server.fleet import provisioning
from gardu_server.jobs.models import AttemptNode

# When one node has failed, its peers cannot finish a collective, so a long wait only costs money.
PEER_GRACE_SECONDS = 5
# Of a job with no GPU. The job that needs its room starts meanwhile, and will soon have loaded.
GIVING_WAY_SECONDS = 5


class Blame(StrEnum):
    JOB = "job"  # Tried again if `retries` allows.
    PLATFORM = "platform"  # Refunded, and restarted from the platform's own budget.
    OPERATOR = "operator"  # Refunded, and restarted however often it happens.
    TERMS = "terms"  # Such as spot, a reservation's end or a full provider. It only queues again.
    NOBODY = "nobody"  # A cancel or a limit. The job ends.


@dataclass(frozen=True)
class Outcome:
    code: str
    message: Message
    blame: Blame
    exit_code: int | None = None
    grace_seconds: int | None = None  # At most this, where the job's own period is too long.
    is_secondary: bool = False  # It may only be the result of another node's failure.
    node_id: str | None = None  # The node at fault.


HUNG = "hung"
COLLECT_TIMEOUT = "collect_timeout"
PREEMPTED = Outcome("preempted", Message("jobs.preempted_by_operator"), Blame.OPERATOR)
SPOT_PREEMPTED = Outcome("preempted", Message("jobs.spot_preempted"), Blame.TERMS)
GAVE_WAY = Outcome(
    "preempted", Message("jobs.gave_way"), Blame.OPERATOR, grace_seconds=GIVING_WAY_SECONDS
)
# With a refund, a second on a GPU would buy back an hour of work that is safe in a volume.
GAVE_WAY_TO_OWN = replace(GAVE_WAY, message=Message("jobs.gave_way_to_own"), blame=Blame.TERMS)
RESERVED = Outcome("reserved", Message("jobs.gpus_reserved"), Blame.OPERATOR)
RESERVATION_ENDED = Outcome("reservation_ended", Message("jobs.reservation_ended"), Blame.TERMS)
NO_ROOM_AFTER_ALL = Outcome("node_error", Message("jobs.no_room_after_all"), Blame.TERMS)
CANCELLED = Outcome("cancelled", Message("jobs.cancelled"), Blame.NOBODY)


def limit_reached(code: str) -> Outcome:
    return Outcome(code, Message(f"jobs.limit_{code}"), Blame.NOBODY)


def platform_fault(code: str, message: Message, node_id: str | None = None) -> Outcome:
    """The gang is broken and can no longer checkpoint, so it is killed at once."""
    return Outcome(code, message, Blame.PLATFORM, grace_seconds=0, node_id=node_id)


def node_lost(node: AttemptNode) -> Outcome:
    if node.hogs_memory:
        message = Message("jobs.node_lost_out_of_memory", node=node.node_name)
        return Outcome("out_of_memory", message, Blame.JOB, grace_seconds=0)
    return platform_fault("node_lost", Message("jobs.node_lost", node=node.node_name), node.node_id)


def not_provided(node: AttemptNode, code: str, detail: Message) -> Outcome:
    """A provider's own words are for the operator, unless they are about the job itself."""
    if code == provisioning.IMAGE_ERROR:
        return Outcome(code, Message("jobs.image_error", detail=detail), Blame.JOB)
    if code == provisioning.UNSCHEDULABLE:
        return Outcome(code, Message("jobs.cluster_refuses", detail=detail), Blame.NOBODY)
    if code in provisioning.CAUSED_BY_JOB:
        message = Message(f"jobs.used_up_{code}", node=node.node_name)
        return Outcome(code, sentences(message, detail), Blame.JOB, grace_seconds=0)
    if code == provisioning.NO_CAPACITY:
        return Outcome(code, Message("jobs.provider_full"), Blame.TERMS)
    return platform_fault(code, Message("jobs.node_not_up", node=node.node_name), node.node_id)


def reported(node: AttemptNode, failure: Failure) -> Outcome:
    message = Message(
        "jobs.failed_on_node", node=node.node_name, rank=node.node_rank, failure=failure.message
    )
    if failure.platform_fault:
        outcome = platform_fault(failure.code, message, node.node_id)
        return replace(outcome, grace_seconds=None) if failure.allows_grace else outcome
    blame = Blame.JOB if failure.retriable else Blame.NOBODY
    return Outcome(
        failure.code, message, blame, failure.exit_code, PEER_GRACE_SECONDS, failure.is_secondary
    )
