"""The scheduler: a pure function from a snapshot to decisions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime


@dataclass(frozen=True)
class Host:
    id: str
    gpu_type: str
    region: str
    gpus: int
    free_devices: tuple[int, ...]


@dataclass(frozen=True)
class Request:
    job_id: str
    org_id: str
    gpu_type: str
    nodes: int
    gpus_per_node: int
    region: str | None = None
    hold_idr: int = 0
    least_gpu_seconds: int = 0  # Of the monthly quota, to start at all.
    hold_gpu_seconds: int = 0  # Of the monthly quota, set aside if there is that much.
    not_before: datetime | None = None
    is_restarting: bool = False
    suspect_hosts: frozenset[str] = frozenset()  # Used only when no others are free.

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node


@dataclass(frozen=True)
class Allowance:
    """What an organisation may still take. None is no limit."""

    available_idr: int
    gpus: int | None = None
    gpu_seconds: int | None = None


@dataclass(frozen=True)
class Snapshot:
    now: datetime
    hosts: Sequence[Host]
    queue: Sequence[Request]
    allowances: Mapping[str, Allowance]


@dataclass(frozen=True)
class Place:
    job_id: str
    devices_by_host: Mapping[str, tuple[int, ...]]  # In the order of node rank.


@dataclass(frozen=True)
class Wait:
    job_id: str
    code: str
    message: str


def plan(snapshot: Snapshot) -> list[Place | Wait]:
    """Give each job its whole gang or the reason that it waits: restarts first, then in order."""
    hosts = {host.id: host for host in snapshot.hosts}
    allowances = dict(snapshot.allowances)
    decisions: list[Place | Wait] = []
    for job in sorted(snapshot.queue, key=lambda job: not job.is_restarting):
        allowance = allowances[job.org_id]
        if obstacle := _own_obstacle(job, allowance, snapshot.now):
            decisions.append(Wait(job.job_id, *obstacle))
        elif gang := _tightest_gang(job, hosts):
            taken = {host.id: host.free_devices[: job.gpus_per_node] for host in gang}
            for host in gang:
                hosts[host.id] = replace(host, free_devices=host.free_devices[job.gpus_per_node :])
            allowances[job.org_id] = _after(job, allowance)
            decisions.append(Place(job.job_id, taken))
        else:
            if job.is_restarting:
                for host in _nearest_to_free(job, hosts):
                    del hosts[host.id]  # Or smaller jobs could keep it from ever resuming.
            shape = f"{job.nodes} × {job.gpus_per_node} {job.gpu_type}"
            decisions.append(Wait(job.job_id, "no_capacity", f"Waiting for {shape} to be free."))
    return decisions


def _own_obstacle(job: Request, allowance: Allowance, now: datetime) -> tuple[str, str] | None:
    if job.not_before and now < job.not_before:
        return "backoff", "Pausing before the next restart."
    if allowance.gpus is not None and job.gpus > allowance.gpus:
        return "quota_exceeded", "Waiting for room under the quota max_gpus."
    if allowance.gpu_seconds is not None and job.least_gpu_seconds > allowance.gpu_seconds:
        return "quota_exceeded", "Waiting for room under the quota max_gpu_hours_per_month."
    if job.hold_idr > allowance.available_idr:
        return "insufficient_funds", "Waiting for funds: the wallet cannot cover the job's hold."
    return None


def _tightest_gang(job: Request, hosts: Mapping[str, Host]) -> list[Host]:
    """The fullest nodes that fit, so that empty nodes stay whole."""
    fitting = [host for host in hosts.values() if len(host.free_devices) >= job.gpus_per_node]
    fitting.sort(key=lambda host: (host.id in job.suspect_hosts, len(host.free_devices)))
    return _first_gang(job, fitting)


def _nearest_to_free(job: Request, hosts: Mapping[str, Host]) -> list[Host]:
    large_enough = [host for host in hosts.values() if host.gpus >= job.gpus_per_node]
    return _first_gang(job, sorted(large_enough, key=lambda host: -len(host.free_devices)))


def _first_gang(job: Request, candidates: list[Host]) -> list[Host]:
    """The first nodes of the job's type that make a whole gang within one region."""
    by_region: dict[str, list[Host]] = {}
    for host in candidates:
        if host.gpu_type == job.gpu_type and job.region in (None, host.region):
            gang = by_region.setdefault(host.region, [])
            gang.append(host)
            if len(gang) == job.nodes:
                return gang
    return []


def _after(job: Request, allowance: Allowance) -> Allowance:
    gpus, gpu_seconds = allowance.gpus, allowance.gpu_seconds
    return Allowance(
        allowance.available_idr - job.hold_idr,
        None if gpus is None else gpus - job.gpus,
        None if gpu_seconds is None else max(0, gpu_seconds - job.hold_gpu_seconds),
    )
