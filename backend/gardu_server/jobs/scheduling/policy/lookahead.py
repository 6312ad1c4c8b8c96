"""When, and on which GPUs, a job that cannot start now will be able to."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from heapq import merge
from operator import itemgetter

from gardu_server.fleet.topology import Allocation, Fleet, mask_of, numbers_in
from gardu_server.jobs.scheduling.policy.neighbours import (
    Earmark,
    Neighbours,
    Occupant,
    admits,
    earmark_of,
    must_leave,
)
from gardu_server.jobs.scheduling.policy.snapshot import UNKNOWN, Request, Running

_TIME = itemgetter(0)


def guessed_end_s(run: Running, now_s: float) -> float:
    """A job with no limit is expected to go on for one to three times as long as it has run."""
    if run.ends_by_s != UNKNOWN:
        return run.ends_by_s
    # In powers of two, so that the guess stands still between passes.
    return run.started_s + (2 << int(now_s - run.started_s).bit_length())


@dataclass(frozen=True)
class Lookahead:
    """What is free now, and what will be."""

    fleet: Fleet
    now_s: float
    free: Mapping[int, int]
    running: Sequence[Running]
    earmarks: Sequence[Earmark]
    neighbours: Neighbours  # With the earmarks and the outsiders.
    outsiders: Sequence[Occupant]

    def earliest(self, job: Request, area: int) -> Earmark | None:
        """The first time at which the running jobs' limits make room for the job."""
        fleet, shape = self.fleet, job.shape
        limited = [run for run in self.running if run.ends_by_s != UNKNOWN]
        releases = [(run.ends_by_s, run.allocation) for run in limited]
        for one in self.outsiders:  # It frees none of these GPUs, but may make room beside them.
            if isinstance(one, Running) and one.ends_by_s != UNKNOWN:
                releases.append((one.ends_by_s, ()))
        releases.sort(key=_TIME)
        reopenings = sorted(
            (earmark.end_s, tuple((host, 0) for host, _ in earmark.allocation))
            for earmark in self.earmarks
            if earmark.end_s != UNKNOWN
        )
        if reopenings:
            releases = list(merge(releases, reopenings, key=_TIME))
        events = [(self.now_s, tuple(self.free.items())), *releases, (UNKNOWN, ())]
        released, fitting = dict.fromkeys(self.free, 0), 0
        for place, (at_s, allocation) in enumerate(events[:-1], 1):
            at_s = max(at_s, self.now_s)
            for host, gpus in allocation:
                gpus = released[host] = released[host] | gpus
                if gpus.bit_count() >= shape.gpus_per_node and area >> host & 1:
                    clear = self._unmarked(host, gpus, job, at_s)
                    fitting |= fleet.has_room(host, clear, shape) << host
            if fitting.bit_count() < shape.nodes or events[place][0] <= at_s:
                continue
            if not any(fleet.groups(shape, fitting)):
                continue
            # A host that had room earlier may by now be too close to its next earmark.
            usable = {h: self._unmarked(h, released[h], job, at_s) for h in numbers_in(fitting)}
            fitting = mask_of(h for h, gpus in usable.items() if fleet.has_room(h, gpus, shape))
            open_hosts = self._admitting(job, fitting, partial(self._is_there, job, at_s))
            if gang := fleet.gang(shape, open_hosts, self._busiest):
                # GPUs that are idle now are left to other jobs, as far as they can be.
                allocation = tuple(self._pick(h, usable[h], ~self.free[h], job) for h in gang)
                return earmark_of(job, at_s, at_s + job.limit_s, allocation)
        return None

    def nearest(self, job: Request, area: int, since_s: float) -> Earmark | None:
        """Where jobs with no limit are in the way: the GPUs that are nearest to being free.

        One that has run from before `since_s` may never end, so nothing is kept idle behind it.
        """
        fleet, shape = self.fleet, job.shape
        usable = dict(self.free)
        for run in self.running:
            if run.ends_by_s != UNKNOWN or run.started_s >= since_s:
                for host, gpus in run.allocation:
                    usable[host] |= gpus
        for earmark in self.earmarks:
            for host, gpus in earmark.allocation:
                usable[host] &= ~gpus
        fitting = mask_of(h for h, gpus in usable.items() if fleet.has_room(h, gpus, shape))

        def stays(one: Occupant) -> bool:
            if isinstance(one, Earmark):
                return True
            return self._end_s(one) == UNKNOWN and one.started_s < since_s

        gang = fleet.gang(shape, self._admitting(job, fitting & area, stays), self._emptiest)
        if not gang:
            return None
        allocation = tuple(self._pick(host, usable[host], self.free[host], job) for host in gang)
        ends_s = [guessed_end_s(run, self.now_s) for run in self.in_the_way(job, allocation)]
        return earmark_of(job, max([self.now_s, *ends_s]), UNKNOWN, allocation)

    def in_the_way(self, job: Request, allocation: Allocation) -> list[Running]:
        """Those on the GPUs, and the soonest to end of those beside which the job has no place."""
        wanted = dict(allocation)
        found = {
            run.job_id: run
            for run in self.running
            if any(gpus & wanted.get(host, 0) for host, gpus in run.allocation)
        }
        for host in numbers_in(mask_of(wanted) & self.neighbours.in_doubt(job.shape)):
            beside = [
                self._runs_by_id.get(one.job_id, one)
                for one in self.neighbours.around(host)
                if isinstance(one, Running) and one.job_id not in found
            ]
            beside.sort(key=lambda run: guessed_end_s(run, self.now_s))
            leaving = must_leave(self.fleet, job.org_id, job.shape, host, (), beside)
            found |= {run.job_id: run for run in leaving}
        return list(found.values())

    def _admitting(self, job: Request, hosts: int, is_there: Callable[[Occupant], bool]) -> int:
        for host in numbers_in(hosts & self.neighbours.in_doubt(job.shape)):
            others = filter(is_there, self.neighbours.around(host))
            if not admits(self.fleet, job.org_id, job.shape, host, others):
                hosts ^= 1 << host
        return hosts

    def _is_there(self, job: Request, at_s: float, one: Occupant) -> bool:
        """Whether the job, started then, would meet it."""
        if isinstance(one, Earmark):
            return at_s < one.end_s and one.start_s < at_s + job.limit_s
        return at_s < self._end_s(one)

    def _end_s(self, run: Running) -> float:
        """As expected, which for a spot job can be before its limit."""
        return self._runs_by_id.get(run.job_id, run).ends_by_s

    @cached_property
    def _runs_by_id(self) -> dict[str, Running]:
        return {run.job_id: run for run in self.running}

    @cached_property
    def _earmarks_by_host(self) -> dict[int, list[tuple[Earmark, int]]]:
        found = defaultdict(list)
        for earmark in self.earmarks:
            for host, gpus in earmark.allocation:
                found[host].append((earmark, gpus))
        return found

    def _unmarked(self, host: int, gpus: int, job: Request, at_s: float) -> int:
        """Those of the GPUs on which the job, started then, would meet no earmark."""
        for earmark, taken in self._earmarks_by_host.get(host, ()):
            if at_s < earmark.end_s and earmark.start_s < at_s + job.limit_s:
                gpus &= ~taken
        return gpus

    def _busiest(self, hosts: int, count: int) -> list[int]:
        return sorted(numbers_in(hosts), key=lambda host: self.free[host].bit_count())[:count]

    def _emptiest(self, hosts: int, count: int) -> list[int]:
        return sorted(numbers_in(hosts), key=lambda host: -self.free[host].bit_count())[:count]

    def _pick(self, host: int, gpus: int, preferred: int, job: Request) -> tuple[int, int]:
        count = job.shape.gpus_per_node
        if job.shape.needs_nvlink:
            groups = [g & gpus for g in self.fleet.nvlink(host) if (g & gpus).bit_count() >= count]
            gpus = max(groups, key=lambda group: (group & preferred).bit_count())
        in_order = numbers_in(gpus & preferred) + numbers_in(gpus & ~preferred)
        return host, mask_of(in_order[:count])
