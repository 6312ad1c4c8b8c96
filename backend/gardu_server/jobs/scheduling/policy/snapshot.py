"""What the scheduler is given."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gardu_server.fleet.topology import Allocation, Fleet, Shape

UNKNOWN = math.inf
# Fair share is kept for each organisation, GPU type and tier (True is spot).
Account = tuple[str, str, bool]


class Request(NamedTuple):
    job_id: str
    org_id: str
    shape: Shape
    waiting_since_s: float
    limit_s: float = UNKNOWN  # The longest that it can keep its GPUs, grace period included.
    prepaid_limit_s: float | None = None  # If it differs where running costs nothing.
    grace_s: int = 0
    priority: int = 0
    is_spot: bool = False
    hold_idr: int = 0
    least_gpu_seconds: int = 0  # Of the monthly quota, to start at all.
    hold_gpu_seconds: int = 0  # Of the monthly quota, set aside if there is that much.
    not_before_s: float = -math.inf
    is_restarting: bool = False
    promise_rank: int | None = None  # As the last plan's `promised` said.
    suspect_hosts: int = 0  # Used only when no others are free.
    hosts_with_data: int = 0
    after: Sequence[str] = ()  # The jobs that have yet to succeed.
    sweep_id: str | None = None
    reservation_id: str | None = None  # It may run only there.
    is_over_budget: bool = False
    is_over_share: bool = False  # The quota of its GPU type or its project.

    def started(
        self, now_s: float, allocation: Allocation, reservation_id: str | None = None
    ) -> "Running":
        return Running(
            self.job_id,
            self.org_id,
            self.shape.gpu_type,
            self.shape.gpus,
            allocation,
            now_s,
            now_s + self.limit_s,
            self.grace_s,
            self.is_spot,
            now_s,
            False,
            self.sweep_id,
            reservation_id,
            self.shape.millicpus,
            self.shape.memory_mib,
            (),
            self.shape.is_exclusive,
            self.shape.quota_millicpus,
        )


class Running(NamedTuple):
    job_id: str
    org_id: str
    gpu_type: str
    gpus: int
    allocation: Allocation  # Only those on the fleet's hosts.
    started_s: float
    ends_by_s: float = UNKNOWN
    grace_s: int = 0
    is_spot: bool = False
    saved_s: float = 0  # Its last checkpoint's snapshot, or else its start.
    is_stopping: bool = False
    sweep_id: str | None = None
    reservation_id: str | None = None
    millicpus: int | None = None
    memory_mib: int | None = None
    # GPUs of a host that are not on offer. A host with none shares a machine with the job's node.
    also_on: Allocation = ()
    is_exclusive: bool = False
    quota_millicpus: int = 0  # What it takes of `max_cpus`.

    @property
    def footprint(self) -> Allocation:
        if not self.also_on:
            return self.allocation
        gpus_by_host = dict(self.allocation)
        for host, gpus in self.also_on:
            gpus_by_host[host] = gpus_by_host.get(host, 0) | gpus
        return tuple(gpus_by_host.items())


class Reservation(NamedTuple):
    id: str
    org_id: str
    start_s: float
    end_s: float
    allocation: Allocation
    missing: Shape | None = None  # One node, if any of its own is out of service.


class Allowance(NamedTuple):
    """What an organisation may still take."""

    available_idr: int
    gpus: float = math.inf
    gpu_seconds: float = math.inf
    max_gpus: float = math.inf  # What `gpus` would be with nothing running.
    is_suspended: bool = False
    millicpus: float = math.inf  # For jobs with no GPU.


@dataclass(frozen=True)
class Snapshot:
    now_s: float
    fleet: Fleet
    free: Mapping[int, int]  # Each host's unclaimed GPUs.
    queue: Sequence[Request]
    allowances: Mapping[str, Allowance]
    running: Sequence[Running] = ()
    recent_gpus: Mapping[Account, float] = field(default_factory=dict)  # A moving average.
    reservations: Sequence[Reservation] = ()  # Those that have not ended.
    sweep_room: Mapping[str, int] = field(default_factory=dict)  # How many more may start.
    ageing_s: float = 4 * 86400
    # With no GPUs, on a machine for one organisation: given up with a lost node, or delivering.
    strays: Sequence[Running] = ()
