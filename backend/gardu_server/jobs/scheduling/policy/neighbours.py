"""What keeps a job off a host that has the GPUs: other organisations, processors and memory."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from copy import copy
from typing import NamedTuple, Self

from gardu_server.fleet.topology import ROUNDING, Allocation, Fleet, Shape, numbers_in
from gardu_server.jobs.scheduling.policy.snapshot import Request, Running


class Earmark(NamedTuple):
    """GPUs that are set aside from one time to another, for a waiting job or a reservation."""

    start_s: float
    end_s: float
    allocation: Allocation
    org_id: str
    millicpus: int | None = None
    memory_mib: int | None = None

    @property
    def footprint(self) -> Allocation:
        return self.allocation


Occupant = Running | Earmark


def earmark_of(job: Request, start_s: float, end_s: float, allocation: Allocation) -> Earmark:
    asks = job.shape.millicpus, job.shape.memory_mib
    return Earmark(start_s, end_s, allocation, job.org_id, *asks)


class Neighbours:
    """The jobs and earmarks on each host. It notes nothing where only GPUs matter."""

    def __init__(
        self, fleet: Fleet, occupants: Iterable[Occupant] = (), *, counts_resources: bool = True
    ) -> None:
        self._fleet, self._counts_resources = fleet, counts_resources
        self.is_needed = counts_resources or bool(fleet.for_one_org)
        self._on_host: dict[int, tuple[tuple[Occupant, int], ...]] = {}  # Each with its GPUs.
        self._on_machine: dict[int, tuple[Occupant, ...]] = {}  # By the mask of its hosts.
        self._room: dict[int, tuple[float, float]] = {}
        self._occupied = 0
        self._asked = 0  # Hosts where somebody has asked for processors or memory.
        # Of the hosts that serve one organisation at a time: each one's, anyone's, and several's.
        self._held_by: dict[str, int] = {}
        self._held = self._contested = 0
        for occupant in occupants if self.is_needed else ():
            self.add(occupant)

    def add(self, occupant: Occupant) -> None:
        if not self.is_needed:
            return
        for host, gpus in occupant.footprint:
            if gpus and self._counts_resources:
                self._on_host[host] = (*self._on_host.get(host, ()), (occupant, gpus))
                self._room.pop(host, None)
                self._occupied |= 1 << host
                if occupant.millicpus or occupant.memory_mib:
                    self._asked |= 1 << host
            if machine := self._fleet.machine_of.get(host):
                self._on_machine[machine] = (*self._on_machine.get(machine, ()), occupant)
                own = self._held_by.get(occupant.org_id, 0)
                self._contested |= machine & self._held & ~own
                self._held_by[occupant.org_id] = own | machine
                self._held |= machine

    def plus(self, occupants: Iterable[Occupant]) -> Self:
        if not self.is_needed:
            return self
        other = copy(self)
        other._on_host, other._on_machine = self._on_host.copy(), self._on_machine.copy()
        other._room, other._held_by = self._room.copy(), self._held_by.copy()
        for occupant in occupants:
            other.add(occupant)
        return other

    def closed_to(self, org_id: str) -> int:
        """The hosts that another organisation has to itself."""
        return self.contested_for(org_id) | self._fleet.closed_to(org_id)

    def contested_for(self, org_id: str) -> int:
        """Those of them that it has only for as long as it is there."""
        return self._held & ~self._held_by.get(org_id, 0) | self._contested

    def admitting(self, org_id: str, shape: Shape, hosts: int) -> int:
        """Those of the hosts where one node of the shape may join those who are there."""
        if not self.is_needed:
            return hosts
        hosts &= ~self.closed_to(org_id)
        # Where everyone takes their GPUs' share, free GPUs come with all that a job needs.
        for host in numbers_in(hosts & (self._occupied if shape.has_asks else self._asked)):
            cpu_room, memory_room = self._room_on(host)
            cpus, memory = self._fleet.hosts[host].shares(
                shape.gpus_per_node, shape.millicpus, shape.memory_mib
            )
            if cpus > cpu_room + ROUNDING or memory > memory_room + ROUNDING:
                hosts ^= 1 << host
        return hosts

    def in_doubt(self, shape: Shape) -> int:
        """The hosts where anything but GPUs could be in the shape's way."""
        return -1 if shape.has_asks else self._asked | self._fleet.for_one_org

    def around(self, host: int) -> list[Occupant]:
        """Those who matter to a job on this host, each once."""
        found = [occupant for occupant, _ in self._on_host.get(host, ())]
        found += self._on_machine.get(self._fleet.machine_of.get(host, 0), ())
        return list({id(occupant): occupant for occupant in found}.values())

    def _room_on(self, host: int) -> tuple[float, float]:
        """The processors and the memory that are left, each in GPUs' shares."""
        if host not in self._room:
            found = self._fleet.hosts[host]
            in_order = sorted(self._on_host[host], key=lambda pair: _order(pair[0]))
            cpus, memory = defaultdict[int, float](float), defaultdict[int, float](float)
            for occupant, gpus in in_order:
                devices = numbers_in(gpus)
                needs = found.shares(len(devices), occupant.millicpus, occupant.memory_mib)
                for by_device, need in zip((cpus, memory), needs, strict=True):
                    there = sum(by_device[device] for device in devices)
                    # An earmark begins once its GPUs are free, so it never adds to their load.
                    load = max(there, need) if isinstance(occupant, Earmark) else there + need
                    by_device.update(dict.fromkeys(devices, load / len(devices)))
            whole = found.installed_gpus
            self._room[host] = whole - sum(cpus.values()), whole - sum(memory.values())
        return self._room[host]


def _order(occupant: Occupant) -> tuple[bool, float]:
    return (True, occupant.start_s) if isinstance(occupant, Earmark) else (False, 0)


def without(occupants: Iterable[Occupant], job_ids: Container[str]) -> list[Occupant]:
    return [one for one in occupants if isinstance(one, Earmark) or one.job_id not in job_ids]


def admits(fleet: Fleet, org_id: str, shape: Shape, host: int, others: Iterable[Occupant]) -> bool:
    return bool(Neighbours(fleet, others).admitting(org_id, shape, 1 << host))


def must_leave(
    fleet: Fleet,
    org_id: str,
    shape: Shape,
    host: int,
    staying: Sequence[Occupant],
    movable: Sequence[Running],
) -> list[Running]:
    """Those of `movable`, the likeliest to leave first, beside which the shape has no place.

    None of them, if it would have no place even then.
    """
    leaving: list[Running] = []
    if admits(fleet, org_id, shape, host, staying):
        kept = list(staying)
        for run in reversed(movable):
            if admits(fleet, org_id, shape, host, [*kept, run]):
                kept.append(run)
            else:
                leaving.append(run)
    return leaving
