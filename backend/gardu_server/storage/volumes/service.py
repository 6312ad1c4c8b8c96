"""What a customer does with volumes, what a new job needs of them, and their expiry."""

import difflib
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import Select, func, select
from sqlalchemy import delete as delete_rows

from gardu import models as answers
from gardu.messages import Message
from gardu.spec.job import READ_ONLY, JobSpec
from gardu.spec.recipes.base import Place
from gardu_server.core.errors import Conflict, Invalid, Refusal, TooLarge
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Platform, Tx
from gardu_server.identity import audit
from gardu_server.identity.permissions import Caller, Permission, lock_org, scoped
from gardu_server.storage.models import File, Pin, Snapshot, Space, Volume
from gardu_server.storage.volumes import billing, chunks, files

_MAX_VOLUMES = _MAX_SNAPSHOTS = 1000
_PIN_LIFETIME = timedelta(days=7)


def find(tx: Tx, caller: Caller, name: str) -> Volume:
    return _named(tx, caller.require(Permission.SEE_JOBS), name)


def locked(tx: Tx, caller: Caller, name: str) -> Volume:
    billing.lock(tx, caller.require(Permission.RUN_JOBS))
    return find(tx, caller, name)


def space_of(tx: Tx, caller: Caller, name: str, needs: Permission) -> Space:
    return tx.get_one(Space, _named(tx, caller.require(needs), name).space_id)


def create(
    tx: Tx, caller: Caller, name: str, region: str | None, fleet_regions: list[str]
) -> answers.Volume:
    org_id = caller.require(Permission.RUN_JOBS)
    billing.lock(tx, org_id)
    taken = tx.scalars(_undeleted(org_id).with_only_columns(Volume.name)).all()
    if name in taken:
        raise Conflict(Message("storage.volume_exists", name=name))
    if len(taken) >= _MAX_VOLUMES:
        raise TooLarge(Message("storage.too_many_volumes", limit=_MAX_VOLUMES))
    region = _choose_region(tx, region, fleet_regions or [tx.settings.region])
    volume = files.new_volume(tx, org_id, region, is_billed=True, name=name)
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


def delete(tx: Tx, caller: Caller, volume: Volume) -> answers.Volume:
    """The caller has `locked` it, and sees to it that no job uses it."""
    deleted = answers.Volume.model_validate(volume)
    files.clear(tx, volume)
    lock_org(tx, volume.org_id)  # Only now, since the clearing may be slow.
    audit.record(tx, caller.actor, "volume.deleted", volume.org_id, volume.id, name=volume.name)
    volume.name = None
    return deleted


def clear_all(tx: Tx, org_id: str) -> None:
    """Checkpoints too. The caller holds the lock of the organisation's storage."""
    for volume in tx.scalars(scoped(Volume, org_id)).all():
        files.clear(tx, volume)


def delete_expired(platform: Platform) -> bool:
    """Return whether more is waiting."""
    with platform.write() as tx:
        tx.change(delete_rows(File).where(File.expires_at <= tx.now))
        tx.change(delete_rows(Pin).where(Pin.at <= tx.now - _PIN_LIFETIME))
    return chunks.delete_expired(platform)


def list_files(
    tx: Tx, volume: Volume, path: str, snapshot: str | None, paging: PageRequest
) -> Rows[File]:
    version = None if snapshot is None else _snapshot(tx, volume, snapshot).version
    return paginate(tx, files.at(volume, version, path), File.path, paging)


def file_at(tx: Tx, volume: Volume, path: str, snapshot: str | None) -> File:
    version = None if snapshot is None else _snapshot(tx, volume, snapshot).version
    if file := tx.scalar(files.at(volume, version).filter_by(path=path)):
        return file
    raise _Missing(Message("storage.no_file", path=path, volume=volume.name))


def take_snapshot(tx: Tx, caller: Caller, name: str, snapshot: str | None) -> Snapshot:
    volume = locked(tx, caller, name)
    if snapshot and tx.get(Snapshot, (volume.id, snapshot)):
        raise Conflict(Message("storage.snapshot_exists", name=snapshot))
    count = tx.scalars(select(func.count()).where(Snapshot.volume_id == volume.id)).one()
    if count >= _MAX_SNAPSHOTS:
        raise TooLarge(Message("storage.too_many_snapshots", limit=_MAX_SNAPSHOTS))
    return files.take_snapshot(tx, volume, snapshot or _timestamp_name(tx, volume))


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
    files.release(tx, volume)
    audit.record(tx, caller.actor, "snapshot.deleted", volume.org_id, volume.id, name=found.name)
    return found


def restore(tx: Tx, caller: Caller, name: str, snapshot: str) -> answers.Restored:
    volume = locked(tx, caller, name)
    version, saved_as = _snapshot(tx, volume, snapshot).version, None
    if files.would_be_lost(tx, volume, version):
        saved_as = _timestamp_name(tx, volume, "before-restore-")
        files.take_snapshot(tx, volume, saved_as)
    files.roll_back(tx, volume, version)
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


def _named(tx: Tx, org_id: str, name: str) -> Volume:
    name = name.strip().lower()
    volume = tx.scalar(_undeleted(org_id).filter_by(name=name))
    if volume is None:
        raise _Missing(Message("storage.no_volume", name=name[:70], hint=_hint(tx, org_id, name)))
    return volume


def _hint(tx: Tx, org_id: str, name: str) -> Message:
    names = [str(volume.name) for volume in tx.scalars(_undeleted(org_id))]
    if similar := difflib.get_close_matches(name[:70], names, n=1):
        return Message("storage.did_you_mean", name=similar[0])
    return Message("storage.how_to_create")


def needs_of(tx: Tx, org_id: str, spec: JobSpec, places: Mapping[str, Place]) -> Needs:
    """`places` are the job's inputs, by the field of the spec that names each."""
    # For each volume's name: the field that names it, and its entry in the spec's form.
    entries = {entry.removesuffix(READ_ONLY): ("volumes", entry) for entry in spec.volumes}
    for field, place in places.items():
        if place.volume:
            entries.setdefault(place.volume, (field, place.volume + READ_ONLY))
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
    for field, place in places.items():
        # With `after`, an earlier job may yet write it.
        if place.volume and not spec.after and not _has_path(tx, found[place.volume], place.path):
            problem = Message("storage.unknown_path", path=place.path, volume=place.volume)
            raise Invalid(field, problem)
    listed = [entry for _, entry in entries.values()]
    return Needs(listed, [volume.id for volume in found.values()], region)


def _has_path(tx: Tx, volume: Volume, path: str) -> bool:
    return bool(tx.scalar(select(files.at(volume, path=path).exists())))


def require_usable(tx: Tx, spec: JobSpec, volume_ids: Sequence[str]) -> None:
    """Under the organisation's lock, which deleting a volume takes too."""
    for entry, volume_id in zip(spec.volumes, volume_ids, strict=True):
        volume = tx.get_one(Volume, volume_id, populate_existing=True)
        if volume.name is None:
            raise Invalid("volumes", Message("storage.volume_just_deleted", name=entry))
        if not entry.endswith(READ_ONLY):
            space = tx.get_one(Space, volume.space_id)
            billing.require_allowed(tx, space, billing.used_bytes(tx, space))


def total_bytes(tx: Tx, volume_ids: Sequence[str], job_ids: Sequence[str]) -> int:
    """Of these volumes, and of these jobs' stored checkpoints."""
    which = Volume.id.in_(volume_ids) | Volume.job_id.in_(job_ids)
    return int(tx.scalar(select(func.sum(Volume.size_bytes)).where(which)) or 0)
