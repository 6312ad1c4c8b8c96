"""What a customer does with volumes, and what a new job needs of them."""

import difflib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import ColumnElement, Select, func, select

from gardu import models as answers
from gardu.files import tree
from gardu.messages import Message
from gardu.protocol.agent import Attached
from gardu.spec.job import JobSpec
from gardu.spec.recipes.base import Place
from gardu.spec.volume_entry import VolumeEntry
from gardu_server.core.errors import Conflict, Forbidden, Invalid, Refusal, TooLarge
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.identity import audit
from gardu_server.identity.permissions import Caller, Permission, lock_org, scoped
from gardu_server.storage.models import File, Snapshot, Space, Volume
from gardu_server.storage.volumes import billing, checkpoints, manifests, mounts, outputs, versions

_MAX_VOLUMES = _MAX_SNAPSHOTS = 1000


def find(tx: Tx, caller: Caller, name: str) -> Volume:
    return _named(tx, caller, Permission.SEE_JOBS, name)


def locked(tx: Tx, caller: Caller, name: str) -> Volume:
    billing.lock(tx, caller.require(Permission.RUN_JOBS))
    return find(tx, caller, name)


def space_to_write(tx: Tx, caller: Caller, name: str) -> Space:
    return tx.get_one(Space, _named(tx, caller, Permission.RUN_JOBS, name).space_id)


class View(NamedTuple):
    """One version of a volume, to be read."""

    name: str
    volume: Volume
    version: int
    space: Space


def view(tx: Tx, caller: Caller, name: str, snapshot: str | None = None) -> View:
    """`name` may also be JOB_ID.outputs or JOB_ID.checkpoints."""
    org_id, name = caller.require(Permission.SEE_JOBS), name.strip().lower()
    job_id, _, kind = name.partition(".")
    if kind in ("outputs", "checkpoints"):
        found = (outputs if kind == "outputs" else checkpoints).of_job(tx, job_id)
        if found is None or found.org_id != org_id or snapshot is not None:
            noun = Message(f"storage.kind_{kind}")
            raise _Missing(Message("storage.job_has_none", job_id=job_id[:70], kind=noun))
        version = checkpoints.readable_version(tx, found) if found.job_id else found.version
    else:
        found = find(tx, caller, name)
        version = found.version if snapshot is None else _snapshot(tx, found, snapshot).version
    return View(name, found, version, tx.get_one(Space, found.space_id))


def create(
    tx: Tx,
    caller: Caller,
    name: str,
    region: str | None,
    mount_ids: Mapping[str, str | None],
    *,
    is_private: bool = False,
) -> answers.Volume:
    """`mount_ids` has each of the fleet's regions, with the mount that its nodes share, if any."""
    org_id = caller.require(Permission.RUN_JOBS)
    billing.lock(tx, org_id)
    taken = tx.scalars(_undeleted(org_id).with_only_columns(Volume.name)).all()
    if name in taken:
        raise Conflict(Message("storage.volume_exists", name=name))
    if len(taken) >= _MAX_VOLUMES:
        raise TooLarge(Message("storage.too_many_volumes", limit=_MAX_VOLUMES))
    region = _choose_region(tx, region, list(mount_ids) or [tx.settings.region])
    volume = versions.new_volume(tx, org_id, region, name=name)
    volume.private_member_id = caller.member_id if is_private else None
    if mount_id := mount_ids.get(region):  # It is filled as files arrive, so that no job waits.
        mounts.add(tx, org_id, volume.id, mount_id)
    return answers.Volume.model_validate(volume)


def _choose_region(tx: Tx, region: str | None, fleet_regions: list[str]) -> str:
    if region is None and len(fleet_regions) > 1:
        raise Invalid("region", Message("storage.region_required", regions=fleet_regions))
    region = region or fleet_regions[0]
    with_store = sorted({tx.settings.region, *tx.settings.region_stores})
    if region not in with_store:
        raise Invalid(
            "region", Message("storage.region_has_no_store", region=region, regions=with_store)
        )
    return region


def list_volumes(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[Volume]:
    return paginate(tx, _undeleted(caller.require(Permission.SEE_JOBS)), Volume.id, paging)


def undeleted_ids(tx: Tx, org_id: str) -> set[str]:
    return set(tx.scalars(_undeleted(org_id).with_only_columns(Volume.id)))


def delete(tx: Tx, caller: Caller, volume: Volume) -> answers.Volume:
    """The caller has `locked` it, and sees to it that no job uses it."""
    deleted = answers.Volume.model_validate(volume)
    versions.dismantle(tx, volume)
    mounts.delete(tx, volume.id)
    lock_org(tx, volume.org_id)  # Only now, since the clearing may be slow.
    audit.record(tx, caller.actor, "volume.deleted", volume.org_id, volume.id, name=volume.name)
    volume.name = None
    return deleted


def clear_all(tx: Tx, org_id: str) -> None:
    """Checkpoints and outputs too. The caller holds the lock of the organisation's storage."""
    for volume in tx.scalars(scoped(Volume, org_id)).all():
        versions.clear(tx, volume)
        while volume.needs_release:
            versions.release(tx, volume)


def list_files(
    tx: Tx, seen: View, path: str, paging: PageRequest, kinds: Sequence[answers.EntryKind]
) -> Rows[File]:
    query = versions.at(seen.volume, seen.version, path).where(File.kind.in_(kinds))
    return paginate(tx, query, File.path, paging)


def followed(tx: Tx, seen: View, path: str) -> str:
    found = manifests.resolve(tx, seen.volume, seen.version, path)
    if found is None:
        raise _Missing(Message("storage.link_leaves_volume", path=path, volume=seen.name))
    return found


def file_at(tx: Tx, seen: View, path: str) -> File:
    query = versions.at(seen.volume, seen.version).filter_by(path=followed(tx, seen, path))
    if file := tx.scalar(query.filter_by(kind="file")):
        return file
    raise _Missing(Message("storage.no_file", path=path, volume=seen.name))


def take_snapshot(tx: Tx, caller: Caller, name: str, snapshot: str | None) -> Snapshot:
    volume = locked(tx, caller, name)
    if snapshot and tx.get(Snapshot, (volume.id, snapshot)):
        raise Conflict(Message("storage.snapshot_exists", name=snapshot))
    count = tx.scalars(select(func.count()).where(Snapshot.volume_id == volume.id)).one()
    if count >= _MAX_SNAPSHOTS:
        raise TooLarge(Message("storage.too_many_snapshots", limit=_MAX_SNAPSHOTS))
    return versions.take_snapshot(tx, volume, snapshot or _timestamp_name(tx, volume))


def _timestamp_name(tx: Tx, volume: Volume, prefix: str = "") -> str:
    name = first = f"{prefix}{tx.now.astimezone(tx.settings.time_zone):%Y%m%d-%H%M%S}"
    number = 1
    while tx.get(Snapshot, (volume.id, name)):
        number += 1
        name = f"{first}-{number}"
    return name


def list_snapshots(tx: Tx, volume: Volume, paging: PageRequest) -> Rows[Snapshot]:
    return paginate(tx, select(Snapshot).filter_by(volume_id=volume.id), Snapshot.name, paging)


def delete_snapshot(tx: Tx, caller: Caller, name: str, snapshot: str) -> Snapshot:
    volume = locked(tx, caller, name)
    found = _snapshot(tx, volume, snapshot)
    tx.delete(found)
    versions.release(tx, volume)
    audit.record(tx, caller.actor, "snapshot.deleted", volume.org_id, volume.id, name=found.name)
    return found


def restore(tx: Tx, caller: Caller, name: str, snapshot: str) -> answers.Restored:
    volume = locked(tx, caller, name)
    version, saved_as = _snapshot(tx, volume, snapshot).version, None
    if versions.would_be_lost(tx, volume, version):
        saved_as = _timestamp_name(tx, volume, "before-restore-")
        versions.take_snapshot(tx, volume, saved_as)
    versions.roll_back(tx, volume, version)
    return answers.Restored(volume=answers.Volume.model_validate(volume), saved_as=saved_as)


def _snapshot(tx: Tx, volume: Volume, name: str) -> Snapshot:
    if found := tx.get(Snapshot, (volume.id, name.strip().lower())):
        return found
    raise _Missing(Message("storage.no_snapshot", volume=volume.name, name=name[:70]))


class _Missing(Refusal):
    """A 404 with a sentence of its own."""

    STATUS, CODE = 404, "not_found"


class Needs(NamedTuple):
    volumes: list[str]  # As in a spec, with those that its recipe reads.
    ids: list[str]
    region: str | None


def _undeleted(org_id: str) -> Select[Volume]:
    return scoped(Volume, org_id).where(Volume.name.is_not(None))


def _named(tx: Tx, caller: Caller, permission: Permission, name: str) -> Volume:
    org_id, name = caller.require(permission), name.strip().lower()
    volume = tx.scalar(_undeleted(org_id).filter_by(name=name))
    if volume is None:
        raise _Missing(Message("storage.no_volume", name=name[:70], hint=_hint(tx, org_id, name)))
    _require_access(caller, volume)
    return volume


def _require_access(caller: Caller, volume: Volume) -> None:
    is_anothers = volume.private_member_id not in (None, caller.member_id)
    if is_anothers and not caller.may(Permission.MANAGE):
        raise Forbidden(Message("storage.volume_is_private", name=volume.name))


def _hint(tx: Tx, org_id: str, name: str) -> Message:
    names = [str(volume.name) for volume in tx.scalars(_undeleted(org_id))]
    if similar := difflib.get_close_matches(name[:70], names, n=1):
        return Message("storage.did_you_mean", name=similar[0])
    return Message("storage.how_to_create")


def needs_of(tx: Tx, org_id: str, spec: JobSpec, places: Mapping[str, Place]) -> Needs:
    """`places` are the job's inputs, by the field of the spec that names each."""
    # For each volume's name: the field that names it, and its entry.
    entries = {entry.name: ("volumes", entry) for entry in spec.volume_entries}
    for field, place in places.items():
        if place.volume:
            whole = VolumeEntry(place.volume, is_writable=False)
            _, entry = entries.setdefault(place.volume, (field, whole))
            if not entry.holds(place.path):
                problem = Message("storage.outside_folder", place=str(place), entry=str(entry))
                raise Invalid(field, problem)
    found, region = {}, spec.region
    for name, (field, _) in entries.items():
        volume = tx.scalar(_undeleted(org_id).filter_by(name=name))
        if volume is None:
            raise Invalid(
                field, Message("storage.unknown_volume", name=name, hint=_hint(tx, org_id, name))
            )
        region = region or volume.region
        if region != volume.region:
            problem = Message(
                "storage.wrong_region", name=name, region=volume.region, job_region=region
            )
            raise Invalid(field, problem, code="wrong_region")
        found[name] = volume
    read = list(places.items())
    for entry in spec.volume_entries:
        if entry.folder:
            _require_no_file_at(tx, found[entry.name], entry)
            read += [] if entry.is_writable else [("volumes", Place(entry.name, entry.folder))]
    for field, place in () if spec.waits_for else read:  # An earlier job may yet write it.
        if place.volume and not _has_path(tx, found[place.volume], place.path):
            problem = Message("storage.unknown_path", path=place.path, volume=place.volume)
            raise Invalid(field, problem)
    listed = [str(entry) for _, entry in entries.values()]
    return Needs(listed, [volume.id for volume in found.values()], region)


def _require_no_file_at(tx: Tx, volume: Volume, entry: VolumeEntry) -> None:
    """Nor a link, which would come without what it points to."""
    steps = [*tree.folders_above(entry.folder), entry.folder]
    for row in versions.rows_at(tx, volume, steps).values():
        if row.kind != tree.FOLDER:
            problem = Message("storage.not_a_folder", path=row.path, volume=entry.name)
            raise Invalid("volumes", problem)


def _has_path(tx: Tx, volume: Volume, path: str) -> bool:
    """Or a link that leads out of the volume, which only the job can follow."""
    found = manifests.resolve(tx, volume, None, path)
    return found is None or bool(tx.scalar(select(versions.at(volume, path=found).exists())))


def require_usable(tx: Tx, caller: Caller, spec: JobSpec, volume_ids: Sequence[str]) -> None:
    """Under the organisation's lock, which deleting a volume takes too."""
    for entry, volume_id in zip(spec.volume_entries, volume_ids, strict=True):
        volume = tx.get_one(Volume, volume_id, populate_existing=True)
        if volume.name is None:
            raise Invalid("volumes", Message("storage.volume_just_deleted", name=entry.name))
        _require_access(caller, volume)
        if entry.is_writable:
            space = tx.get_one(Space, volume.space_id)
            billing.require_allowed(tx, space, billing.used_bytes(tx, space))


def total_bytes(tx: Tx, volumes: Sequence[Attached], job_ids: Sequence[str]) -> int:
    """Of these volumes' folders, and of these jobs' stored checkpoints and outputs."""
    which: ColumnElement[bool] = Volume.id.in_([one.id for one in volumes if not one.path])
    which |= Volume.job_id.in_(job_ids) | Volume.outputs_job_id.in_(job_ids)
    size_bytes = int(tx.scalar(select(func.sum(Volume.size_bytes)).where(which)) or 0)
    for attached in volumes:
        if attached.path:
            volume = tx.get_one(Volume, attached.id)
            size_bytes += manifests.size_bytes(tx, volume, volume.version, attached.path)
    return size_bytes
