"""Which replicas to start and to retire. Pure."""

from collections.abc import Sequence
from typing import NamedTuple


class Member(NamedTuple):
    job_id: str
    is_current: bool
    is_ready: bool
    is_placed: bool
    has_served: bool


class Moves(NamedTuple):
    start: int
    retire: list[str]


def plan(wanted: int, members: Sequence[Member], *, makes_room: bool = False) -> Moves:
    """`members` are those not yet retiring. An old one goes once a new one has taken its place.

    With `makes_room`, one goes before that, unless one is missing already.
    """
    best_first = sorted(
        members, key=lambda m: (not m.is_ready, not m.has_served, not m.is_placed, m.job_id)
    )
    new = [member for member in best_first if member.is_current][:wanted]
    old = [member for member in best_first if not member.is_current and member.has_served]
    old = old[: wanted - sum(member.is_ready for member in new)]
    if makes_room and sum(member.is_ready for member in (*new, *old)) >= wanted:
        old = old[:-1]
    surge = max(1, wanted // 4)
    start = max(0, wanted - len(new) - max(0, len(old) - surge))
    return Moves(start, [member.job_id for member in members if member not in (*new, *old)])
