"""Why an attempt is stopped, and whose doing that is."""

from dataclasses import dataclass
from enum import StrEnum

# When one node has failed, its peers cannot finish a collective, so a long wait only costs money.
PEER_GRACE_SECONDS = 5


class Blame(StrEnum):
    JOB = "job"  # Tried again if `retries` allows.
    PLATFORM = "platform"  # Restarted from the platform's own budget.
    NOBODY = "nobody"  # A cancel or a limit. The job ends.


@dataclass(frozen=True)
class Outcome:
    code: str
    message: str
    blame: Blame
    exit_code: int | None = None
    grace_seconds: int | None = None  # At most this, where the job's own period is too long.


CANCELLED = Outcome("cancelled", "Cancelled on request.", Blame.NOBODY)

_LIMITS = {
    "max_runtime": "The job reached its max_runtime.",
    "max_cost": "The job reached its max_cost_idr.",
    "insufficient_funds": "The wallet ran out. Top it up and submit the job again.",
    "quota_exceeded": "This month's GPU-hours are used up. Ask an admin for more.",
}


def limit_reached(code: str) -> Outcome:
    return Outcome(code, _LIMITS[code], Blame.NOBODY)


def platform_fault(code: str, message: str) -> Outcome:
    return Outcome(code, message, Blame.PLATFORM, grace_seconds=0)


def node_lost(node_name: str) -> Outcome:
    return platform_fault("node_lost", f"The node {node_name} stopped answering.")
