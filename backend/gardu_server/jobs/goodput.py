"""Where an attempt's billed time went. Pure arithmetic."""

from collections.abc import Sequence
from typing import NamedTuple

from gardu.models import Goodput
from gardu.protocol.agent import Milestones


class Split(NamedTuple):
    computing_ms: int
    starting_ms: int
    checkpointing_ms: int
    lost_ms: int
    refunded_ms: int


def split(billed_ms: int, seen: Milestones, *, was_cut_short: bool, refunded_ms: int) -> Split:
    """Start-up lasts until the first step. A failure loses everything after the last snapshot."""
    starting_ms = min(seen.first_step_ms or 0, billed_ms)
    kept_until_ms = (
        min(max(seen.snapshot_ms or 0, starting_ms), billed_ms) if was_cut_short else billed_ms
    )
    checkpointing_ms = min(seen.stalled_ms, kept_until_ms - starting_ms)
    return Split(
        computing_ms=kept_until_ms - starting_ms - checkpointing_ms,
        starting_ms=starting_ms,
        checkpointing_ms=checkpointing_ms,
        lost_ms=billed_ms - kept_until_ms,
        refunded_ms=refunded_ms,
    )


def total(splits: Sequence[Split]) -> Goodput:
    return Goodput.model_validate(
        {
            name.replace("_ms", "_seconds"): sum(getattr(part, name) for part in splits) / 1000
            for name in Split._fields
        }
    )
