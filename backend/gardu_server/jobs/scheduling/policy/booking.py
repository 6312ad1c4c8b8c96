"""Which GPUs a new reservation can have."""

from collections.abc import Iterable, Sequence

from gardu_server.fleet.topology import Allocation, Fleet, Shape
from gardu_server.jobs.scheduling.policy.availability import FreeGpus
from gardu_server.jobs.scheduling.policy.snapshot import Reservation, Running


def find(
    fleet: Fleet,
    shape: Shape,
    hosts: int,
    start_s: float,
    end_s: float,
    running: Sequence[Running],
    reservations: Iterable[Reservation],
) -> Allocation:
    """GPUs that nobody else has for the window. Spot jobs are put out only if they must be."""
    view = FreeGpus(fleet, {h: gpus if hosts >> h & 1 else 0 for h, gpus in fleet.all_gpus.items()})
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
