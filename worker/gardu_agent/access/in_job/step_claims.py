"""Gives steps that run at the same time their own GPUs, and spreads them over the nodes.

A claim is a lock on a file, which the kernel takes back when its `srun` ends.
"""

import fcntl
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

_PAUSE_SECONDS = 0.2


def wait_for(
    folder: Path, kind: str, ranks: Sequence[int], wanted: Sequence[int], per_node: int
) -> dict[int, list[int]]:
    """Wait until some of the nodes have these numbers of slots free. Return them by rank."""
    while (claimed := _claim(folder, kind, ranks, wanted, per_node)) is None:
        time.sleep(_PAUSE_SECONDS)
    return claimed


def least_busy(folder: Path, ranks: Sequence[int], nodes: int) -> list[int]:
    tries = (_claim(folder, "step", ranks, [1] * nodes, most_steps) for most_steps in count(1))
    return list(next(filter(None, tries)))


def _claim(
    folder: Path, kind: str, ranks: Sequence[int], wanted: Sequence[int], per_node: int
) -> dict[int, list[int]] | None:
    """All or nothing."""
    folder.mkdir(exist_ok=True)
    held: dict[int, dict[int, int]] = {}
    with (folder / "turn").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        for rank in ranks:
            locks = _lock_some(folder / f"{kind}-{rank}", wanted[len(held)], per_node)
            if locks:
                held[rank] = locks
            if len(held) == len(wanted):
                return {rank: list(locks) for rank, locks in held.items()}
        for locks in held.values():
            _release(locks)
    return None


def _lock_some(prefix: Path, wanted: int, slots: int) -> dict[int, int]:
    """A descriptor for each of that many slots, or none."""
    locks = {}
    for slot in range(slots):
        descriptor = os.open(f"{prefix}-{slot}", os.O_WRONLY | os.O_CREAT, 0o600)
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locks[slot] = descriptor
        if slot not in locks:
            os.close(descriptor)
        if len(locks) == wanted:
            return locks
    _release(locks)
    return {}


def _release(locks: dict[int, int]) -> None:
    for descriptor in locks.values():
        os.close(descriptor)
