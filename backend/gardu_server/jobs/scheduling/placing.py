"""Carries out a plan's placements, after checking each again under the lock."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from itertools import groupby

from sqlalchemy.exc import OperationalError

from gardu_server.billing import quotas
from gardu_server.billing.metering import meters
from gardu_server.core import bus
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.fleet import inventory
from gardu_server.fleet.topology import numbers_in
from gardu_server.jobs.launching import launch, sharing
from gardu_server.jobs.models import Job
from gardu_server.jobs.scheduling import calendar, queue, snapshot_reader
from gardu_server.jobs.scheduling.policy import allowances
from gardu_server.jobs.scheduling.policy.decisions import Placement
from gardu_server.jobs.scheduling.policy.snapshot import Snapshot

_PAUSE_AFTER_ERROR = timedelta(seconds=10)


def apply(platform: Platform, snapshot: Snapshot, places: Sequence[Placement]) -> None:
    """One organisation's go together. If that fails they go singly, so that none blocks another."""
    for _, group in groupby(places, lambda place: place.job.org_id):
        together = list(group)
        if not _try(platform, snapshot, together) and len(together) > 1:
            for place in together:
                _try(platform, snapshot, [place])


def _try(platform: Platform, snapshot: Snapshot, places: Sequence[Placement]) -> bool:
    job = places[0].job
    with suppress_and_log("scheduler", job_id=job.job_id):
        try:
            with platform.write() as tx:
                placed = _place(tx, snapshot, places)
                if placed < len(places):  # The snapshot is stale, so plan again.
                    tx.wake(bus.SCHEDULER)
        except OperationalError:
            raise
        except Exception:
            if len(places) == 1:  # Or every plan would give it the same GPUs, and nobody else.
                with platform.write() as tx:
                    for row in queue.lock_waiting(tx, job.org_id, [job.job_id]).values():
                        row.not_before = tx.now + _PAUSE_AFTER_ERROR
                    tx.wake(bus.SCHEDULER)
            raise
        return placed > 0
    return False


def _place(tx: Tx, snapshot: Snapshot, places: Sequence[Placement]) -> int:
    org_id = places[0].job.org_id
    jobs = queue.lock_waiting(tx, org_id, [place.job.job_id for place in places])
    if calendar.on_fleet(calendar.live(tx), snapshot.fleet) != list(snapshot.reservations):
        return 0
    gangs = {place.job.job_id: _gang(snapshot, place) for place in places}
    hosts, number_of = snapshot.fleet.hosts, snapshot.fleet.number_of
    shares = [share for gang in gangs.values() for share in gang]
    wanted = [(hosts[number_of[share.node_id]].gpu_type, share) for share in shares]
    if not inventory.are_still_free(tx, wanted):
        return 0
    # A pass of another leader may have placed a job, and its attempt ended, since the snapshot.
    places = [
        place
        for place in places
        if place.job.job_id in jobs
        and snapshot_reader.is_unchanged(tx, jobs[place.job.job_id], place.job)
    ]
    uses = []
    for place in places:
        node_ids = [share.node_id for share in gangs[place.job.job_id]]
        uses += sharing.uses_of(jobs[place.job.job_id], node_ids)
    if not sharing.may_place(tx, uses):
        return 0
    # What a budget or a share has left is known only once the job before has its meter. So are
    # the hours that a job takes inside a reservation, where its max_cost_idr does not limit them.
    caps = quotas.caps_of(tx, org_id)
    is_capped = caps.has_hard_stops or caps.has_shares
    if not (is_capped or any(place.reservation_id for place in places)):
        return _start_affordable(tx, org_id, jobs, gangs, places)
    placed = 0
    for place in places:
        [job] = snapshot_reader.against_shares(tx, snapshot_reader.against_budgets(tx, [place.job]))
        placed += _start_affordable(tx, org_id, jobs, gangs, [place._replace(job=job)])
    return placed


def _start_affordable(
    tx: Tx,
    org_id: str,
    jobs: Mapping[str, Job],
    gangs: Mapping[str, list[inventory.Share]],
    places: Sequence[Placement],
) -> int:
    """Start those that the wallet, the quota and their sweeps have room for, and count them."""
    has_cpu_jobs = any(not place.job.shape.gpus for place in places)
    gpus = {org_id: meters.gpus_in_use(tx, org_id)}
    millicpus = {org_id: meters.millicpus_in_use(tx, org_id)} if has_cpu_jobs else {}
    allowance = snapshot_reader.allowances(tx, gpus, millicpus)[org_id]
    sweep_room = snapshot_reader.sweep_room(tx, [place.job for place in places])
    found = []
    for place in places:
        job, is_prepaid = place.job, bool(place.reservation_id)
        if allowances.obstacle(job, allowance, is_prepaid=is_prepaid):
            continue
        if job.sweep_id in sweep_room:
            if sweep_room[job.sweep_id] <= 0:
                continue
            sweep_room[job.sweep_id] -= 1
        allowance = allowances.after_start(allowance, job, is_prepaid)
        found.append(launch.PlacedJob(jobs[job.job_id], gangs[job.job_id], place.reservation_id))
    if found:
        launch.create_attempts(tx, found)
    return len(found)


def _gang(snapshot: Snapshot, place: Placement) -> list[inventory.Share]:
    hosts = snapshot.fleet.hosts
    return [inventory.Share(hosts[host].id, numbers_in(gpus)) for host, gpus in place.allocation]
