"""What a customer does with volumes."""

from sqlalchemy import Select, func, select

from gardu import models as answers
from gardu_server.core.errors import Conflict, Invalid, TooLarge
from gardu_server.core.ids import new_id
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.fleet import inventory
from gardu_server.identity.audit import service as audit
from gardu_server.identity.permissions import Caller, Permission, lock_org, scoped
from gardu_server.jobs import data as jobs_data
from gardu_server.storage import stores
from gardu_server.storage.volumes import billing, files, lookup
from gardu_server.storage.volumes.models import File, Snapshot, Space, Volume

_MOST_VOLUMES = _MOST_SNAPSHOTS = 1000


def find(tx: Tx, caller: Caller, name: str) -> Volume:
    return lookup.named(tx, caller.require(Permission.SEE_JOBS), name)


def locked(tx: Tx, caller: Caller, name: str) -> Volume:
    billing.lock(tx, caller.require(Permission.RUN_JOBS))
    return find(tx, caller, name)


def space_of(tx: Tx, caller: Caller, name: str, needs: Permission) -> Space:
    return tx.get_one(Space, lookup.named(tx, caller.require(needs), name).space_id)


def create(tx: Tx, caller: Caller, name: str, region: str | None) -> Volume:
    org_id = caller.require(Permission.RUN_JOBS)
    billing.lock(tx, org_id)
    taken = tx.scalars(lookup.living(org_id).with_only_columns(Volume.name)).all()
    if name in taken:
        raise Conflict(f"There is a volume '{name}' already. Choose another name.")
    if len(taken) >= _MOST_VOLUMES:
        raise TooLarge(f"An organisation has at most {_MOST_VOLUMES} volumes. Delete some.")
    region = _region(tx, region)
    place = {"region": region, "store": stores.name_for(tx.settings, region), "is_billed": True}
    space = tx.scalar(scoped(Space, org_id).filter_by(**place))
    if space is None:
        tx.add(space := Space(id=new_id("spc"), org_id=org_id, **place))
        tx.flush()
    volume = Volume(
        id=new_id("vol"),
        org_id=org_id,
        name=name,
        space_id=space.id,
        region=region,
        created_at=tx.now,
    )
    tx.add(volume)
    tx.flush()
    return volume


def _region(tx: Tx, region: str | None) -> str:
    with_store = sorted({tx.settings.region, *tx.settings.region_stores})
    with_nodes = inventory.regions(tx) or [tx.settings.region]
    if region is None and len(with_nodes) > 1:
        raise Invalid("region", f"is required, since the fleet is in {', '.join(with_nodes)}")
    if (region := region or with_nodes[0]) not in with_store:
        raise Invalid(
            "region",
            f"{region} has no store, and a volume never leaves its region. Choose from "
            f"{', '.join(with_store)}, or ask an admin to set GARDU_REGION_STORES",
        )
    return region


def list_volumes(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[Volume]:
    return paginate(tx, lookup.living(caller.require(Permission.SEE_JOBS)), Volume.id, paging)


def delete(tx: Tx, caller: Caller, name: str) -> answers.Volume:
    volume = locked(tx, caller, name)
    was = answers.Volume.model_validate(volume)
    _require_unused(tx, volume)
    files.clear(tx, volume)
    lock_org(tx, volume.org_id)  # Only now, since the clearing may be slow.
    _require_unused(tx, volume)
    volume.name = None
    audit.record(tx, caller.actor, "volume.deleted", volume.org_id, volume.id, name=name)
    return was


def clear_all(tx: Tx, org_id: str) -> None:
    """Checkpoints too. The caller holds the lock of the organisation's storage."""
    for volume in tx.scalars(scoped(Volume, org_id)).all():
        files.clear(tx, volume)


def _require_unused(tx: Tx, volume: Volume) -> None:
    if job_id := jobs_data.user_of(tx, volume.org_id, volume.id):
        raise Conflict(f"The job {job_id} uses this volume. Wait for it to end, or cancel it.")


def list_files(
    tx: Tx, volume: Volume, path: str, snapshot: str | None, paging: PageRequest
) -> Rows[File]:
    version = None if snapshot is None else _snapshot(tx, volume, snapshot).version
    return paginate(tx, files.at(volume, version, path), File.path, paging)


def file_at(tx: Tx, volume: Volume, path: str, snapshot: str | None) -> File:
    version = None if snapshot is None else _snapshot(tx, volume, snapshot).version
    if file := tx.scalar(files.at(volume, version).filter_by(path=path)):
        return file
    raise lookup.Absent(f"There is no file '{path}' in the volume {volume.name}.")


def take_snapshot(tx: Tx, caller: Caller, name: str, snapshot: str | None) -> Snapshot:
    volume = locked(tx, caller, name)
    if snapshot and tx.get(Snapshot, (volume.id, snapshot)):
        raise Conflict(f"There is a snapshot '{snapshot}' already. Choose another name.")
    if (tx.scalar(_snapshots(volume).with_only_columns(func.count())) or 0) >= _MOST_SNAPSHOTS:
        raise TooLarge(f"A volume has at most {_MOST_SNAPSHOTS} snapshots. Delete some.")
    return files.take_snapshot(tx, volume, snapshot or _by_time(tx, volume))


def _by_time(tx: Tx, volume: Volume, prefix: str = "") -> str:
    name = first = f"{prefix}{tx.now.astimezone(tx.settings.time_zone):%Y%m%d-%H%M%S}"
    number = 1
    while tx.get(Snapshot, (volume.id, name)):
        name = f"{first}-{(number := number + 1)}"
    return name


def list_snapshots(tx: Tx, volume: Volume, paging: PageRequest) -> Rows[Snapshot]:
    return paginate(tx, _snapshots(volume), Snapshot.name, paging)


def delete_snapshot(tx: Tx, caller: Caller, name: str, snapshot: str) -> Snapshot:
    volume = locked(tx, caller, name)
    tx.delete(found := _snapshot(tx, volume, snapshot))
    files.release(tx, volume)
    audit.record(tx, caller.actor, "snapshot.deleted", volume.org_id, volume.id, name=found.name)
    return found


def restore(tx: Tx, caller: Caller, name: str, snapshot: str) -> answers.Restored:
    volume = locked(tx, caller, name)
    version, saved_as = _snapshot(tx, volume, snapshot).version, None
    if files.would_be_lost(tx, volume, version):
        saved_as = files.take_snapshot(tx, volume, _by_time(tx, volume, "before-restore-")).name
    files.roll_back(tx, volume, version)
    return answers.Restored(volume=answers.Volume.model_validate(volume), saved_as=saved_as)


def _snapshots(volume: Volume) -> Select[Snapshot]:
    return select(Snapshot).where(Snapshot.volume_id == volume.id)


def _snapshot(tx: Tx, volume: Volume, name: str) -> Snapshot:
    if found := tx.get(Snapshot, (volume.id, name.strip().lower())):
        return found
    raise lookup.Absent(f"The volume {volume.name} has no snapshot '{name[:70]}'.")
