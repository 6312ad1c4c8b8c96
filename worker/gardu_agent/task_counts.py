"""How Slurm spreads tasks over nodes, and writes their counts. A job's `srun` imports this too."""

from collections.abc import Sequence
from itertools import groupby


def spread(tasks: int, nodes: int) -> list[int]:
    return [tasks // nodes + (index < tasks % nodes) for index in range(nodes)]


def compressed(counts: Sequence[int]) -> str:
    """3, 2 and 2 are `3,2(x2)`."""
    runs = [(count, len(list(same))) for count, same in groupby(counts)]
    return ",".join(f"{count}(x{nodes})" if nodes > 1 else str(count) for count, nodes in runs)
