"""Which spot jobs give way: as few as will do, and of those the ones that lose the least work."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gardu_server.fleet.topology import Allocation, Fleet, Shape, numbers_in
from gardu_server.jobs.scheduling.policy.availability import FreeGpus
from gardu_server.jobs.scheduling.policy.snapshot import Running


class _Choice(NamedTuple):
    """The smaller of two is the better."""

    jobs: int
    lost_gpu_seconds: float
    job_ids: tuple[str, ...]


_NOBODY = _Choice(0, 0, ())


class SpotJobs:
    def __init__(self, fleet: Fleet, runs: Iterable[Running], now_s: float) -> None:
        self._fleet = fleet
        self._runs = {run.job_id: run for run in runs}
        self._loss = {id_: run.gpus * (now_s - run.saved_s) for id_, run in self._runs.items()}
        self._on_host: dict[int, list[tuple[str, int]]] = defaultdict(list)
        for job_id in sorted(self._runs, key=self._loss.__getitem__):
            for host, gpus in self._runs[job_id].allocation:
                self._on_host[host].append((job_id, gpus))
        self._known: dict[tuple[int, int, int, int, bool], _Choice] = {}

    def clear(
        self, shape: Shape, without: FreeGpus, with_all: FreeGpus
    ) -> tuple[Allocation, list[Running]]:
        """The GPUs for a gang, and the spot jobs that must leave them."""
        fleet, candidates = self._fleet, with_all.fitting(shape)
        levels = list(fleet.groups(shape, candidates))
        if not levels:
            return (), []
        choices = {
            host: self._on(host, shape, without.gpus[host], with_all.gpus[host])
            for host in numbers_in(candidates)
        }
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
            return (without.gpus[host] | freed) & with_all.gpus[host]

        # One host's victim may span another host too, and so spare that one's own.
        victims = list(self._together(choices[host] for host in gang).job_ids)
        for job_id in sorted(victims, key=self._loss.__getitem__, reverse=True):
            others = [other for other in victims if other != job_id]
            hosts = [host for host, _ in self._runs[job_id].allocation if host in gang]
            if all(fleet.has_room(host, left_by(others, host), shape) for host in hosts):
                victims = others
        allocation = tuple(fleet.pick_gpus(host, left_by(victims, host), shape) for host in gang)
        return allocation, [self._runs[job_id] for job_id in victims]

    def _on(self, host: int, shape: Shape, free: int, usable: int) -> _Choice:
        key = host, shape.gpus_per_node, free, usable, shape.needs_nvlink
        if key not in self._known:
            parts = self._fleet.nvlink(host) if shape.needs_nvlink else (usable,)
            self._known[key] = min(
                self._cheapest(
                    host, part & usable & ~free, shape.gpus_per_node - (part & free).bit_count()
                )
                for part in parts
                if (part & usable).bit_count() >= shape.gpus_per_node
            )
        return self._known[key]

    def _cheapest(self, host: int, among: int, wanted: int) -> _Choice:
        if wanted <= 0:
            return _NOBODY
        sizes = [(id_, size) for id_, g in self._on_host[host] if (size := (g & among).bit_count())]
        # Most often the cheapest jobs are also as few as any.
        fewest = -(-wanted // max(size for _, size in sizes))
        if sum(size for _, size in sizes[:fewest]) >= wanted:
            return self._choice([job_id for job_id, _ in sizes[:fewest]])
        best: dict[int, tuple[int, float, tuple[str, ...]]] = {0: _NOBODY}  # By GPUs freed.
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
