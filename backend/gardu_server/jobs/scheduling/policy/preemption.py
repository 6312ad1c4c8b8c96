"""Which spot jobs give way: as few as will do, and of those the ones that lose the least work."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gardu_server.fleet.topology import Allocation, Fleet, Shape, numbers_in
from gardu_server.jobs.scheduling.policy.availability import FreeGpus
from gardu_server.jobs.scheduling.policy.backfill import Backfill, Partition, PassState
from gardu_server.jobs.scheduling.policy.decisions import StopReason, WaitReason
from gardu_server.jobs.scheduling.policy.neighbours import admits, earmark_of, must_leave, without
from gardu_server.jobs.scheduling.policy.snapshot import Request, Running

_MOST_PREEMPTING_JOBS = 8  # A pass that has stopped a job is followed by another at once.


class PreemptingBackfill(Backfill):
    """A round in which spot jobs make room for on-demand ones."""

    def __init__(self, state: PassState, partition: Partition, spot_grace_s: int) -> None:
        super().__init__(state, partition)
        self._cleared_s = self._now_s + spot_grace_s
        soon, cleared, spot = dict(self.free), dict(self.free), []
        lasting = []
        for run in self.running:
            is_leaving = run.is_stopping or run.job_id in self._plan.stops
            is_leaving = is_leaving or run.ends_by_s <= self._cleared_s
            if run.is_spot and not is_leaving:
                spot.append(run)
            if is_leaving or run.is_spot:
                for host, gpus in run.allocation:
                    cleared[host] |= gpus
                    soon[host] |= gpus if is_leaving else 0
            else:
                lasting.append(run)
        # What is free once the leaving jobs have left, and once every spot job has too.
        self._soon = self._new_availability(soon, lasting + spot)
        self._cleared = self._new_availability(cleared, lasting)
        self._availabilities += [self._soon, self._cleared]
        self._spot = _SpotJobs(self._fleet, spot, self._now_s)
        self._preemptions_left = _MOST_PREEMPTING_JOBS

    def _plan_ahead(self, job: Request, reason: WaitReason) -> WaitReason:
        shape, end_s = job.shape, self._cleared_s + job.limit_s
        kind, cleared = self._kind_of(job), self._cleared.until(end_s)
        if (kind, cleared) not in self._misfits:
            allocation: Allocation = ()
            if any(self._fleet.groups(shape, cleared.fitting(job.org_id, shape))):
                soon = self._soon.until(end_s)
                allocation = soon.find(job.org_id, shape) or self._preempt(job, end_s)
            if allocation:
                self._take(job, job.started(self._cleared_s, allocation))
                self.earmarks.append(earmark_of(job, self._now_s, end_s, allocation))
                self._note_start(job, self._cleared_s, keeps_its_place=False)
                return WaitReason.MAKING_ROOM
            self._misfits[kind, cleared] = reason
        return super()._plan_ahead(job, reason)

    def _preempt(self, job: Request, end_s: float) -> Allocation:
        if not self._preemptions_left:
            return ()
        self._preemptions_left -= 1
        soon, cleared = self._soon.until(end_s), self._cleared.until(end_s)
        allocation, victims = self._spot.clear(job, soon, cleared)
        for victim in victims:
            self._plan.stops[victim.job_id] = StopReason.PREEMPTED
        self._soon.give(victims)
        return allocation

    def _as_expected(self) -> Sequence[Running]:
        return [
            run._replace(ends_by_s=self._cleared_s) if run.is_spot else run for run in self.running
        ]


class _Choice(NamedTuple):
    """Jobs to preempt. The smaller of two choices is the better."""

    jobs: int
    lost_gpu_seconds: float
    job_ids: tuple[str, ...]


_NO_VICTIMS = _Choice(0, 0, ())
_Cleared = tuple[Allocation, list[Running]]  # A gang's GPUs, and the jobs that must leave them.


class _SpotJobs:
    def __init__(self, fleet: Fleet, runs: Iterable[Running], now_s: float) -> None:
        self._fleet = fleet
        self._runs = {run.job_id: run for run in runs}
        self._loss = {id_: run.gpus * (now_s - run.saved_s) for id_, run in self._runs.items()}
        self._on_host: dict[int, list[tuple[str, int]]] = defaultdict(list)
        for job_id in sorted(self._runs, key=self._loss.__getitem__):
            for host, gpus in self._runs[job_id].allocation:
                self._on_host[host].append((job_id, gpus))
        self._choices: dict[tuple[int, int, int, int, bool], _Choice] = {}

    def clear(self, job: Request, soon: FreeGpus, cleared: FreeGpus) -> _Cleared:
        """Given the GPUs that are free without preemption, and with all spot jobs stopped."""
        fleet, shape = self._fleet, job.shape
        candidates = cleared.fitting(job.org_id, shape)
        levels = list(fleet.groups(shape, candidates))
        if not levels:
            return (), []
        choices = {
            host: self._choose_on(host, shape, soon.gpus[host], cleared.gpus[host])
            for host in numbers_in(candidates)
        }
        in_doubt = candidates & soon.neighbours.in_doubt(shape)
        for host in numbers_in(in_doubt):
            choices[host] = self._with_neighbours(job, host, choices[host], soon)
        if shape.nodes == 1:
            gang = [min(choices, key=choices.__getitem__)]
        else:
            gangs = [
                gang
                for groups in levels
                for group in groups
                for gang in _gangs(numbers_in(group), shape.nodes, choices)
            ]
            gang = min(gangs, key=lambda gang: self._together(choices[host] for host in gang)[:2])

        def left_by(job_ids: Sequence[str], host: int) -> int:
            freed = sum(gpus for job_id, gpus in self._on_host[host] if job_id in job_ids)
            return (soon.gpus[host] | freed) & cleared.gpus[host]

        def is_open(job_ids: Sequence[str], host: int) -> bool:
            others = without(soon.neighbours.around(host), job_ids)
            return admits(fleet, job.org_id, shape, host, others)

        # One host's victim may span another host too, and so spare that one's own.
        victims = list(self._together(choices[host] for host in gang).job_ids)
        for job_id in sorted(victims, key=self._loss.__getitem__, reverse=True):
            others = [other for other in victims if other != job_id]
            hosts = [host for host, _ in self._runs[job_id].allocation if host in gang]
            has_gpus = all(fleet.has_room(host, left_by(others, host), shape) for host in hosts)
            if has_gpus and all(is_open(others, host) for host in gang if in_doubt >> host & 1):
                victims = others
        allocation = tuple(fleet.pick_gpus(host, left_by(victims, host), shape) for host in gang)
        return allocation, [self._runs[job_id] for job_id in victims]

    def _with_neighbours(self, job: Request, host: int, choice: _Choice, soon: FreeGpus) -> _Choice:
        """Also the spot jobs of other organisations, or with processors or memory that it needs."""
        beside = without(soon.neighbours.around(host), choice.job_ids)
        spot = [one for one in beside if isinstance(one, Running) and one.job_id in self._runs]
        spot.sort(key=lambda run: self._loss[run.job_id])
        staying = without(beside, self._runs)
        leaving = must_leave(self._fleet, job.org_id, job.shape, host, staying, spot)
        return self._choice([*choice.job_ids, *(run.job_id for run in leaving)])

    def _choose_on(self, host: int, shape: Shape, free: int, usable: int) -> _Choice:
        key = host, shape.gpus_per_node, free, usable, shape.needs_nvlink
        if key not in self._choices:
            parts = self._fleet.nvlink(host) if shape.needs_nvlink else (usable,)
            wanted = shape.gpus_per_node
            self._choices[key] = min(
                self._cheapest(host, part & usable & ~free, wanted - (part & free).bit_count())
                for part in parts
                if (part & usable).bit_count() >= wanted
            )
        return self._choices[key]

    def _cheapest(self, host: int, among: int, wanted: int) -> _Choice:
        if wanted <= 0:
            return _NO_VICTIMS
        sizes = []  # How many of these GPUs each job would free, cheapest job first.
        for job_id, gpus in self._on_host[host]:
            if gpus & among:
                sizes.append((job_id, (gpus & among).bit_count()))
        # Most often the cheapest jobs are also as few as any.
        fewest = math.ceil(wanted / max(size for _, size in sizes))
        if sum(size for _, size in sizes[:fewest]) >= wanted:
            return self._choice([job_id for job_id, _ in sizes[:fewest]])
        best: dict[int, tuple[int, float, tuple[str, ...]]] = {0: _NO_VICTIMS}  # By GPUs freed.
        for job_id, size in sizes:
            for freed, (jobs, lost, job_ids) in list(best.items()):
                choice = jobs + 1, lost + self._loss[job_id], (*job_ids, job_id)
                freed = min(wanted, freed + size)
                if freed not in best or choice < best[freed]:
                    best[freed] = choice
        return _Choice(*best[wanted])

    def _together(self, choices: Iterable[_Choice]) -> _Choice:
        return self._choice(sorted({job_id for choice in choices for job_id in choice.job_ids}))

    def _choice(self, job_ids: Sequence[str]) -> _Choice:
        return _Choice(len(job_ids), sum(map(self._loss.__getitem__, job_ids)), tuple(job_ids))


def _gangs(hosts: list[int], nodes: int, choices: dict[int, _Choice]) -> list[list[int]]:
    """Two good gangs: of the cheapest hosts, and of those whose victims clear several at once."""
    cheapest = sorted(hosts, key=choices.__getitem__)
    wanted = nodes - sum(not choices[host].jobs for host in hosts)
    clears = Counter(job_id for host in hosts for job_id in choices[host].job_ids)
    if wanted <= 1 or max(clears.values()) == 1:
        return [cheapest[:nodes]]

    def shared_cost(host: int) -> float:
        return sum(1 / min(clears[job_id], wanted) for job_id in choices[host].job_ids)

    return [cheapest[:nodes], sorted(cheapest, key=shared_cost)[:nodes]]
