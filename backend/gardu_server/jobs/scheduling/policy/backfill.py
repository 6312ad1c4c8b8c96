"""Gives one set of GPUs to jobs in the queue's order.

GPUs are earmarked for the first jobs that do not fit. Later jobs may use those if they end in time.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from gardu_server.fleet.topology import Allocation, Shape
from gardu_server.jobs.scheduling.policy.allowances import Allowances
from gardu_server.jobs.scheduling.policy.availability import Availability, FreeGpus
from gardu_server.jobs.scheduling.policy.decisions import Placement, Plan, WaitReason
from gardu_server.jobs.scheduling.policy.lookahead import Lookahead
from gardu_server.jobs.scheduling.policy.neighbours import Earmark, Occupant
from gardu_server.jobs.scheduling.policy.snapshot import (
    UNKNOWN,
    Request,
    Reservation,
    Running,
    Snapshot,
)

_DAY_S = 86400
_FURTHEST_PROMISE_S = 7 * _DAY_S
_IDLE_GPUS_FOR_EACH_OWN = 4
# These bound a pass's time.
_MOST_AGED_PROMISES = 4
_MOST_RESTART_PROMISES = 8
_MOST_FAILED_LOOKAHEADS, _MOST_FAILED_LOOKAHEADS_FOR_ONE_ORG = 16, 2
# Jobs of one kind fit in the same places: a shape, with its organisation where that matters.
_Kind = Shape | tuple[Shape, str]


class PassState(NamedTuple):
    """What the rounds of one pass share."""

    snapshot: Snapshot
    plan: Plan
    allowances: Allowances
    counts_resources: bool  # Some job has asked for processors or memory.


class Partition(NamedTuple):
    """The GPUs of a round: the fleet's, or those inside one reservation."""

    free: Mapping[int, int]
    running: Sequence[Running]
    earmarks: Sequence[Earmark]
    inside: Reservation | None = None
    outsiders: Sequence[Occupant] = ()  # On the same hosts, but with none of these GPUs.


class Backfill:
    def __init__(self, state: PassState, partition: Partition) -> None:
        free, running, earmarks, inside, self._outsiders = partition
        self.free = dict(free)
        self.running = list(running)
        self.earmarks = list(earmarks)
        self._state, self._plan, self._allowances = state, state.plan, state.allowances
        self._now_s, self._fleet = state.snapshot.now_s, state.snapshot.fleet
        self._aged_before_s = self._now_s - state.snapshot.ageing_s
        self._inside_id = inside.id if inside else None
        closes_s = inside.end_s if inside else UNKNOWN
        self._last_start_s = min(self._now_s + _FURTHEST_PROMISE_S, closes_s)
        self._reopenings_s = {earmark.end_s for earmark in earmarks}
        self._availability = self._new_availability(free, running)
        self._availabilities = [self._availability]
        # GPUs only get fewer during a round, so a shape that did not fit never will.
        self._misfits: dict[tuple[_Kind, FreeGpus], WaitReason] = {}
        self._given_up: dict[tuple[_Kind, float], WaitReason] = {}  # By kind and limit.
        self._busy_until_s: dict[int, float] = {}  # By host, for the first `_runs_noted` runs.
        self._runs_noted = 0
        self._closed_fabrics = 0  # Those that are keeping GPUs for their first job.
        self._tries = Counter[tuple[str, str]]()  # By kind and GPU type.
        self._unranked: dict[str, list[str]] = defaultdict(list)

    def offer(self, job: Request) -> WaitReason | None:
        """Place the job, or say why it waits."""
        if job.org_id in self._allowances.orgs_to_check and (reason := self._own_obstacle(job)):
            return reason
        kind = self._kind_of(job)
        reason = self._given_up.get((kind, job.limit_s))
        if reason and not self._has_precedence(job):
            return reason
        view = self._availability.until(self._now_s + job.limit_s)
        reason = self._misfits.get((kind, view))
        if reason is None:
            cost = partial(self._outlasts, job)
            allocation = view.find(
                job.org_id, job.shape, job.suspect_hosts, cost, job.hosts_with_data
            )
            if allocation:
                self._place(job, allocation)
                return None
            reason = self._misfits[kind, view] = self._diagnose(job, view)
        return self._plan_ahead(job, reason)

    def earmark_replacements(self) -> None:
        """On a busy fleet, no node would ever come free for a reservation that has lost one."""
        now_s, fleet = self._now_s, self._fleet
        for found in self._state.snapshot.reservations:
            if found.missing and found.start_s < now_s + _FURTHEST_PROMISE_S:
                others = fleet.beside(host for host, _ in found.allocation)
                one_node = Request(
                    found.id, found.org_id, found.missing, now_s, found.end_s - now_s
                )
                self._earmark_for(one_node, fleet.area(found.missing) & others, found.end_s)

    def _kind_of(self, job: Request) -> _Kind:
        return (job.shape, job.org_id) if self._fleet.for_one_org else job.shape

    def _earmark_for(self, job: Request, area: int, before_s: float = UNKNOWN) -> Earmark | None:
        """Earmark the GPUs that the job can have soonest, unless that is too far off."""
        before_s = min(before_s, self._last_start_s) - job.grace_s
        running, neighbours = self._as_expected(), self._availability.neighbours.plus(self.earmarks)
        lookahead = Lookahead(
            self._fleet, self._now_s, self.free, running, self.earmarks, neighbours, self._outsiders
        )
        earmark = lookahead.earliest(job, area)
        is_firm = earmark is not None and earmark.start_s < before_s
        if not is_firm:
            since_s = self._aged_before_s if self._is_aged(job) else self._now_s - _DAY_S
            earmark = lookahead.nearest(job, area, since_s)
        if earmark is None or earmark.start_s >= before_s:
            return None
        if self._blocks_itself(job, lookahead, earmark):
            return None
        if is_firm:
            # To let another job overtake it now would waste the time that GPUs have stood idle.
            idle = self._availability.until(earmark.end_s).gpus
            has_idle = any(idle[host] & gpus for host, gpus in earmark.allocation)
            self._note_start(job, earmark.start_s, keeps_its_place=has_idle)
        else:
            self._plan.starts_s[job.job_id] = earmark.start_s
            self._plan.guessed.add(job.job_id)
        self.earmarks.append(earmark)
        for availability in self._availabilities:
            availability.earmark(earmark)
        return earmark

    def _blocks_itself(self, job: Request, lookahead: Lookahead, earmark: Earmark) -> bool:
        """Whether it would idle more than a fair share, behind a small job of its own."""
        gpu_type, gpus = job.shape.gpu_type, job.shape.gpus
        if gpus <= _IDLE_GPUS_FOR_EACH_OWN:
            return False
        own = [
            run for run in lookahead.in_the_way(job, earmark.allocation) if run.org_id == job.org_id
        ]
        own_gpus = sum(run.gpus for run in own if run.ends_by_s > self._now_s + _DAY_S)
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

    def _new_availability(self, gpus: Mapping[int, int], runs: Sequence[Running]) -> Availability:
        occupants = *runs, *self._outsiders
        availability = Availability(self._fleet, gpus, occupants, self._state.counts_resources)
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

    def _take(self, job: Request, run: Running) -> None:
        self._allowances.spend(job, self._inside_id is not None)
        for availability in self._availabilities:
            availability.take(run)

    def _place(self, job: Request, allocation: Allocation) -> None:
        run = job.started(self._now_s, allocation, self._inside_id)
        self._take(job, run)
        for host, gpus in allocation:
            self.free[host] &= ~gpus
        self._plan.places.append(Placement(job, allocation, self._inside_id))
        self.running.append(run)

    def _diagnose(self, job: Request, view: FreeGpus) -> WaitReason:
        fleet, shape = self._fleet, job.shape

        def is_gang(hosts: int) -> bool:
            return any(fleet.groups(shape, hosts))

        area, closed = fleet.area(shape), fleet.closed_to(job.org_id)
        if closed and is_gang(area) and not is_gang(area & ~closed):
            return WaitReason.FIRST_ORG
        if shape.needs_network and not is_gang(area):
            return WaitReason.NO_NETWORK
        has_enough = view.with_enough(shape).bit_count() >= shape.nodes
        hosts = view.with_gpus(shape) if has_enough else 0
        if has_enough and not is_gang(hosts):
            is_mix = fleet.only_as_a_mix(shape, hosts)
            return WaitReason.MIXED_NETWORKS if is_mix else WaitReason.TOPOLOGY
        # Up to the next moment, only reservations that have begun are earmarked.
        passing = self._availability.until(self._now_s + 1)
        if passing is not view and is_gang(passing.fitting(job.org_id, shape)):
            return WaitReason.SET_ASIDE
        hosts = passing.with_gpus(shape)
        if not is_gang(hosts):
            return WaitReason.CAPACITY
        is_open = is_gang(hosts & ~passing.neighbours.closed_to(job.org_id))
        return WaitReason.RESOURCES if is_open else WaitReason.OTHER_ORG

    def _is_aged(self, job: Request) -> bool:
        return job.waiting_since_s <= self._aged_before_s

    def _has_precedence(self, job: Request) -> bool:
        """Whether it gets an earmark even in a fabric that has one already."""
        if job.promise_rank:
            return True
        if job.is_restarting:
            return self._tries["restart", job.shape.gpu_type] < _MOST_RESTART_PROMISES
        return self._is_aged(job) and self._tries["aged", job.shape.gpu_type] < _MOST_AGED_PROMISES

    def _plan_ahead(self, job: Request, reason: WaitReason) -> WaitReason:
        """Keep GPUs for the first job that waits in each fabric, and for those with precedence."""
        if job.reservation_id != self._inside_id:
            return reason  # It goes on to the rest of the fleet.
        gpu_type, has_precedence = job.shape.gpu_type, self._has_precedence(job)
        area = self._fleet.area(job.shape) & ~self._fleet.closed_to(job.org_id)
        if not has_precedence:
            area &= ~self._closed_fabrics
        if not job.promise_rank:
            if not area or self._tries["failed", gpu_type] >= _MOST_FAILED_LOOKAHEADS:
                self._given_up[self._kind_of(job), job.limit_s] = reason
                return reason
            if self._tries[job.org_id, gpu_type] >= _MOST_FAILED_LOOKAHEADS_FOR_ONE_ORG:
                return reason
        earmark = self._earmark_for(job, area)
        if earmark:
            self._allowances.keep_for(job, earmark.start_s)
        # Waiting for a reservation to end, it needs no GPUs kept, and others should have theirs.
        if earmark is None or earmark.start_s in self._reopenings_s:
            self._tries.update([("failed", gpu_type), (job.org_id, gpu_type)])
        elif has_precedence and self._is_aged(job) and not job.is_restarting:
            self._tries["aged", gpu_type] += 1  # Not the fabric, which a flood could keep closed.
        else:
            self._tries["restart", gpu_type] += job.is_restarting
            self._closed_fabrics |= self._fleet.fabric_of(earmark.allocation[0][0])
        return reason

    def _as_expected(self) -> Sequence[Running]:
        return self.running
