"""Deals one set of GPUs out to jobs, in the order in which they ask."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gardu_server.scheduling.policy.board import Board, Span, View
from gardu_server.scheduling.policy.budgets import Budgets
from gardu_server.scheduling.policy.preemption import SpotJobs
from gardu_server.scheduling.policy.promises import Outlook
from gardu_server.scheduling.policy.snapshot import (
    UNKNOWN,
    Cause,
    Place,
    Plan,
    Request,
    Reservation,
    Running,
    Snapshot,
    Why,
)
from gardu_server.scheduling.policy.topology import Seats, Shape

_DAY_S = 86400
_FURTHEST_PROMISE_S = 7 * _DAY_S
# These bound a pass's time. A pass that has stopped a job is followed by another at once.
_MOST_PREEMPTING_JOBS = 8
_MOST_AGED_PROMISES = 4
_MOST_SPARE_LOOKS = 8  # For restarts, and for jobs that nothing can usefully be kept for.


@dataclass(frozen=True)
class Pass:
    """What the rounds of one pass share."""

    snapshot: Snapshot
    plan: Plan
    budgets: Budgets
    waiting_orgs: int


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
            self._now_s + _FURTHEST_PROMISE_S, inside.end_s if inside else UNKNOWN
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
        self._aged_left, self._looks_left = _MOST_AGED_PROMISES, _MOST_SPARE_LOOKS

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
            seats = view.find(job.shape, job.suspect_hosts, lambda host: self._outlasts(job, host))
            if seats:
                self._place(job, seats)
                return None
            why = self._misfits[job.shape, view] = self._diagnose(job.shape, view)
        return self._plan_ahead(job, why)

    def keep(self, job: Request, area: int) -> Span | None:
        """Fence off the GPUs that the job can have soonest, unless that is too far off."""
        outlook = Outlook(self._fleet, self._now_s, self.free, self._as_expected(), self.spans)
        span = outlook.earliest(job, area)
        is_firm = span is not None and span.start_s + job.grace_s < self._last_start_s
        if not is_firm:
            is_aged = job.waiting_since_s <= self._aged_before_s
            span = outlook.nearest(
                job, area, self._aged_before_s if is_aged else self._now_s - _DAY_S
            )
        if span is None or span.start_s + job.grace_s >= self._last_start_s:
            return None
        if self._blocks_itself(job, outlook, span):
            return None
        idle = self._board.until(span.end_s).gpus
        if not is_firm:
            self._plan.guessed.add(job.job_id)
        elif job.promise_rank or any(idle[host] & gpus for host, gpus in span.seats):
            self._rank(job)  # To let another job overtake it now would waste their idle time.
        self._plan.starts_s[job.job_id] = span.start_s
        self.spans.append(span)
        for board in self._boards:
            board.fence(span)
        return span

    def _blocks_itself(self, job: Request, outlook: Outlook, span: Span) -> bool:
        """Else one small job and one huge one would let an organisation idle the whole fleet."""
        share_gpus = self._fleet.gpus_by_type[job.shape.gpu_type] / self._whole.waiting_orgs
        if job.shape.gpus <= share_gpus:
            return False
        lasting = [r for r in outlook.in_the_way(span.seats) if r.ends_by_s > self._now_s + _DAY_S]
        own_gpus = sum(run.gpus for run in lasting if run.org_id == job.org_id)
        return 0 < own_gpus * 4 < job.shape.gpus

    def _rank(self, job: Request) -> None:
        self._plan.promised[job.job_id] = len(self._plan.promised) + 1

    def _own_obstacle(self, job: Request) -> Why | None:
        is_prepaid = self._inside_id is not None
        why = self._budgets.obstacle(job, is_prepaid)
        if why is None and self._budgets.would_delay_its_own(job, is_prepaid):
            return Why.SET_ASIDE
        if why is Why.MAX_GPUS and job.waiting_since_s <= self._aged_before_s:
            self._budgets.keep_for(job, self._now_s)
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

    def _is_special(self, job: Request) -> bool:
        """Whether GPUs are kept for it even if they are for another job already."""
        is_aged = job.waiting_since_s <= self._aged_before_s
        return bool(job.is_restarting or job.promise_rank or (is_aged and self._aged_left))

    def _plan_ahead(self, job: Request, why: Why) -> Why:
        """Keep GPUs for the first job that waits in each fabric, and for the special ones."""
        if job.reservation_id != self._inside_id:
            return why  # It goes on to the rest of the fleet.
        area, is_special = self._fleet.area(job.shape), self._is_special(job)
        # An aged job closes no fabric, or a flood of them could shut the others out.
        closes = not (is_special and job.waiting_since_s <= self._aged_before_s)
        if not is_special:
            area &= ~self._closed_fabrics
        if not (area and self._looks_left):
            self._settled[job.shape, job.limit_s] = why
            return why
        span = self.keep(job, area)
        is_useful = span is not None and span.start_s not in self._reopenings_s
        self._aged_left -= not closes and self._aged_left > 0
        if span:
            self._budgets.keep_for(job, span.start_s)
        if span and is_useful and closes:
            self._closed_fabrics |= self._fleet.fabric_of(span.seats[0][0])
        if not is_useful:
            self._settled[job.shape, job.limit_s] = why
        self._looks_left -= job.is_restarting or not is_useful
        return why

    def _as_expected(self) -> Sequence[Running]:
        return self.running


class PreemptingRound(Round):
    """On-demand jobs' round, where there are spot jobs."""

    def __init__(self, whole: Pass, ground: Ground, spot_grace_s: int) -> None:
        super().__init__(whole, ground)
        self._cleared_s = self._now_s + spot_grace_s
        soon, cleared, spot = dict(self.free), dict(self.free), []
        for run in self.running:
            is_leaving = run.is_stopping or run.job_id in self._plan.stops
            is_leaving = is_leaving or run.ends_by_s <= self._cleared_s
            if run.is_spot and not is_leaving:
                spot.append(run)
            for host, gpus in run.seats if is_leaving or run.is_spot else ():
                cleared[host] |= gpus
                soon[host] |= gpus if is_leaving else 0
        # What is free once the leaving jobs have left, and once every spot job has too.
        self._soon, self._cleared = self._new_board(soon), self._new_board(cleared)
        self._boards += [self._soon, self._cleared]
        self._spot = SpotJobs(self._fleet, spot, self._now_s)
        self._preemptions_left = _MOST_PREEMPTING_JOBS

    def _plan_ahead(self, job: Request, why: Why) -> Why:
        shape, end_s = job.shape, self._cleared_s + job.limit_s
        cleared = self._cleared.until(end_s)
        if (shape, cleared) not in self._misfits:
            can_fit = any(self._fleet.groups(shape, cleared.fitting(shape)))
            if can_fit and (
                seats := self._soon.until(end_s).find(shape) or self._preempt(shape, end_s)
            ):
                self._take(job, seats)
                self.spans.append(Span(self._now_s, end_s, seats))
                self._plan.starts_s[job.job_id] = self._cleared_s
                if job.promise_rank:
                    self._rank(job)
                return Why.MAKING_ROOM
            self._misfits[shape, cleared] = why
        return super()._plan_ahead(job, why)

    def _preempt(self, shape: Shape, end_s: float) -> Seats:
        if not self._preemptions_left:
            return ()
        self._preemptions_left -= 1
        seats, victims = self._spot.clear(
            shape, self._soon.until(end_s), self._cleared.until(end_s)
        )
        for victim in victims:
            self._plan.stops[victim.job_id] = Cause.PREEMPTED
            self._soon.give(victim.seats)
        return seats

    def _as_expected(self) -> Sequence[Running]:
        return [
            run._replace(ends_by_s=self._cleared_s) if run.is_spot else run for run in self.running
        ]
