"""Which replicas to start and to retire. Pure."""

from collections.abc import Sequence
from typing import NamedTuple


class Candidate(NamedTuple):
    job_id: str
    is_current: bool
    is_ready: bool
    is_placed: bool
    has_served: bool


class Moves(NamedTuple):
    start: int
    retire: list[str]


def plan(wanted: int, candidates: Sequence[Candidate], *, makes_room: bool = False) -> Moves:
    """`candidates` are those not yet retiring. An old one goes once a new one has taken its place.

    With `makes_room`, one goes before that, unless one is missing already.
    """
    best_first = sorted(
        candidates, key=lambda m: (not m.is_ready, not m.has_served, not m.is_placed, m.job_id)
    )
    new = [one for one in best_first if one.is_current][:wanted]
    old = [one for one in best_first if not one.is_current and one.has_served]
    old = old[: wanted - sum(one.is_ready for one in new)]
    if makes_room and sum(one.is_ready for one in (*new, *old)) >= wanted:
        old = old[:-1]
    surge = max(1, wanted // 4)
    start = max(0, wanted - len(new) - max(0, len(old) - surge))
    return Moves(start, [one.job_id for one in candidates if one not in (*new, *old)])
