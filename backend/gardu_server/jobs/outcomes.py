"""Why an attempt is stopped, and whose doing that is."""

from dataclasses import dataclass, replace
from enum import StrEnum

from gardu.messages import Message
from gardu.protocol.agent import Failure
from gardu.units import format_seconds
from gardu_server.fleet import provisioning
from gardu_server.jobs.models import AttemptNode

# When one node has failed, its peers cannot finish a collective, so a long wait only costs money.
PEER_GRACE_SECONDS = 5


class Blame(StrEnum):
    JOB = "job"  # Tried again if `retries` allows.
    PLATFORM = "platform"  # Refunded, and restarted from the platform's own budget.
    OPERATOR = "operator"  # Refunded, and restarted however often it happens.
    TERMS = "terms"  # Spot, a reservation's end or a full provider. It only queues again.
    NOBODY = "nobody"  # A cancel or a limit. The job ends.


@dataclass(frozen=True)
class Outcome:
    code: str
    message: str
    blame: Blame
    exit_code: int | None = None
    grace_seconds: int | None = None  # At most this, where the job's own period is too long.
    is_secondary: bool = False
    node_id: str | None = None  # The node at fault.


HUNG = "hung"
PREEMPTED = Outcome("preempted", "The operator needed the GPUs.", Blame.OPERATOR)
SPOT_PREEMPTED = Outcome("preempted", "On-demand work needed the spot GPUs.", Blame.TERMS)
RESERVED = Outcome("reserved", "It could no longer end before its GPUs are booked.", Blame.OPERATOR)
RESERVATION_ENDED = Outcome("reservation_ended", "The reservation has ended.", Blame.TERMS)
CANCELLED = Outcome("cancelled", "Cancelled on request.", Blame.NOBODY)

_LIMITS = {
    "max_runtime": "The job reached its max_runtime.",
    "max_cost": "The job reached its max_cost_idr.",
    "insufficient_funds": "The wallet ran out. Top it up and submit the job again.",
    "quota_exceeded": "This month's GPU-hours are used up. Ask an admin for more.",
    "budget_exceeded": "A budget with a hard stop ran out. 'gardu budget ls' shows which.",
    "suspended": "The organisation was suspended. 'gardu wallet' says why.",
}


def limit_reached(code: str) -> Outcome:
    return Outcome(code, _LIMITS[code], Blame.NOBODY)


def platform_fault(code: str, message: str, node_id: str | None = None) -> Outcome:
    """The gang is broken and can no longer checkpoint, so it is killed at once."""
    return Outcome(code, message, Blame.PLATFORM, grace_seconds=0, node_id=node_id)


def node_lost(node: AttemptNode) -> Outcome:
    message = f"The node {node.node_name} stopped answering"
    if node.hogs_memory:
        message += " after the job had used up its memory. Load less at once, or use more nodes."
        return Outcome("out_of_memory", message, Blame.JOB, grace_seconds=0)
    return platform_fault("node_lost", f"{message}.", node.node_id)


def not_provided(node: AttemptNode, code: str, detail: Message) -> Outcome:
    """A provider's own words are for the operator, unless they are about the job's image."""
    if code == provisioning.IMAGE_ERROR:
        return Outcome(code, f"The image did not start: {detail}", Blame.JOB)
    if code == provisioning.UNSCHEDULABLE:
        return Outcome(code, f"The cluster will never run the job: {detail}.", Blame.NOBODY)
    if code in provisioning.CAUSED_BY_JOB:
        message = f"The job used up the {provisioning.CAUSED_BY_JOB[code]} of {node.node_name}."
        return Outcome(code, message, Blame.JOB, grace_seconds=0)
    if code == provisioning.NO_CAPACITY:
        return Outcome(code, "The provider had no room for the job just now.", Blame.TERMS)
    return platform_fault(code, f"The node {node.node_name} did not come up.", node.node_id)


def faulty(node: AttemptNode) -> Outcome:
    return platform_fault("gpu_error", f"{node.node_name} has a hardware fault.", node.node_id)


def secret_missing(name: str) -> Outcome:
    return Outcome("secret_missing", f"The secret {name} has been deleted.", Blame.NOBODY)


def idle(timeout_seconds: int) -> Outcome:
    message = f"The job's GPUs were idle for {format_seconds(timeout_seconds)}, its idle_timeout."
    return Outcome("idle", message, Blame.NOBODY)


def drained(node: AttemptNode) -> Outcome:
    return Outcome(
        "drained", f"The operator is draining the node {node.node_name}.", Blame.OPERATOR
    )


def hung(timeout_seconds: int) -> Outcome:
    message = (
        f"The job made no progress for {format_seconds(timeout_seconds)}, its hang_timeout. "
        "The log shows where each Python process stood."
    )
    return Outcome(HUNG, message, Blame.JOB, grace_seconds=PEER_GRACE_SECONDS)


def lifeless(timeout_seconds: int) -> Outcome:
    message = (
        f"The job showed no life for {format_seconds(timeout_seconds)}, its hang_timeout: no "
        "output, file or network traffic, or compute. The log shows where each Python process "
        "stood. If it was only waiting, raise hang_timeout."
    )
    return Outcome(HUNG, message, Blame.JOB, grace_seconds=PEER_GRACE_SECONDS)


def reported(node: AttemptNode, failure: Failure) -> Outcome:
    message = f"On {node.node_name} (node {node.node_rank}), {failure.message}"
    if failure.platform_fault:
        outcome = platform_fault(failure.code, message, node.node_id)
        return replace(outcome, grace_seconds=None) if failure.allows_grace else outcome
    blame = Blame.JOB if failure.retriable else Blame.NOBODY
    return Outcome(
        failure.code, message, blame, failure.exit_code, PEER_GRACE_SECONDS, failure.is_secondary
    )
