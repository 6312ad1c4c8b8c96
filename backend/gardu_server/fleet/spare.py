"""Where a job with no GPU can run: on a host's spare, and on the shares that its GPUs leave."""

from collections.abc import Iterable
from typing import NamedTuple

from gardu.protocol.agent import NO_GPU_TYPE
from gardu_server.fleet.topology import ROUNDING, Chooser, Fleet, Host, Shape, mask_of, numbers_in


class Room(NamedTuple):
    """Processors and memory on one host. Either may be negative, where too much is taken."""

    millicpus: float
    memory_mib: float

    @classmethod
    def asked(cls, millicpus: int | None, memory_mib: int | None) -> "Room":
        return cls(millicpus or 0, memory_mib or 0)

    def less(self, taken: Iterable["Room"]) -> "Room":
        millicpus, memory_mib = self
        for one in taken:
            millicpus, memory_mib = millicpus - one.millicpus, memory_mib - one.memory_mib
        return Room(millicpus, memory_mib)

    def holds(self, other: "Room") -> bool:
        return self.less([other]).is_enough

    @property
    def is_enough(self) -> bool:
        return min(self) >= -1000 * ROUNDING


def set_aside(host: Host) -> Room:
    """What no job with GPUs can ever need."""
    return Room.asked(host.spare_millicpus, host.spare_memory_mib)


def whole(host: Host) -> Room:
    """What jobs with no GPU can have together while every GPU is idle."""
    if host.spare_millicpus is None:
        return Room(0, 0)
    spare = set_aside(host)
    millicpus, memory_mib = host.millicpus or 0, host.memory_mib or 0
    return Room(spare.millicpus + millicpus, spare.memory_mib + memory_mib)


def taken_by(host: Host, gpus: int, millicpus: int | None, memory_mib: int | None) -> Room:
    """What a job asks for, or else its GPUs' share."""
    part = gpus / host.installed_gpus
    return Room(
        millicpus or part * (host.millicpus or 0), memory_mib or part * (host.memory_mib or 0)
    )


def area(fleet: Fleet, shape: Shape) -> int:
    """The hosts that could ever be one of the shape's nodes."""
    hosts = 0
    for typed in _by_type(fleet, shape):
        hosts |= fleet.area(typed._replace(millicpus=None, memory_mib=None))
    asked = Room.asked(shape.millicpus, shape.memory_mib)
    return mask_of(
        number
        for number in numbers_in(hosts)
        if fleet.hosts[number].spare_millicpus is not None
        and whole(fleet.hosts[number]).holds(asked)
    )


def gang(fleet: Fleet, shape: Shape, candidates: int, choose: Chooser | None = None) -> list[int]:
    """Of one type of node and one fabric, like any gang. Empty if there is none."""
    choose = choose or numbers_in
    if shape.nodes == 1:
        return fleet.gang(shape, candidates, choose)
    for typed in _by_type(fleet, shape):
        if found := fleet.gang(typed, candidates, choose):
            return found
    return []


def _by_type(fleet: Fleet, shape: Shape) -> list[Shape]:
    wanted = [name for name in fleet.gpus_by_type if shape.gpu_type in (NO_GPU_TYPE, name)]
    return [shape._replace(gpu_type=name) for name in wanted]
