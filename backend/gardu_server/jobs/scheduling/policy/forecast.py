"""Each waiting job's place in the queue, and when it may be expected to start.

The jobs that GPUs are kept for have a time from the plan. The rest are simulated in order,
counting GPUs and not nodes, with every job running to its limit. A job that asks for more
processors or memory than its GPUs' share counts as the GPUs whose share it takes.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from heapq import heapify, heappop, heappush

from gardu.protocol.agent import NO_GPU_TYPE
from gardu_server.fleet.topology import Shape, numbers_in
from gardu_server.jobs.scheduling.policy.decisions import Plan, WaitReason
from gardu_server.jobs.scheduling.policy.lookahead import guessed_end_s
from gardu_server.jobs.scheduling.policy.snapshot import UNKNOWN, Request, Running, Snapshot

_UNLIMITED_S = 3600  # What a job with no limit is expected to take, at the least.
_FOR_GPUS = (
    WaitReason.CAPACITY,
    WaitReason.SET_ASIDE,
    WaitReason.RESOURCES,
    WaitReason.OTHER_ORG,
    WaitReason.TOPOLOGY,
    WaitReason.MIXED_NETWORKS,
    WaitReason.MAKING_ROOM,
    WaitReason.EARLIER_JOB,
)


class _Resource:
    """Units, such as GPUs, that are released at known times and go to jobs in turn."""

    def __init__(self, now_s: float, idle: float, returns: Iterable[tuple[float, int]]) -> None:
        self._now_s, self._idle = now_s, idle
        self._returns = list(returns)
        heapify(self._returns)
        self._total = idle + sum(units for _, units in self._returns)
        self._has_moved = False

    def serve(
        self, units: int, length_s: float, not_before_s: float, *, can_use_idle: bool = False
    ) -> float:
        if units > self._total:
            return UNKNOWN
        # What is idle now is of no use to a job that waits for it, or it would not be waiting.
        while self._returns and (self._idle < units or not (self._has_moved or can_use_idle)):
            at_s, returned = heappop(self._returns)
            self._idle += returned
            self._has_moved = True
            if at_s > self._now_s:
                self._now_s = at_s
        start_s = self._now_s if self._now_s > not_before_s else not_before_s
        self._idle -= units
        heappush(self._returns, (start_s + length_s, units))
        return start_s


class _Forecast:
    def __init__(self, snapshot: Snapshot, plan: Plan) -> None:
        self._snapshot, self._plan = snapshot, plan
        now_s = snapshot.now_s
        placed = [job.started(now_s, gpus, inside) for job, gpus, inside in plan.places]
        self._running = [*snapshot.running, *placed]
        self._ends_s = {run.job_id: run.ends_by_s for run in self._running}
        for run in self._running:
            if run.ends_by_s == UNKNOWN:
                at_least_s = run.started_s + _UNLIMITED_S
                self._ends_s[run.job_id] = max(guessed_end_s(run, now_s), at_least_s)
        self._running = [run for run in self._running if run.gpus]  # The others give way.
        self._reservations = {found.id: found for found in snapshot.reservations}
        self._waiting_by_sweep = defaultdict(list)
        for job, reason in plan.waits if snapshot.sweep_room else ():
            if reason in _FOR_GPUS:
                self._waiting_by_sweep[job.sweep_id].append(job.job_id)
        self._resources: dict[Hashable, _Resource] = {}
        self._runs_by: dict[str, dict[object, list[Running]]] = {}
        self._vacated_s: dict[tuple[str, int], float] = {}

    def start_s(self, job: Request, reason: WaitReason) -> float:
        if not job.shape.gpus:  # It waits for what other jobs happen to leave.
            return UNKNOWN
        length_s = _UNLIMITED_S if job.limit_s == UNKNOWN else job.limit_s
        kept_s = self._plan.starts_s.get(job.job_id)
        is_held = reason not in _FOR_GPUS
        start_s = self._unblocked_s(job, reason, length_s) if is_held else kept_s or 0
        if reason is WaitReason.OTHER_ORG and kept_s is None:
            start_s = self._others_gone_s(job)
        if job.reservation_id:
            resource = self._resource(self._reservation, job.reservation_id)
        else:
            resource = self._resource(self._area, job.shape.gpu_type, job.shape.region)
        if start_s != UNKNOWN:
            start_s = resource.serve(
                self._gpus_taken(job.shape), length_s, start_s, can_use_idle=is_held
            )
        if kept_s is not None and job.job_id not in self._plan.guessed:
            start_s = kept_s
        found = self._reservations.get(job.reservation_id or "")
        if found and start_s >= found.end_s:
            start_s = UNKNOWN
        self._ends_s[job.job_id] = start_s + length_s
        return start_s

    def _gpus_taken(self, shape: Shape) -> int:
        fleet = self._snapshot.fleet
        for host in numbers_in(fleet.area(shape), 1) if shape.has_asks else ():
            asks = shape.millicpus, shape.memory_mib
            return shape.nodes * self._gpus_taken_on(host, shape.gpus_per_node, *asks)
        return shape.gpus

    def _gpus_held(self, run: Running) -> int:
        if not (run.millicpus or run.memory_mib):
            return run.gpus
        asks = run.millicpus, run.memory_mib
        return sum(self._gpus_taken_on(h, gpus.bit_count(), *asks) for h, gpus in run.allocation)

    def _gpus_taken_on(self, host: int, gpus: int, *asks: int | None) -> int:
        found = self._snapshot.fleet.hosts[host]
        return max(gpus, min(found.gpus, math.ceil(max(found.shares(gpus, *asks)))))

    def _others_gone_s(self, job: Request) -> float:
        """When the first of the job's hosts is rid of other organisations' running jobs."""
        fleet = self._snapshot.fleet
        area = fleet.area(job.shape)
        if area & ~fleet.for_one_org:
            return 0
        if (job.org_id, area) not in self._vacated_s:
            ends_s = {fleet.machine_of[host]: 0.0 for host in numbers_in(area)}
            for run in self._running:
                for host, _ in run.footprint if run.org_id != job.org_id else ():
                    if (machine := fleet.machine_of.get(host, 0)) in ends_s:
                        ends_s[machine] = max(ends_s[machine], self._ends_s[run.job_id])
            self._vacated_s[job.org_id, area] = min(ends_s.values(), default=0)
        return self._vacated_s[job.org_id, area]

    def _unblocked_s(self, job: Request, reason: WaitReason, length_s: float) -> float:
        """When the job's own obstacle will be gone."""
        if reason is WaitReason.DEPENDENCY:
            return max(self._ends_s.get(job_id, UNKNOWN) for job_id in job.after)
        if reason is WaitReason.SWEEP:
            return self._resource(self._sweep, job.sweep_id).serve(1, length_s, 0)
        if reason is WaitReason.MAX_GPUS:
            return self._resource(self._quota, job.org_id).serve(job.shape.gpus, length_s, 0)
        if reason in (WaitReason.BACKOFF, WaitReason.RESERVATION):
            return job.not_before_s
        return UNKNOWN  # It takes a top-up, a new quota or a repair, not time.

    def _resource(self, make: Callable[..., _Resource], *key: str | None) -> _Resource:
        resource = self._resources.get((make, key))
        if resource is None:
            resource = self._resources[make, key] = make(*key)
        return resource

    def _runs(self, field: str, value: str) -> list[Running]:
        if field not in self._runs_by:
            groups = self._runs_by[field] = {}
            for run in self._running:
                groups.setdefault(getattr(run, field), []).append(run)
        return self._runs_by[field].get(value, [])

    def _used_by(self, total: float, runs: list[Running], now_s: float | None = None) -> _Resource:
        returns = [(self._ends_s[run.job_id], run.gpus) for run in runs]
        idle = total - sum(run.gpus for run in runs)
        return _Resource(now_s or self._snapshot.now_s, idle, returns)

    def _sweep(self, sweep_id: str) -> _Resource:
        # Its jobs that may start, but wait for GPUs, have been simulated before these.
        active = [run.job_id for run in self._runs("sweep_id", sweep_id)]
        active += self._waiting_by_sweep[sweep_id]
        returns = [(self._ends_s.get(job_id, UNKNOWN), 1) for job_id in active]
        return _Resource(self._snapshot.now_s, 0, returns)

    def _quota(self, org_id: str) -> _Resource:
        return self._used_by(
            self._snapshot.allowances[org_id].max_gpus, self._runs("org_id", org_id)
        )

    def _reservation(self, reservation_id: str) -> _Resource:
        found = self._reservations.get(reservation_id)
        if found is None:
            return self._used_by(0, [])
        gpus = sum(gpus.bit_count() for _, gpus in found.allocation)
        opens_s = max(found.start_s, self._snapshot.now_s)
        return self._used_by(gpus, self._runs("reservation_id", reservation_id), opens_s)

    def _area(self, gpu_type: str, region: str | None) -> _Resource:
        now_s, hosts = self._snapshot.now_s, self._snapshot.fleet.hosts
        inside = {
            number
            for number, host in enumerate(hosts)
            if host.gpu_type == gpu_type and region in (None, host.region)
        }
        returns = [
            (self._ends_s[run.job_id], self._gpus_held(run))
            for run in self._runs("gpu_type", gpu_type)
            if run.allocation and run.allocation[0][0] in inside and not run.reservation_id
        ]
        returns += [
            (found.end_s, gpus.bit_count())
            for found in self._snapshot.reservations
            for host, gpus in found.allocation
            if found.start_s <= now_s and host in inside
        ]
        total = sum(hosts[number].gpus for number in inside)
        return _Resource(now_s, total - sum(gpus for _, gpus in returns), returns)


def forecast(snapshot: Snapshot, plan: Plan) -> list[tuple[int, float]]:
    """For each of the plan's waits: its position among those for its GPU type, and its start."""
    simulated, ahead, found = _Forecast(snapshot, plan), Counter[str](), []
    for job, reason in plan.waits:
        gpu_type = job.shape.gpu_type if job.shape.gpus else NO_GPU_TYPE
        position = ahead[gpu_type] = ahead[gpu_type] + 1
        found.append((position, simulated.start_s(job, reason)))
    return found
