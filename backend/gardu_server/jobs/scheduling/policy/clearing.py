"""A round in which spot jobs make room for on-demand ones."""

from collections.abc import Sequence

from gardu_server.fleet.topology import Allocation, Shape
from gardu_server.jobs.scheduling.policy.availability import Earmark
from gardu_server.jobs.scheduling.policy.backfill import Backfill, Partition, PassState
from gardu_server.jobs.scheduling.policy.preemption import SpotJobs
from gardu_server.jobs.scheduling.policy.snapshot import Request, Running, StopReason, WaitReason

_MOST_PREEMPTING_JOBS = 8  # A pass that has stopped a job is followed by another at once.


class PreemptingBackfill(Backfill):
    def __init__(self, state: PassState, partition: Partition, spot_grace_s: int) -> None:
        super().__init__(state, partition)
        self._cleared_s = self._now_s + spot_grace_s
        soon, cleared, spot = dict(self.free), dict(self.free), []
        for run in self.running:
            is_leaving = run.is_stopping or run.job_id in self._plan.stops
            is_leaving = is_leaving or run.ends_by_s <= self._cleared_s
            if run.is_spot and not is_leaving:
                spot.append(run)
            for host, gpus in run.allocation if is_leaving or run.is_spot else ():
                cleared[host] |= gpus
                soon[host] |= gpus if is_leaving else 0
        # What is free once the leaving jobs have left, and once every spot job has too.
        self._soon, self._cleared = self._new_availability(soon), self._new_availability(cleared)
        self._availabilities += [self._soon, self._cleared]
        self._spot = SpotJobs(self._fleet, spot, self._now_s)
        self._preemptions_left = _MOST_PREEMPTING_JOBS

    def _plan_ahead(self, job: Request, reason: WaitReason) -> WaitReason:
        shape, end_s = job.shape, self._cleared_s + job.limit_s
        cleared = self._cleared.until(end_s)
        if (shape, cleared) not in self._misfits:
            can_fit = any(self._fleet.groups(shape, cleared.fitting(shape)))
            if can_fit and (
                allocation := self._soon.until(end_s).find(shape) or self._preempt(shape, end_s)
            ):
                self._take(job, allocation)
                self.earmarks.append(Earmark(self._now_s, end_s, allocation))
                self._note_start(job, self._cleared_s, keeps_its_place=False)
                return WaitReason.MAKING_ROOM
            self._misfits[shape, cleared] = reason
        return super()._plan_ahead(job, reason)

    def _preempt(self, shape: Shape, end_s: float) -> Allocation:
        if not self._preemptions_left:
            return ()
        self._preemptions_left -= 1
        allocation, victims = self._spot.clear(
            shape, self._soon.until(end_s), self._cleared.until(end_s)
        )
        for victim in victims:
            self._plan.stops[victim.job_id] = StopReason.PREEMPTED
            self._soon.give(victim.allocation)
        return allocation

    def _as_expected(self) -> Sequence[Running]:
        return [
            run._replace(ends_by_s=self._cleared_s) if run.is_spot else run for run in self.running
        ]
