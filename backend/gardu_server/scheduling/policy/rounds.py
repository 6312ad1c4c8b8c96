"""Deals one set of GPUs out to jobs, in the order in which they ask."""

from collections.abc import Mapping, Sequence

from gardu_server.scheduling.policy.board import Board, Span, View
from gardu_server.scheduling.policy.budgets import Budgets
from gardu_server.scheduling.policy.order import ASSUMED_LIMIT_S
from gardu_server.scheduling.policy.preemption import SpotJobs
from gardu_server.scheduling.policy.promises import Outlook
from gardu_server.scheduling.policy.snapshot import (
    Cause,
    Place,
    Plan,
    Request,
    Running,
    Snapshot,
    Why,
)
from gardu_server.scheduling.policy.topology import Seats, Shape

# These bound a pass's time. A pass that has stopped a job is followed by another at once.
_MOST_PREEMPTING_JOBS = 8
_MOST_AGED_PROMISES = 4
_MOST_SPARE_LOOKS = 8  # For restarts, and for jobs that turn out not to fit the fleet as it is.


class Round:
    def __init__(
        self,
        snapshot: Snapshot,
        plan: Plan,
        budgets: Budgets,
        free: Mapping[int, int],
        running: Sequence[Running],
        spans: Sequence[Span] = (),
        reservation_id: str | None = None,
    ) -> None:
        self.free = dict(free)
        self.running = list(running)
        self.spans = list(spans)
        self._now_s, self._fleet = snapshot.now_s, snapshot.fleet
        self._aged_before_s = snapshot.now_s - snapshot.ageing_s
        self._plan, self._budgets = plan, budgets
        self._reservation_id = reservation_id
        self._is_prepaid = reservation_id is not None
        self._board = self._new_board(free)
        self._boards = [self._board]
        # GPUs only get fewer during a round, so a shape that did not fit never will.
        self._misfits: dict[tuple[Shape, View], Why] = {}
        self._settled: dict[tuple[Shape, float], Why] = {}  # Nothing more is tried for their like.
        self._closed_fabrics = 0  # Those that are keeping GPUs for their first job.
        self._aged_left = _MOST_AGED_PROMISES
        self._looks_left = _MOST_SPARE_LOOKS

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
            if seats := view.find(job.shape, job.suspect_hosts):
                self._place(job, seats)
                return None
            why = self._misfits[job.shape, view] = self._diagnose(job.shape, view)
        return self._plan_ahead(job, why)

    def _own_obstacle(self, job: Request) -> Why | None:
        why = self._budgets.obstacle(job, self._is_prepaid)
        if why is None and self._budgets.would_delay_its_own(job, self._is_prepaid):
            return Why.SET_ASIDE
        if why is Why.MAX_GPUS and job.waiting_since_s <= self._aged_before_s:
            self._budgets.keep_for(job, self._now_s)
        return why

    def _new_board(self, gpus: Mapping[int, int]) -> Board:
        board = Board(self._fleet, gpus)
        for span in self.spans:
            board.fence(span)
        return board

    def _take(self, job: Request, seats: Seats) -> None:
        self._budgets.spend(job, self._is_prepaid)
        for board in self._boards:
            board.take(seats)

    def _place(self, job: Request, seats: Seats) -> None:
        self._take(job, seats)
        for host, gpus in seats:
            self.free[host] &= ~gpus
        self._plan.places.append(Place(job, seats, self._reservation_id))
        self.running.append(job.started(self._now_s, seats, self._reservation_id))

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
        area, is_special = self._fleet.area(job.shape), self._is_special(job)
        is_aged = job.waiting_since_s <= self._aged_before_s
        if not is_special:
            area &= ~self._closed_fabrics
        span = None
        if area and self._looks_left:
            span = self._promise(job, area)
            self._aged_left -= is_aged and self._aged_left > 0
            self._looks_left -= span is None or job.is_restarting
        if span is None:
            self._settled[job.shape, job.limit_s] = why
        elif not (is_aged and is_special):  # Or a flood of aged jobs could shut the others out.
            self._closed_fabrics |= self._fleet.fabric_of(span.seats[0][0])
        return why

    def _as_expected(self) -> Sequence[Running]:
        return self.running

    def _promise(self, job: Request, area: int) -> Span | None:
        outlook = Outlook(self._fleet, self._now_s, self.free, self._as_expected(), self.spans)
        firm = outlook.earliest(job, area)
        span = firm or outlook.nearest(job, area)
        if span is None:
            return None
        plan = self._plan
        plan.starts_s.setdefault(job.job_id, span.start_s)
        idle = self._board.until(span.end_s).gpus
        if not firm:
            plan.guessed.add(job.job_id)
        elif job.promise_rank or any(idle[host] & gpus for host, gpus in span.seats):
            # Letting another job overtake it now would waste the time that they stand idle.
            plan.promised.setdefault(job.job_id, len(plan.promised) + 1)
        # Behind a job that may never end, GPUs are not left idle for good.
        patience_s = max(ASSUMED_LIMIT_S, self._now_s - job.waiting_since_s)
        if firm or span.start_s - self._now_s <= 3 * patience_s:
            self.spans.append(span)
            for board in self._boards:
                board.fence(span)
            self._budgets.keep_for(job, span.start_s)
        return span


class PreemptingRound(Round):
    """On-demand jobs' round, where spot jobs are running."""

    def __init__(
        self, snapshot: Snapshot, plan: Plan, budgets: Budgets, spans: Sequence[Span]
    ) -> None:
        super().__init__(snapshot, plan, budgets, snapshot.free, snapshot.running, spans)
        self._cleared_s = self._now_s + max(run.grace_s for run in self.running if run.is_spot)
        soon, cleared, spot = dict(self.free), dict(self.free), []
        for run in self.running:
            is_leaving = run.is_stopping or run.job_id in plan.stops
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
            if not any(self._fleet.groups(shape, cleared.fitting(shape))):
                self._misfits[shape, cleared] = why
            elif seats := self._soon.until(end_s).find(shape) or self._preempt(shape, end_s):
                self._take(job, seats)
                self.spans.append(Span(self._now_s, end_s, seats))
                self._plan.starts_s[job.job_id] = self._cleared_s
                return Why.MAKING_ROOM
            else:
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
