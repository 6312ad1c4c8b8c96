"""Which GPUs a job can have, given how long it would keep them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter

from gardu_server.fleet.topology import Allocation, Fleet, Shape, mask_of, numbers_in
from gardu_server.jobs.scheduling.policy.neighbours import Earmark, Neighbours, Occupant, without
from gardu_server.jobs.scheduling.policy.snapshot import Running

_HOSTS_COMPARED = 8
_START = attrgetter("start_s")


class FreeGpus:
    """Some GPUs, with their hosts indexed by how many each has."""

    def __init__(self, fleet: Fleet, gpus: dict[int, int], neighbours: Neighbours) -> None:
        self.fleet = fleet
        self.gpus = gpus
        self.neighbours = neighbours
        exactly: dict[int, int] = defaultdict(int)
        for host, mask in gpus.items():
            if mask:
                exactly[mask.bit_count()] |= 1 << host
        self._at_least = [0] * (max(exactly, default=0) + 2)
        for count in range(len(self._at_least) - 2, 0, -1):
            self._at_least[count] = self._at_least[count + 1] | exactly[count]

    def take(self, occupant: Occupant) -> None:
        self.neighbours.add(occupant)
        for host, taken in occupant.allocation:
            before = self.gpus[host]
            self.gpus[host] = after = before & ~taken
            for count in range(after.bit_count() + 1, before.bit_count() + 1):
                self._at_least[count] ^= 1 << host

    def with_enough(self, shape: Shape) -> int:
        """The hosts that have enough GPUs for one node of the shape, however they are joined."""
        if shape.gpus_per_node >= len(self._at_least):
            return 0
        return self._at_least[shape.gpus_per_node] & self.fleet.area(shape)

    def fitting(self, org_id: str, shape: Shape) -> int:
        return self.neighbours.admitting(org_id, shape, self.with_gpus(shape))

    def with_gpus(self, shape: Shape) -> int:
        """The hosts whose GPUs can be one node of the shape."""
        hosts = self.with_enough(shape)
        if shape.needs_nvlink:
            has_room = self.fleet.has_room
            return mask_of(h for h in numbers_in(hosts) if has_room(h, self.gpus[h], shape))
        return hosts

    def find(
        self,
        org_id: str,
        shape: Shape,
        avoided_hosts: int = 0,
        cost: Callable[[int], int] | None = None,
        hosts_with_data: int = 0,
    ) -> Allocation:
        """A whole gang, or nothing. `cost` picks a lone node's host from among the fullest."""
        fleet, hosts = self.fleet, self.fitting(org_id, shape)
        for avoided in (avoided_hosts, fleet.cold):
            if avoided and any(fleet.groups(shape, hosts & ~avoided)):
                hosts &= ~avoided
        # Staging is free and happens once, so it is never worth a slower link at every step.
        cached = hosts & hosts_with_data
        if cached and fleet.tightest_level(shape, cached) == fleet.tightest_level(shape, hosts):
            hosts = cached
        used = hosts & self._partly_used() if cost and shape.nodes == 1 else 0
        if cost and used.bit_count() > 1:
            gang = [min(self._fullest(used, _HOSTS_COMPARED), key=cost)]
        else:
            gang = fleet.gang(shape, hosts, self._fullest)
        return tuple([fleet.pick_gpus(host, self.gpus[host], shape) for host in gang])

    def _partly_used(self) -> int:
        sizes = self.fleet.hosts_by_size.items()
        return ~sum(hosts & self._at_least[n] for n, hosts in sizes if n < len(self._at_least))

    def _fullest(self, hosts: int, count: int) -> list[int]:
        """So that empty hosts stay whole."""
        chosen: list[int] = []
        for roomier in self._at_least[2:]:
            if tightest := hosts & ~roomier:
                chosen += numbers_in(tightest, count - len(chosen))
                if len(chosen) == count:
                    break
                hosts &= roomier
        return chosen


class Availability:
    """Free GPUs over time: a job may have earmarked ones only if it ends before the earmark."""

    def __init__(
        self,
        fleet: Fleet,
        gpus: Mapping[int, int],
        occupants: Iterable[Occupant],
        counts_resources: bool,
    ) -> None:
        self._fleet, self._counts_resources = fleet, counts_resources
        self._occupants = list(occupants)
        self.neighbours = Neighbours(fleet, self._occupants, counts_resources=counts_resources)
        self._gpus = dict(gpus)
        self._earmarks: list[Earmark] = []
        self._views: dict[int, FreeGpus] = {}  # By how many earmarks a job would run into.

    def earmark(self, earmark: Earmark) -> None:
        earlier = bisect_left(self._earmarks, earmark.start_s, key=_START)
        self._earmarks.insert(earlier, earmark)
        self._views = {count: view for count, view in self._views.items() if count <= earlier}

    def until(self, end_s: float) -> FreeGpus:
        count = bisect_left(self._earmarks, end_s, key=_START)
        view = self._views.get(count)
        if view is None:
            gpus = self._gpus.copy()
            for earmark in self._earmarks[:count]:
                for host, taken in earmark.allocation:
                    gpus[host] &= ~taken
            neighbours = self.neighbours.plus(self._earmarks[:count])
            view = self._views[count] = FreeGpus(self._fleet, gpus, neighbours)
        return view

    def take(self, run: Running) -> None:
        self._occupants.append(run)
        self.neighbours.add(run)
        for host, taken in run.allocation:
            self._gpus[host] &= ~taken
        for view in self._views.values():
            view.take(run)

    def give(self, runs: Iterable[Running]) -> None:
        leaving_ids = set()
        for run in runs:
            leaving_ids.add(run.job_id)
            for host, given in run.allocation:
                self._gpus[host] |= given
        self._views = {}
        if self.neighbours.is_needed:
            self._occupants = without(self._occupants, leaving_ids)
            counts = self._counts_resources
            self.neighbours = Neighbours(self._fleet, self._occupants, counts_resources=counts)
