"""Which GPUs a new reservation can have."""

from collections.abc import Iterable, Sequence

from gardu_server.fleet.topology import Fleet, Seats, Shape
from gardu_server.jobs.scheduling.policy.board import View
from gardu_server.jobs.scheduling.policy.snapshot import Reservation, Running


def find(
    fleet: Fleet,
    shape: Shape,
    hosts: int,
    start_s: float,
    end_s: float,
    running: Sequence[Running],
    reservations: Iterable[Reservation],
) -> Seats:
    """GPUs that nobody else has for the window. Spot jobs are put out only if they must be."""
    view = View(fleet, {h: gpus if hosts >> h & 1 else 0 for h, gpus in fleet.all_gpus.items()})
    for other in reservations:
        if other.start_s < end_s and start_s < other.end_s:
            view.take(other.seats)
    seats: Seats = ()
    for is_spot in (False, True):
        for run in running:
            if run.is_spot == is_spot and run.ends_by_s > start_s:
                view.take(run.seats)
        seats = view.find(shape) or seats
    return seats
