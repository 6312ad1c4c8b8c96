"""What the scheduler answers."""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from gardu_server.fleet.topology import Allocation
from gardu_server.jobs.scheduling.policy.snapshot import Request


class WaitReason(Enum):
    """Why a job waits: its `reason.code` in the API, and the name of its message."""

    CAPACITY = "no_capacity", "capacity"
    SET_ASIDE = "no_capacity", "set_aside"
    MAKING_ROOM = "no_capacity", "making_room"
    RESOURCES = "no_capacity", "resources"
    SPARE = "no_capacity", "spare"
    OTHER_ORG = "isolation", "other_org"
    FIRST_ORG = "isolation", "first_org"
    NO_NETWORK = "isolation", "no_network"
    TOPOLOGY = "topology", "topology"
    MIXED_NETWORKS = "topology", "mixed_networks"
    MAX_GPUS = "quota_exceeded", "max_gpus"
    MAX_CPUS = "quota_exceeded", "max_cpus"
    SHARE = "quota_exceeded", "share"
    MONTHLY_HOURS = "quota_exceeded", "monthly_hours"
    FUNDS = "insufficient_funds", "funds"
    BUDGET = "budget_exceeded", "budget"
    SUSPENDED = "suspended", "suspended"
    EARLIER_JOB = "earlier_job", "earlier_job"
    DEPENDENCY = "dependency", "dependency"
    SWEEP = "sweep_limit", "sweep"
    RESERVATION = "reservation", "reservation"
    RESERVATION_SHORT = "reservation", "reservation_short"
    BACKOFF = "backoff", "backoff"


class StopReason(Enum):
    """Why a running job must give up its GPUs."""

    PREEMPTED = 1
    RESERVATION_BEGINS = 2
    RESERVATION_ENDS = 3
    GIVES_WAY = 4  # It has no GPU, and a job that has needs its room.
    GIVES_WAY_TO_OWN = 5  # Likewise, to a job of its own organisation.


class Placement(NamedTuple):
    job: Request
    allocation: Allocation
    reservation_id: str | None = None


@dataclass
class Plan:
    places: list[Placement] = field(default_factory=list)
    stops: dict[str, StopReason] = field(default_factory=dict)  # By job id.
    waits: list[tuple[Request, WaitReason]] = field(default_factory=list)  # In the queue's order.
    starts_s: dict[str, float] = field(default_factory=dict)  # Of the jobs that GPUs are kept for.
    guessed: set[str] = field(default_factory=set)  # Those of them behind jobs with no limit.
    # Those for which GPUs stand idle. Their rank, from 1, holds in the next plan.
    promised: dict[str, int] = field(default_factory=dict)
