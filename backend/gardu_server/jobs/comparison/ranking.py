"""Which job is best, and by which metric."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gardu.models import ComparedJob, Goal

_LOSSES = {"loss", "error", "err", "perplexity", "ppl", "nll", "mse", "mae", "rmse", "wer", "cer"}
_SCORES = {"accuracy", "acc", "f1", "auc", "bleu", "rouge", "map", "iou", "reward", "score"}
_COSTS = {"seconds", "ms", "time", "runtime", "latency", "cost", "memory"}
_HELD_OUT = {"eval", "val", "valid", "validation", "test", "dev"}


class Ranking(NamedTuple):
    metric: str | None
    goal: Goal | None  # None where no metric is known to be a result, so that no job is best.
    job_ids: list[str]  # Of those whose last value is finite, the best first.


def rank(jobs: Sequence[ComparedJob], metric: str | None, goal: Goal | None) -> Ranking:
    """By the last value. A job that failed comes after the others, and in a tie the first wins."""
    if metric is None:
        counts = Counter(found.name for job in jobs for found in job.metrics)
        if not counts:
            return Ranking(None, None, [])
        metric = min(counts, key=lambda name: (_standing(name), -counts[name], len(name), name))
        is_result = bool(_words(metric) & (_LOSSES | _SCORES))
    else:
        is_result = True
    if goal is None and is_result:
        goal = "min" if _words(metric) & (_LOSSES | _COSTS) else "max"
    keys = {}
    for job in jobs:
        for found in job.metrics:
            value = found.last.value
            if found.name == metric and not isinstance(value, str):
                keys[job.id] = job.state == "failed", -value if goal == "max" else value
    return Ranking(metric, goal, sorted(keys, key=keys.__getitem__))


def _standing(name: str) -> tuple[bool, bool, bool]:
    """Sorts a held-out loss first, then a held-out score, a loss, a score, and the rest."""
    words = _words(name)
    is_result = words & (_LOSSES | _SCORES) and "scale" not in words
    return not is_result, not words & _HELD_OUT, not words & _LOSSES


def _words(name: str) -> set[str]:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return set(re.findall("f1|[a-z]+", spaced))
