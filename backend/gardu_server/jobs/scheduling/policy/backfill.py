"""Deals one set of GPUs out to jobs, in the order in which they ask."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gardu_server.fleet.topology import Allocation, Shape
from gardu_server.jobs.scheduling.policy.allowances import Allowances
from gardu_server.jobs.scheduling.policy.availability import Availability, Earmark, FreeGpus
from gardu_server.jobs.scheduling.policy.lookahead import Lookahead
from gardu_server.jobs.scheduling.policy.snapshot import (
    UNKNOWN,
    Placement,
    Plan,
    Request,
    Reservation,
    Running,
    Snapshot,
    WaitReason,
)

_DAY_S = 86400
FURTHEST_PROMISE_S = 7 * _DAY_S
_IDLE_GPUS_FOR_EACH_OWN = 4
# These bound a pass's time.
_MOST_AGED_PROMISES = 4
_MOST_RESTART_PROMISES = 8
_MOST_VAIN_LOOKS, _MOST_VAIN_LOOKS_FOR_ONE_ORG = 16, 2  # At jobs that nothing can be kept for.


@dataclass(frozen=True)
class PassState:
    """What the rounds of one pass share."""

    snapshot: Snapshot
    plan: Plan
    allowances: Allowances


class Partition(NamedTuple):
    """The GPUs of a round: the fleet's, or those inside one reservation."""

    free: Mapping[int, int]
    running: Sequence[Running]
    earmarks: Sequence[Earmark]
    inside: Reservation | None = None


class Backfill:
    def __init__(self, state: PassState, partition: Partition) -> None:
        free, running, earmarks, inside = partition
        self.free = dict(free)
        self.running = list(running)
        self.earmarks = list(earmarks)
        self._state, self._plan, self._allowances = state, state.plan, state.allowances
        self._now_s, self._fleet = state.snapshot.now_s, state.snapshot.fleet
        self._aged_before_s = self._now_s - state.snapshot.ageing_s
        self._inside_id = inside.id if inside else None
        self._last_start_s = min(
            self._now_s + FURTHEST_PROMISE_S, inside.end_s if inside else UNKNOWN
        )
        self._reopenings_s = {earmark.end_s for earmark in earmarks}
        self._availability = self._new_availability(free)
        self._availabilities = [self._availability]
        # GPUs only get fewer during a round, so a shape that did not fit never will.
        self._misfits: dict[tuple[Shape, FreeGpus], WaitReason] = {}
        self._settled: dict[
            tuple[Shape, float], WaitReason
        ] = {}  # Nothing more is tried for their like.
        self._busy_until_s: dict[int, float] = {}  # By host, for the first `_runs_noted` runs.
        self._runs_noted = 0
        self._closed_fabrics = 0  # Those that are keeping GPUs for their first job.
        self._looks = Counter[tuple[str, str]]()  # Ahead, by their kind and GPU type.
        self._unranked: dict[str, list[str]] = defaultdict(list)

    def offer(self, job: Request) -> WaitReason | None:
        """Place the job, or say why it waits."""
        if job.org_id in self._allowances.orgs_to_check and (reason := self._own_obstacle(job)):
            return reason
        reason = self._settled.get((job.shape, job.limit_s))
        if reason and not self._is_special(job):
            return reason
        view = self._availability.until(self._now_s + job.limit_s)
        reason = self._misfits.get((job.shape, view))
        if reason is None:
            allocation = view.find(
                job.shape, job.suspect_hosts, partial(self._outlasts, job), job.hosts_with_data
            )
            if allocation:
                self._place(job, allocation)
                return None
            reason = self._misfits[job.shape, view] = self._diagnose(job.shape, view)
        return self._plan_ahead(job, reason)

    def keep(self, job: Request, area: int, before_s: float = UNKNOWN) -> Earmark | None:
        """Fence off the GPUs that the job can have soonest, unless that is too far off."""
        before_s = min(before_s, self._last_start_s) - job.grace_s
        lookahead = Lookahead(
            self._fleet, self._now_s, self.free, self._as_expected(), self.earmarks
        )
        earmark = lookahead.earliest(job, area)
        is_firm = earmark is not None and earmark.start_s < before_s
        if not is_firm:
            since_s = self._aged_before_s if self._is_aged(job) else self._now_s - _DAY_S
            earmark = lookahead.nearest(job, area, since_s)
        if (
            earmark is None
            or earmark.start_s >= before_s
            or self._blocks_itself(job, lookahead, earmark)
        ):
            return None
        if is_firm:
            # To let another job overtake it now would waste the time that GPUs have stood idle.
            idle = self._availability.until(earmark.end_s).gpus
            self._note_start(
                job, earmark.start_s, any(idle[h] & gpus for h, gpus in earmark.allocation)
            )
        else:
            self._plan.starts_s[job.job_id] = earmark.start_s
            self._plan.guessed.add(job.job_id)
        self.earmarks.append(earmark)
        for availability in self._availabilities:
            availability.earmark(earmark)
        return earmark

    def _blocks_itself(self, job: Request, lookahead: Lookahead, earmark: Earmark) -> bool:
        """Else one small job and one huge one would let an organisation idle the whole fleet."""
        gpu_type, gpus = job.shape.gpu_type, job.shape.gpus
        if gpus <= _IDLE_GPUS_FOR_EACH_OWN:
            return False
        lasting = [
            r
            for r in lookahead.in_the_way(earmark.allocation)
            if r.ends_by_s > self._now_s + _DAY_S
        ]
        own_gpus = sum(run.gpus for run in lasting if run.org_id == job.org_id)
        if not 0 < own_gpus * _IDLE_GPUS_FOR_EACH_OWN < gpus:
            return False
        sharers = {run.org_id for run in self.running if run.gpu_type == gpu_type}
        sharers |= {j.org_id for j in self._state.snapshot.queue if j.shape.gpu_type == gpu_type}
        return gpus > self._fleet.gpus_by_type[gpu_type] / len(sharers)

    def _note_start(self, job: Request, start_s: float, keeps_its_place: bool) -> None:
        self._plan.starts_s[job.job_id] = start_s
        unranked = self._unranked[job.shape.gpu_type]
        unranked.append(job.job_id)
        if keeps_its_place or job.promise_rank:
            # Those ahead of it too, or its rank would carry it past them.
            for job_id in unranked:
                self._plan.promised[job_id] = len(self._plan.promised) + 1
            unranked.clear()

    def _own_obstacle(self, job: Request) -> WaitReason | None:
        is_prepaid = self._inside_id is not None
        reason = self._allowances.obstacle(job, is_prepaid)
        if reason is None and self._allowances.would_delay_its_own(job, is_prepaid):
            return WaitReason.EARLIER_JOB
        if reason is WaitReason.MAX_GPUS and self._is_aged(job):
            self._allowances.keep_quota_for(job, is_prepaid)
        return reason

    def _new_availability(self, gpus: Mapping[int, int]) -> Availability:
        availability = Availability(self._fleet, gpus)
        for earmark in self.earmarks:
            availability.earmark(earmark)
        return availability

    def _outlasts(self, job: Request, host: int) -> int:
        """By how many quarters of its limit the job would keep the host from being empty."""
        for run in self.running[self._runs_noted :]:
            for its_host, _ in run.allocation:
                if run.ends_by_s > self._busy_until_s.get(its_host, 0):
                    self._busy_until_s[its_host] = run.ends_by_s
        self._runs_noted = len(self.running)
        left_s = self._busy_until_s.get(host, self._now_s) - self._now_s
        return 0 if left_s >= job.limit_s else int(4 - 4 * left_s / job.limit_s)

    def _take(self, job: Request, allocation: Allocation) -> None:
        self._allowances.spend(job, self._inside_id is not None)
        for availability in self._availabilities:
            availability.take(allocation)

    def _place(self, job: Request, allocation: Allocation) -> None:
        self._take(job, allocation)
        for host, gpus in allocation:
            self.free[host] &= ~gpus
        self._plan.places.append(Placement(job, allocation, self._inside_id))
        self.running.append(job.started(self._now_s, allocation, self._inside_id))

    def _diagnose(self, shape: Shape, view: FreeGpus) -> WaitReason:
        if view.roomy(shape).bit_count() >= shape.nodes:
            return WaitReason.TOPOLOGY
        # Up to the next moment, only reservations that have begun are fenced off.
        passing = self._availability.until(self._now_s + 1)
        fits = passing is not view and any(self._fleet.groups(shape, passing.fitting(shape)))
        return WaitReason.SET_ASIDE if fits else WaitReason.CAPACITY

    def _is_aged(self, job: Request) -> bool:
        return job.waiting_since_s <= self._aged_before_s

    def _is_special(self, job: Request) -> bool:
        """Whether GPUs are kept for it even if they are for another job already."""
        if job.promise_rank:
            return True
        if job.is_restarting:
            return self._looks["restart", job.shape.gpu_type] < _MOST_RESTART_PROMISES
        return self._is_aged(job) and self._looks["aged", job.shape.gpu_type] < _MOST_AGED_PROMISES

    def _plan_ahead(self, job: Request, reason: WaitReason) -> WaitReason:
        """Keep GPUs for the first job that waits in each fabric, and for the special ones."""
        if job.reservation_id != self._inside_id:
            return reason  # It goes on to the rest of the fleet.
        gpu_type, is_special = job.shape.gpu_type, self._is_special(job)
        area = self._fleet.area(job.shape) & (-1 if is_special else ~self._closed_fabrics)
        if not job.promise_rank:
            if not area or self._looks["vain", gpu_type] >= _MOST_VAIN_LOOKS:
                self._settled[job.shape, job.limit_s] = reason
                return reason
            if self._looks[job.org_id, gpu_type] >= _MOST_VAIN_LOOKS_FOR_ONE_ORG:
                return reason
        earmark = self.keep(job, area)
        if earmark:
            self._allowances.keep_for(job, earmark.start_s)
        # Waiting for a reservation to end, it needs no GPUs kept, and others should have theirs.
        if earmark is None or earmark.start_s in self._reopenings_s:
            self._looks.update([("vain", gpu_type), (job.org_id, gpu_type)])
        elif is_special and self._is_aged(job) and not job.is_restarting:
            self._looks["aged", gpu_type] += 1  # If it closed the fabric, a flood could keep it so.
        else:
            self._looks["restart", gpu_type] += job.is_restarting
            self._closed_fabrics |= self._fleet.fabric_of(earmark.allocation[0][0])
        return reason

    def _as_expected(self) -> Sequence[Running]:
        return self.running
