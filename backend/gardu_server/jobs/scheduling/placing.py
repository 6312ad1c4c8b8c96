"""Carries out a plan's placements, after checking each again under the lock."""

from collections.abc import Sequence
from datetime import timedelta
from itertools import groupby

from sqlalchemy.exc import OperationalError

from gardu_server.billing.metering import meters
from gardu_server.billing.quotas import service as quotas
from gardu_server.core import bus
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.fleet import inventory
from gardu_server.fleet.bitsets import numbers_in
from gardu_server.jobs import attempts, queue
from gardu_server.jobs.reservations import calendar
from gardu_server.jobs.scheduling import job_reader, snapshot_reader
from gardu_server.jobs.scheduling.policy import budgets
from gardu_server.jobs.scheduling.policy.snapshot import Place, Snapshot

_PAUSE_AFTER_ERROR = timedelta(seconds=10)


def apply(platform: Platform, snapshot: Snapshot, places: Sequence[Place]) -> None:
    """One organisation's go together. If that fails they go singly, so that none blocks another."""
    for _, group in groupby(places, lambda place: place.job.org_id):
        if not _try(platform, snapshot, together := list(group)) and len(together) > 1:
            for place in together:
                _try(platform, snapshot, [place])


def _try(platform: Platform, snapshot: Snapshot, places: Sequence[Place]) -> bool:
    job = places[0].job
    with suppress_and_log("scheduler", job_id=job.job_id):
        try:
            with platform.write() as tx:
                placed = _place(tx, snapshot, places)
                if placed < len(places):  # The world has moved on, so the rest may be stale too.
                    tx.wake(bus.SCHEDULER)
        except OperationalError:
            raise
        except Exception:
            if len(places) == 1:  # Or every plan would give it the same GPUs, and nobody else.
                with platform.write() as tx:
                    queue.postpone(tx, job.org_id, job.job_id, _PAUSE_AFTER_ERROR)
            raise
        return placed > 0
    return False


def _place(tx: Tx, snapshot: Snapshot, places: Sequence[Place]) -> int:
    jobs = queue.lock_waiting(tx, places[0].job.org_id, [place.job.job_id for place in places])
    if calendar.on_fleet(calendar.live(tx), snapshot.fleet) != list(snapshot.reservations):
        return 0
    hosts, placed = snapshot.fleet.hosts, 0
    gangs = [
        (place, [inventory.Share(hosts[host].id, numbers_in(gpus)) for host, gpus in place.seats])
        for place in places
    ]
    wanted = ((place.job.shape.gpu_type, share) for place, gang in gangs for share in gang)
    for place, gang in gangs if inventory.are_still_free(tx, wanted) else ():
        if (job := jobs.get(place.job.job_id)) and _may_start(tx, job, place):
            attempts.place(tx, job, gang, place.reservation_id)
            placed += 1
    return placed


def _may_start(tx: Tx, job: queue.Job, place: Place) -> bool:
    # A pass of another leader may have placed it, and its attempt ended, since the snapshot.
    if not job_reader.is_unchanged(job, place.job, tx.settings.hold_seconds):
        return False
    is_limited = quotas.limits_of(tx, job.org_id).max_gpus is not None
    in_use = {job.org_id: meters.gpus_in_use(tx, job.org_id) if is_limited else 0}
    allowance = snapshot_reader.allowances(tx, in_use)[job.org_id]
    [wanted] = snapshot_reader.against_shares(tx, snapshot_reader.against_budgets(tx, [place.job]))
    if budgets.obstacle(wanted, allowance, is_prepaid=bool(place.reservation_id)):
        return False
    return not job.sweep_id or job_reader.sweep_room(tx, [job.sweep_id]).get(job.sweep_id, 1) > 0
