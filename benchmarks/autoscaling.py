"""Replays a trace of requests through the autoscaler and the rollout, with a fake clock.

    python -m benchmarks.autoscaling TRACE    # with arrival_s, prompt_tokens, output_tokens

The replicas are a model, not a measurement: one GPU each, 16 requests at once, 5,000 prompt tokens
a second, 40 ms for each output token whatever the batch, and a billed start-up of 90 s. The minimum
runs when the trace begins. The fleet for the peak is the smallest in which nothing waits.
"""

import csv
import heapq
import itertools
import math
import statistics
import sys
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from gardu_server.serving import rollout
from gardu_server.serving.autoscaler import Autoscaler, Policy

MAX_IN_FLIGHT, TARGET_IN_FLIGHT, START_SECONDS, DELAY_SECONDS = 16, 12, 90, 300
_TICK, _END, _ARRIVAL = range(3)


class Outcome(NamedTuple):
    gpu_hours: float
    waits_s: list
    starts: int


@dataclass
class Replica:
    job_id: str
    ready_s: float
    in_flight: int = 0
    is_retiring: bool = False


def read(path):
    """Each request's arrival, and how long a replica takes over it."""
    with open(path, newline="") as file:
        return [
            (float(r["arrival_s"]), int(r["prompt_tokens"]) / 5000 + int(r["output_tokens"]) * 0.04)
            for r in csv.DictReader(file)
        ]


def peak_replicas(requests):
    edges = sorted([*((at, 1) for at, _ in requests), *((at + s, -1) for at, s in requests)])
    return math.ceil(max(itertools.accumulate(step for _, step in edges)) / MAX_IN_FLIGHT)


def replay(requests, min_replicas, max_replicas, target=TARGET_IN_FLIGHT):
    policy, scaler = Policy(min_replicas, max_replicas, target, DELAY_SECONDS), Autoscaler(0)
    numbers = itertools.count()
    fleet = [Replica(f"{next(numbers):06}", 0) for _ in range(min_replicas)]
    events = [(at, _ARRIVAL, n, seconds) for n, (at, seconds) in enumerate(requests)]
    heapq.heappush(events, (0, _TICK, 0, None))
    waiting, waits_s, gpu_seconds, was_asked = deque(), [], 0, False
    while events:
        now, kind, number, subject = heapq.heappop(events)
        if kind == _ARRIVAL:
            waiting.append((now, number, subject))
            was_asked = True
        elif kind == _END:
            subject.in_flight -= 1
        elif events or waiting:
            fleet = [r for r in fleet if r.in_flight or not r.is_retiring]
            load = len(waiting) + sum(r.in_flight for r in fleet)
            moves = _decide(scaler, policy, now, fleet, load if load or was_asked else None)
            for replica in fleet:
                replica.is_retiring |= replica.job_id in moves.retire
            fleet += [
                Replica(f"{next(numbers):06}", now + START_SECONDS) for _ in range(moves.start)
            ]
            gpu_seconds, was_asked = gpu_seconds + len(fleet), False
            heapq.heappush(events, (now + 1, _TICK, 0, None))
        while waiting and (free := [r for r in fleet if _has_room(r, now)]):
            (arrived, number, seconds), replica = waiting.popleft(), min(free, key=_in_flight)
            replica.in_flight += 1
            waits_s.append(now - arrived)
            heapq.heappush(events, (now + seconds, _END, number, replica))
    return Outcome(gpu_seconds / 3600, waits_s, next(numbers))


def _decide(scaler, policy, now, fleet, load):
    active = [replica for replica in fleet if not replica.is_retiring]
    members = [
        rollout.Candidate(r.job_id, True, r.ready_s <= now, True, r.ready_s <= now) for r in active
    ]
    return rollout.plan(scaler.step(policy, now, load, sum(m.is_ready for m in members)), members)


def _has_room(replica, now):
    return replica.ready_s <= now and not replica.is_retiring and replica.in_flight < MAX_IN_FLIGHT


def _in_flight(replica):
    return replica.in_flight


def main(path):
    requests = read(path)
    peak = peak_replicas(requests)
    cases = [
        (peak, TARGET_IN_FLIGHT),
        (0, TARGET_IN_FLIGHT),
        (1, TARGET_IN_FLIGHT),
        (3, TARGET_IN_FLIGHT),
        (3, 15),
    ]
    for fewest, target in cases:
        outcome = replay(requests, fewest, peak, target)
        waits_s, cuts = outcome.waits_s, statistics.quantiles(outcome.waits_s, n=100)
        print(
            f"{fewest} to {peak} replicas, target {target}: {outcome.gpu_hours:.2f} GPU-hours, "
            f"{outcome.starts} started; {sum(map(bool, waits_s)) / len(waits_s):.1%} waited; "
            f"p95 {cuts[94]:.1f} s, p99 {cuts[98]:.1f} s, longest {max(waits_s):.1f} s"
        )


if __name__ == "__main__":
    main(sys.argv[1])
