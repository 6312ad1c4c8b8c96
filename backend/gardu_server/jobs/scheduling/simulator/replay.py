"""Runs a trace's jobs on a cluster of equal nodes, with one pass of a scheduler at each event."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gardu_server.billing.metering.rules import decayed
from gardu_server.fleet.topology import Fleet, Host, Shape
from gardu_server.jobs.scheduling.policy.availability import FreeGpus
from gardu_server.jobs.scheduling.policy.decisions import Placement, Plan
from gardu_server.jobs.scheduling.policy.neighbours import Neighbours
from gardu_server.jobs.scheduling.policy.snapshot import (
    Account,
    Allowance,
    Request,
    Running,
    Snapshot,
)

_GPU_TYPE = "gpu"
_LIMITS_S = (900, 3600, 4 * 3600, 12 * 3600)
_DAY_S = 86400
Scheduler = Callable[[Snapshot], Plan]


class TraceJob(NamedTuple):
    job_id: str
    tenant: str
    submit_s: float
    gpus: int
    duration_s: float


class Run(NamedTuple):
    job: TraceJob
    start_s: float
    nodes: tuple[int, ...]

    @property
    def end_s(self) -> float:
        return self.start_s + self.job.duration_s


class Cluster(NamedTuple):
    nodes: int
    gpus_per_node: int

    def shape_of(self, job: TraceJob) -> Shape:
        nodes = math.ceil(job.gpus / self.gpus_per_node)
        return Shape(_GPU_TYPE, nodes, min(job.gpus, self.gpus_per_node))

    def holds(self, job: TraceJob) -> bool:
        return job.gpus <= self.nodes * self.gpus_per_node


def max_runtime_s(duration_s: float) -> int:
    """The limit that a careful user would have set. The scheduler sees only this."""
    whole_days_s = math.ceil(duration_s / _DAY_S) * _DAY_S
    return next((limit_s for limit_s in _LIMITS_S if duration_s <= limit_s), whole_days_s)


def first_come_first_served(snapshot: Snapshot) -> Plan:
    """The baseline: the same packing, but nobody passes the oldest job."""
    fleet, result = snapshot.fleet, Plan()
    view = FreeGpus(fleet, dict(snapshot.free), Neighbours(fleet, counts_resources=False))
    for job in snapshot.queue:
        allocation = view.find(job.org_id, job.shape)
        if not allocation:
            break
        view.take(job.started(snapshot.now_s, allocation))
        result.places.append(Placement(job, allocation))
    return result


class _Replay:
    def __init__(self, jobs: Sequence[TraceJob], cluster: Cluster, scheduler: Scheduler) -> None:
        self._cluster, self._scheduler = cluster, scheduler
        self._jobs = {job.job_id: job for job in jobs}
        self._arrivals = sorted(jobs, key=lambda job: job.submit_s)[::-1]
        hosts = [Host(str(n), _GPU_TYPE, "", cluster.gpus_per_node) for n in range(cluster.nodes)]
        self._fleet = Fleet(hosts)
        self._free = dict(self._fleet.all_gpus)
        self._allowances = {job.tenant: Allowance(0) for job in jobs}
        self._queue: dict[str, Request] = {}
        self._running: dict[str, Running] = {}
        self._ends: list[tuple[float, str]] = []
        self._promised: dict[str, int] = {}
        self._in_use = Counter[Account]()
        self._recent_gpus: dict[Account, float] = {}
        self._now_s = 0.0
        self.runs: dict[str, Run] = {}

    def step(self) -> bool:
        """Go to the next event. False means that there is none."""
        next_s = min(
            self._arrivals[-1].submit_s if self._arrivals else math.inf,
            self._ends[0][0] if self._ends else math.inf,
        )
        if next_s == math.inf:
            return False
        self._advance_to(next_s)
        while self._ends and self._ends[0][0] <= next_s:
            self._end(heapq.heappop(self._ends)[1])
        while self._arrivals and self._arrivals[-1].submit_s <= next_s:
            job = self._arrivals.pop()
            shape, limit_s = self._cluster.shape_of(job), max_runtime_s(job.duration_s)
            self._queue[job.job_id] = Request(job.job_id, job.tenant, shape, next_s, limit_s)
        # With every GPU in use, a pass could start nothing and keep nothing idle.
        if self._queue and any(self._free.values()):
            self._schedule()
        return True

    def _advance_to(self, next_s: float) -> None:
        elapsed_s, self._now_s = next_s - self._now_s, next_s
        for account, gpus in self._in_use.items():
            # The average closes in on a steady use as fast as it would decay.
            gap = self._recent_gpus.get(account, 0) - gpus
            self._recent_gpus[account] = gpus + decayed(gap, elapsed_s)

    def _schedule(self) -> None:
        queue, running = list(self._queue.values()), list(self._running.values())
        gpus = self._fleet, self._free
        snapshot = Snapshot(self._now_s, *gpus, queue, self._allowances, running, self._recent_gpus)
        plan = self._scheduler(snapshot)
        for place in plan.places:
            self._start(place)
        for job_id in self._promised | plan.promised:
            if job := self._queue.get(job_id):
                self._queue[job_id] = job._replace(promise_rank=plan.promised.get(job_id))
        self._promised = plan.promised

    def _start(self, place: Placement) -> None:
        job = self._queue.pop(place.job.job_id)
        for host, gpus in place.allocation:
            self._free[host] &= ~gpus
        self._running[job.job_id] = job.started(self._now_s, place.allocation)
        self._in_use[job.org_id, _GPU_TYPE, False] += job.shape.gpus
        nodes = tuple(sorted(host for host, _ in place.allocation))
        run = self.runs[job.job_id] = Run(self._jobs[job.job_id], self._now_s, nodes)
        heapq.heappush(self._ends, (run.end_s, job.job_id))

    def _end(self, job_id: str) -> None:
        run = self._running.pop(job_id)
        for host, gpus in run.allocation:
            self._free[host] |= gpus
        self._in_use[run.org_id, _GPU_TYPE, False] -= run.gpus


def replay(
    jobs: Sequence[TraceJob],
    cluster: Cluster,
    scheduler: Scheduler,
    on_progress: Callable[[int], object] = lambda _: None,
) -> list[Run]:
    """Each job's run, in the order given. `on_progress` is told how many have started."""
    state = _Replay(jobs, cluster, scheduler)
    while state.step():
        on_progress(len(state.runs))
    return [state.runs[job.job_id] for job in jobs]
