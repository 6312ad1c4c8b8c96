"""Small snapshots for the pure scheduler."""

from collections import defaultdict

from gardu_server.fleet.topology import Fleet, Host, Shape, mask_of, numbers_in
from gardu_server.jobs.scheduling.policy.plan import plan
from gardu_server.jobs.scheduling.policy.snapshot import (
    UNKNOWN,
    Allowance,
    Request,
    Reservation,
    Running,
    Snapshot,
)

NOW = 10**6
HOUR, DAY = 3600, 86400


def hosts(count, gpus=8, gpu_type="h200", region="jakarta", **location):
    return [Host("", gpu_type, region, gpus, **location)] * count


def job(name, nodes=1, gpus=8, org="o", waited=0, region=None, topology="fabric", **fields):
    asks = {name: fields.pop(name, None) for name in ("millicpus", "memory_mib")}
    shape = Shape("h200", nodes, gpus, region, topology, **asks)
    return Request(name, org, shape, NOW - waited, **fields)


def allocation(devices_by_host):
    return tuple((host, mask_of(devices)) for host, devices in devices_by_host.items())


def run(name, devices_by_host, org="other", left=UNKNOWN, age=100, unsaved=None, **fields):
    gpus = sum(map(len, devices_by_host.values()))
    fields |= {"saved_s": NOW - (age if unsaved is None else unsaved)}
    return Running(
        name, org, "h200", gpus, allocation(devices_by_host), NOW - age, NOW + left, **fields
    )


def booked(devices_by_host, org="o", starts_in=-1, ends_in=HOUR):
    return Reservation("res", org, NOW + starts_in, NOW + ends_in, allocation(devices_by_host))


def snapshot(fleet, queue, running=(), allowances=(), **fields):
    fleet = Fleet([host._replace(id=f"n{number}") for number, host in enumerate(fleet)])
    free = dict(fleet.all_gpus)
    for found in running:
        for host, gpus in found.allocation:
            free[host] &= ~gpus
    allowances = defaultdict(lambda: Allowance(10**9), allowances)
    allowances = {waiting.org_id: allowances[waiting.org_id] for waiting in queue}
    return Snapshot(NOW, fleet, free, queue, allowances, running, **fields)


def outcome(*arguments, **fields):
    """By job: its devices by host, or the name of why it waits."""
    decided = plan(snapshot(*arguments, **fields))
    placed = {
        p.job.job_id: {h: numbers_in(gpus) for h, gpus in p.allocation} for p in decided.places
    }
    return placed | {waiting.job_id: why.name for waiting, why in decided.waits}
