"""How many replicas an endpoint should have. Pure: the caller brings the time."""

import math
from typing import NamedTuple

_SMOOTHING_SECONDS = 10
_TOLERANCE = 0.1  # Of a replica. So little over the target is not worth another.


class Policy(NamedTuple):
    min_replicas: int
    max_replicas: int
    target_in_flight: int
    scale_down_delay: int


class Autoscaler:
    """Adds a replica as soon as the smoothed load needs one.

    It removes one only after the load has stayed low for `scale_down_delay`.
    """

    def __init__(self, now_s: float, wanted: int = 0) -> None:
        self._at_s, self._load = now_s, 0.0
        self._needed_at_s = {wanted: now_s}

    def step(self, policy: Policy, now_s: float, load: float | None, ready: int) -> int:
        """`load` is the requests in flight and waiting, or None if there has been none."""
        weight = 1 - math.exp(-max(0, now_s - self._at_s) / _SMOOTHING_SECONDS)
        self._at_s, self._load = now_s, self._load + weight * ((load or 0) - self._load)
        needed = math.ceil(self._load / policy.target_in_flight - _TOLERANCE)
        # Requests pile up while replicas start, and that says little of how many are needed.
        needed = min(needed, ready + max(ready, 2), policy.max_replicas)
        self._needed_at_s[0 if load is None else max(needed, 1)] = now_s
        self._needed_at_s = {
            count: at_s
            for count, at_s in self._needed_at_s.items()
            if now_s - at_s < policy.scale_down_delay
        }
        return min(max(policy.min_replicas, *self._needed_at_s), policy.max_replicas)
