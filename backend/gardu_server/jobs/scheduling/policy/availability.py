"""Which GPUs a job can have, given how long it would keep them."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from gardu_server.fleet.topology import Allocation, Fleet, Shape, mask_of, numbers_in
from gardu_server.jobs.scheduling.policy.snapshot import Reservation, Running

_HOSTS_COMPARED = 8


class Earmark(NamedTuple):
    """GPUs that are spoken for, from one time to another."""

    start_s: float
    end_s: float
    allocation: Allocation


class FreeGpus:
    """Some GPUs, with their hosts indexed by how many each has."""

    def __init__(self, fleet: Fleet, gpus: dict[int, int]) -> None:
        self.fleet = fleet
        self.gpus = gpus
        exactly: dict[int, int] = defaultdict(int)
        for host, mask in gpus.items():
            if mask:
                exactly[mask.bit_count()] |= 1 << host
        self._at_least = [0] * (max(exactly, default=0) + 2)
        for count in range(len(self._at_least) - 2, 0, -1):
            self._at_least[count] = self._at_least[count + 1] | exactly[count]

    def take(self, allocation: Allocation) -> None:
        for host, taken in allocation:
            before = self.gpus[host]
            self.gpus[host] = after = before & ~taken
            for count in range(after.bit_count() + 1, before.bit_count() + 1):
                self._at_least[count] ^= 1 << host

    def roomy(self, shape: Shape) -> int:
        """The hosts that have enough GPUs for one node of the shape, however they are joined."""
        if shape.gpus_per_node >= len(self._at_least):
            return 0
        return self._at_least[shape.gpus_per_node] & self.fleet.area(shape)

    def fitting(self, shape: Shape) -> int:
        hosts = self.roomy(shape)
        if shape.needs_nvlink:
            has_room = self.fleet.has_room
            return mask_of(h for h in numbers_in(hosts) if has_room(h, self.gpus[h], shape))
        return hosts

    def find(
        self,
        shape: Shape,
        avoided_hosts: int = 0,
        cost: Callable[[int], int] | None = None,
        hosts_with_data: int = 0,
    ) -> Allocation:
        """A whole gang, or nothing. `cost` picks a lone node's host from among the fullest."""
        fleet, hosts = self.fleet, self.fitting(shape)
        for avoided in (avoided_hosts, fleet.cold):
            if avoided and any(fleet.groups(shape, hosts & ~avoided)):
                hosts &= ~avoided
        # Staging is free and happens once, so it is never worth a slower link at every step.
        if (cached := hosts & hosts_with_data) and (
            fleet.tightest_level(shape, cached) == fleet.tightest_level(shape, hosts)
        ):
            hosts = cached
        if cost and shape.nodes == 1 and (used := hosts & self._partly_used()).bit_count() > 1:
            gang = [min(self._fullest(used, _HOSTS_COMPARED), key=cost)]
        else:
            gang = fleet.gang(shape, hosts, self._fullest)
        return tuple([fleet.pick_gpus(host, self.gpus[host], shape) for host in gang])

    def _partly_used(self) -> int:
        sizes = self.fleet.hosts_by_size.items()
        return ~sum(hosts & self._at_least[n] for n, hosts in sizes if n < len(self._at_least))

    def _fullest(self, hosts: int, count: int) -> list[int]:
        """So that empty hosts stay state."""
        chosen: list[int] = []
        for roomier in self._at_least[2:]:
            if tightest := hosts & ~roomier:
                chosen += numbers_in(tightest, count - len(chosen))
                if len(chosen) == count:
                    break
                hosts &= roomier
        return chosen


class Availability:
    """GPUs, less those behind fences: a job may have these only if it leaves in time."""

    def __init__(self, fleet: Fleet, gpus: Mapping[int, int]) -> None:
        self._fleet = fleet
        self._gpus = dict(gpus)
        self._earmarks: list[Earmark] = []
        self._starts_s: list[float] = []
        self._views: dict[int, FreeGpus] = {}  # By the number of fences that a job would run into.

    def earmark(self, earmark: Earmark) -> None:
        earlier = bisect_left(self._starts_s, earmark.start_s)
        self._earmarks.insert(earlier, earmark)
        insort(self._starts_s, earmark.start_s)
        self._views = {count: view for count, view in self._views.items() if count <= earlier}

    def until(self, end_s: float) -> FreeGpus:
        count = bisect_left(self._starts_s, end_s)
        view = self._views.get(count)
        if view is None:
            gpus = self._gpus.copy()
            for fence in self._earmarks[:count]:
                for host, fenced in fence.allocation:
                    gpus[host] &= ~fenced
            view = self._views[count] = FreeGpus(self._fleet, gpus)
        return view

    def take(self, allocation: Allocation) -> None:
        for host, taken in allocation:
            self._gpus[host] &= ~taken
        for view in self._views.values():
            view.take(allocation)

    def give(self, allocation: Allocation) -> None:
        for host, given in allocation:
            self._gpus[host] |= given
        self._views = {}


def find_for_window(
    fleet: Fleet,
    shape: Shape,
    hosts: int,
    start_s: float,
    end_s: float,
    running: Sequence[Running],
    reservations: Iterable[Reservation],
) -> Allocation:
    """GPUs for a new reservation. It displaces spot jobs only if it must."""
    allowed = {host: gpus if hosts >> host & 1 else 0 for host, gpus in fleet.all_gpus.items()}
    view = FreeGpus(fleet, allowed)
    for other in reservations:
        if other.start_s < end_s and start_s < other.end_s:
            view.take(other.allocation)
    allocation: Allocation = ()
    for is_spot in (False, True):
        for run in running:
            if run.is_spot == is_spot and run.ends_by_s > start_s:
                view.take(run.allocation)
        allocation = view.find(shape) or allocation
    return allocation
