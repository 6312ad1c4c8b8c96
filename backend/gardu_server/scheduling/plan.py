"""The scheduler: a pure function from a snapshot to decisions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime


@dataclass(frozen=True)
class Host:
    id: str
    gpu_type: str
    region: str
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
    """Give each job, in the queue's order, its whole gang or the reason that it waits."""
    hosts = {host.id: host for host in snapshot.hosts}
    allowances = dict(snapshot.allowances)
    decisions: list[Place | Wait] = []
    for job in snapshot.queue:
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
    """The fullest nodes of one region that fit, so that empty nodes stay whole."""
    by_region: dict[str, list[Host]] = {}
    fitting = (
        host
        for host in hosts.values()
        if host.gpu_type == job.gpu_type
        and job.region in (None, host.region)
        and len(host.free_devices) >= job.gpus_per_node
    )
    for host in sorted(fitting, key=lambda host: len(host.free_devices)):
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
