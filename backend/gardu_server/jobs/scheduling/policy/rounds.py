"""Deals one set of GPUs out to jobs, in the order in which they ask."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gardu_server.fleet.topology import Seats, Shape
from gardu_server.jobs.scheduling.policy.board import Board, Span, View
from gardu_server.jobs.scheduling.policy.budgets import Budgets
from gardu_server.jobs.scheduling.policy.promises import Outlook
from gardu_server.jobs.scheduling.policy.snapshot import (
    UNKNOWN,
    Place,
    Plan,
    Request,
    Reservation,
    Running,
    Snapshot,
    Why,
)

_DAY_S = 86400
FURTHEST_PROMISE_S = 7 * _DAY_S
_IDLE_GPUS_FOR_EACH_OWN = 4
# These bound a pass's time.
_MOST_AGED_PROMISES = 4
_MOST_RESTART_PROMISES = 8
_MOST_VAIN_LOOKS, _MOST_VAIN_LOOKS_FOR_ONE_ORG = 16, 2  # At jobs that nothing can be kept for.


@dataclass(frozen=True)
class Pass:
    """What the rounds of one pass share."""

    snapshot: Snapshot
    plan: Plan
    budgets: Budgets


class Ground(NamedTuple):
    """The GPUs of a round: the fleet's, or those inside one reservation."""

    free: Mapping[int, int]
    running: Sequence[Running]
    spans: Sequence[Span]
    inside: Reservation | None = None


class Round:
    def __init__(self, whole: Pass, ground: Ground) -> None:
        free, running, spans, inside = ground
        self.free = dict(free)
        self.running = list(running)
        self.spans = list(spans)
        self._whole, self._plan, self._budgets = whole, whole.plan, whole.budgets
        self._now_s, self._fleet = whole.snapshot.now_s, whole.snapshot.fleet
        self._aged_before_s = self._now_s - whole.snapshot.ageing_s
        self._inside_id = inside.id if inside else None
        self._last_start_s = min(
            self._now_s + FURTHEST_PROMISE_S, inside.end_s if inside else UNKNOWN
        )
        self._reopenings_s = {span.end_s for span in spans}
        self._board = self._new_board(free)
        self._boards = [self._board]
        # GPUs only get fewer during a round, so a shape that did not fit never will.
        self._misfits: dict[tuple[Shape, View], Why] = {}
        self._settled: dict[tuple[Shape, float], Why] = {}  # Nothing more is tried for their like.
        self._busy_until_s: dict[int, float] = {}  # By host, for the first `_runs_noted` runs.
        self._runs_noted = 0
        self._closed_fabrics = 0  # Those that are keeping GPUs for their first job.
        self._looks = Counter[tuple[str, str]]()  # Ahead, by their kind and GPU type.
        self._unranked: dict[str, list[str]] = defaultdict(list)

    def offer(self, job: Request) -> Why | None:
        """Place the job, or say why it waits."""
        if job.org_id in self._budgets.orgs_to_check and (why := self._own_obstacle(job)):
            return why
        why = self._settled.get((job.shape, job.limit_s))
        if why and not self._is_special(job):
            return why
        view = self._board.until(self._now_s + job.limit_s)
        why = self._misfits.get((job.shape, view))
        if why is None:
            seats = view.find(
                job.shape, job.suspect_hosts, partial(self._outlasts, job), job.hosts_with_data
            )
            if seats:
                self._place(job, seats)
                return None
            why = self._misfits[job.shape, view] = self._diagnose(job.shape, view)
        return self._plan_ahead(job, why)

    def keep(self, job: Request, area: int, before_s: float = UNKNOWN) -> Span | None:
        """Fence off the GPUs that the job can have soonest, unless that is too far off."""
        before_s = min(before_s, self._last_start_s) - job.grace_s
        outlook = Outlook(self._fleet, self._now_s, self.free, self._as_expected(), self.spans)
        span = outlook.earliest(job, area)
        is_firm = span is not None and span.start_s < before_s
        if not is_firm:
            since_s = self._aged_before_s if self._is_aged(job) else self._now_s - _DAY_S
            span = outlook.nearest(job, area, since_s)
        if span is None or span.start_s >= before_s or self._blocks_itself(job, outlook, span):
            return None
        if is_firm:
            # To let another job overtake it now would waste the time that GPUs have stood idle.
            idle = self._board.until(span.end_s).gpus
            self._note_start(job, span.start_s, any(idle[h] & gpus for h, gpus in span.seats))
        else:
            self._plan.starts_s[job.job_id] = span.start_s
            self._plan.guessed.add(job.job_id)
        self.spans.append(span)
        for board in self._boards:
            board.fence(span)
        return span

    def _blocks_itself(self, job: Request, outlook: Outlook, span: Span) -> bool:
        """Else one small job and one huge one would let an organisation idle the whole fleet."""
        gpu_type, gpus = job.shape.gpu_type, job.shape.gpus
        if gpus <= _IDLE_GPUS_FOR_EACH_OWN:
            return False
        lasting = [r for r in outlook.in_the_way(span.seats) if r.ends_by_s > self._now_s + _DAY_S]
        own_gpus = sum(run.gpus for run in lasting if run.org_id == job.org_id)
        if not 0 < own_gpus * _IDLE_GPUS_FOR_EACH_OWN < gpus:
            return False
        sharers = {run.org_id for run in self.running if run.gpu_type == gpu_type}
        sharers |= {j.org_id for j in self._whole.snapshot.queue if j.shape.gpu_type == gpu_type}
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

    def _own_obstacle(self, job: Request) -> Why | None:
        is_prepaid = self._inside_id is not None
        why = self._budgets.obstacle(job, is_prepaid)
        if why is None and self._budgets.would_delay_its_own(job, is_prepaid):
            return Why.EARLIER_JOB
        if why is Why.MAX_GPUS and self._is_aged(job):
            self._budgets.keep_quota_for(job, is_prepaid)
        return why

    def _new_board(self, gpus: Mapping[int, int]) -> Board:
        board = Board(self._fleet, gpus)
        for span in self.spans:
            board.fence(span)
        return board

    def _outlasts(self, job: Request, host: int) -> int:
        """By how many quarters of its limit the job would keep the host from being empty."""
        for run in self.running[self._runs_noted :]:
            for its_host, _ in run.seats:
                if run.ends_by_s > self._busy_until_s.get(its_host, 0):
                    self._busy_until_s[its_host] = run.ends_by_s
        self._runs_noted = len(self.running)
        left_s = self._busy_until_s.get(host, self._now_s) - self._now_s
        return 0 if left_s >= job.limit_s else int(4 - 4 * left_s / job.limit_s)

    def _take(self, job: Request, seats: Seats) -> None:
        self._budgets.spend(job, self._inside_id is not None)
        for board in self._boards:
            board.take(seats)

    def _place(self, job: Request, seats: Seats) -> None:
        self._take(job, seats)
        for host, gpus in seats:
            self.free[host] &= ~gpus
        self._plan.places.append(Place(job, seats, self._inside_id))
        self.running.append(job.started(self._now_s, seats, self._inside_id))

    def _diagnose(self, shape: Shape, view: View) -> Why:
        if view.roomy(shape).bit_count() >= shape.nodes:
            return Why.TOPOLOGY
        # Up to the next moment, only reservations that have begun are fenced off.
        passing = self._board.until(self._now_s + 1)
        fits = passing is not view and any(self._fleet.groups(shape, passing.fitting(shape)))
        return Why.SET_ASIDE if fits else Why.CAPACITY

    def _is_aged(self, job: Request) -> bool:
        return job.waiting_since_s <= self._aged_before_s

    def _is_special(self, job: Request) -> bool:
        """Whether GPUs are kept for it even if they are for another job already."""
        if job.promise_rank:
            return True
        if job.is_restarting:
            return self._looks["restart", job.shape.gpu_type] < _MOST_RESTART_PROMISES
        return self._is_aged(job) and self._looks["aged", job.shape.gpu_type] < _MOST_AGED_PROMISES

    def _plan_ahead(self, job: Request, why: Why) -> Why:
        """Keep GPUs for the first job that waits in each fabric, and for the special ones."""
        if job.reservation_id != self._inside_id:
            return why  # It goes on to the rest of the fleet.
        gpu_type, is_special = job.shape.gpu_type, self._is_special(job)
        area = self._fleet.area(job.shape) & (-1 if is_special else ~self._closed_fabrics)
        if not job.promise_rank:
            if not area or self._looks["vain", gpu_type] >= _MOST_VAIN_LOOKS:
                self._settled[job.shape, job.limit_s] = why
                return why
            if self._looks[job.org_id, gpu_type] >= _MOST_VAIN_LOOKS_FOR_ONE_ORG:
                return why
        span = self.keep(job, area)
        if span:
            self._budgets.keep_for(job, span.start_s)
        # Waiting for a reservation to end, it needs no GPUs kept, and others should have theirs.
        if span is None or span.start_s in self._reopenings_s:
            self._looks.update([("vain", gpu_type), (job.org_id, gpu_type)])
        elif is_special and self._is_aged(job) and not job.is_restarting:
            self._looks["aged", gpu_type] += 1  # If it closed the fabric, a flood could keep it so.
        else:
            self._looks["restart", gpu_type] += job.is_restarting
            self._closed_fabrics |= self._fleet.fabric_of(span.seats[0][0])
        return why

    def _as_expected(self) -> Sequence[Running]:
        return self.running
