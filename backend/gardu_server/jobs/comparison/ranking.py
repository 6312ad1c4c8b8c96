"""Which job is best, and by which metric."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gardu.curves import Value
from gardu.models import Goal

_LOSSES = {"loss", "error", "err", "perplexity", "ppl", "nll", "mse", "mae", "rmse", "wer", "cer"}
_SCORES = {"accuracy", "acc", "f1", "auc", "bleu", "rouge", "map", "iou", "miou"}
_SCORES |= {"reward", "score"}
_COSTS = {"seconds", "ms", "time", "runtime", "latency", "cost", "memory"}
_HELD_OUT = {"eval", "val", "valid", "validation", "test", "dev"}


class Trial(NamedTuple):
    job_id: str
    has_failed: bool
    last_values: Mapping[str, Value]  # By metric.


class Ranking(NamedTuple):
    metric: str | None
    goal: Goal | None  # None where no metric is known to be a result, so that no job is best.
    job_ids: list[str]  # Of those whose last value is finite, the best first.


def rank(trials: Sequence[Trial], metric: str | None, goal: Goal | None) -> Ranking:
    """By the last value. A job that failed comes after the others, and in a tie the first wins."""
    if metric is None:
        counts = Counter(name for trial in trials for name in trial.last_values)
        if not counts:
            return Ranking(None, None, [])
        metric = min(counts, key=lambda name: (_standing(name), -counts[name], len(name), name))
        is_result = bool(_words(metric) & (_LOSSES | _SCORES))
    else:
        is_result = True
    if goal is None and is_result:
        goal = "min" if _words(metric) & (_LOSSES | _COSTS) else "max"
    keys = {}
    for trial in trials:
        value = trial.last_values.get(metric, "NaN")
        if not isinstance(value, str):
            keys[trial.job_id] = trial.has_failed, -value if goal == "max" else value
    return Ranking(metric, goal, sorted(keys, key=keys.__getitem__))


def _standing(name: str) -> tuple[bool, bool, bool]:
    """Sorts a held-out loss first, then a held-out score, a loss, a score, and the rest."""
    words = _words(name)
    is_result = words & (_LOSSES | _SCORES) and "scale" not in words
    return not is_result, not words & _HELD_OUT, not words & _LOSSES


def _words(name: str) -> set[str]:
    """`valAccuracy` is two words, but `mAP` is one."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)
    return set(re.findall("f1|[a-z]+", f"{spaced} {name}".lower()))
