"""What a node may read and write: for an attempt that it runs, or for its shared mount."""

from collections.abc import Sequence
from typing import NamedTuple

from gardu import models as answers
from gardu.files.chunks import check_size
from gardu.messages import Message
from gardu.protocol.agent import (
    CHECKPOINTS,
    OUTPUTS,
    RESUMED,
    Attached,
    Listing,
    MirrorChanged,
    WriterState,
)
from gardu.spec.job_folder import JobFolder
from gardu_server.core.errors import NotFound
from gardu_server.core.platform import Tx
from gardu_server.storage.models import Pin, Space, Volume, Writer
from gardu_server.storage.volumes import checkpoints, mirroring, mounts, outputs, versions, writers
from gardu_server.storage.volumes.files import Author
from gardu_server.storage.volumes.mirroring import MirrorChanges


class Grant(NamedTuple):
    org_id: str
    node_id: str
    region: str  # The node's.
    mount_id: str | None  # The node's too.
    volumes: list[Attached]
    job_id: str | None = None
    # The rest is an attempt's.
    attempt_id: str | None = None
    attempt_number: int | None = None
    node_rank: int = 0
    outputs_region: str = ""
    stores_checkpoints: bool = False
    resume_from: str | None = None
    job_folders: Sequence[JobFolder] = ()


def _granted(tx: Tx, grant: Grant, which: str, to_write: bool) -> Volume | None:
    """`which` is a volume's id, or a name from the protocol. None if nothing is stored yet."""
    if grant.job_id and which in (CHECKPOINTS, grant.job_id):
        return checkpoints.of_job(tx, grant.job_id)
    if which == OUTPUTS and grant.job_id and grant.attempt_id:
        return outputs.of_job(tx, grant.job_id)
    if which == RESUMED and grant.resume_from and not to_write:
        return checkpoints.of_job(tx, grant.resume_from)
    for folder in () if to_write else grant.job_folders:
        if which == folder.volume_name:
            of_job = outputs.of_job if folder.kind == "outputs" else checkpoints.of_job
            return of_job(tx, folder.job_id)
    if any(v.id == which and (v.is_writable or not to_write) for v in grant.volumes):
        return tx.get_one(Volume, which)
    raise NotFound(Message("storage.noun_attempt_volume"))


def volume_of(tx: Tx, grant: Grant, which: str, *, to_write: bool = False) -> Volume:
    volume = _granted(tx, grant, which, to_write)
    if volume is None:
        raise NotFound(Message("storage.noun_chunk"))
    return volume


def space_of(tx: Tx, grant: Grant, which: str, *, to_write: bool) -> Space:
    return tx.get_one(Space, volume_of(tx, grant, which, to_write=to_write).space_id)


def pin(tx: Tx, grant: Grant, which: str) -> tuple[Volume, int] | None:
    """The first node to ask fixes the version for the whole gang. Hold `billing.lock`."""
    volume = _granted(tx, grant, which, to_write=False)
    if volume is None or grant.attempt_id is None:
        return None
    if earlier := tx.get(Pin, (grant.attempt_id, volume.id)):
        return volume, earlier.version
    version = volume.version
    if which == CHECKPOINTS:
        version = checkpoints.complete_version(tx, volume)
        versions.roll_back(tx, volume, version)  # What the last attempt left half done.
        version = volume.version
    elif which == RESUMED:
        version = checkpoints.resumable_version(tx, volume)
    elif volume.job_id not in (None, grant.job_id):  # An endpoint is serving them.
        version = checkpoints.readable_version(tx, volume)
    tx.add(Pin(attempt_id=grant.attempt_id, volume_id=volume.id, version=version, at=tx.now))
    return volume, version


def listing(tx: Tx, pinned: tuple[Volume, int] | None) -> Listing:
    found = tx.scalars(versions.at(*pinned).filter_by(kind="file")) if pinned else ()
    return Listing(files=[answers.VolumeFile.model_validate(file) for file in found])


def to_write(tx: Tx, grant: Grant, which: str) -> Volume:
    """A job's outputs or checkpoints are made at their first use. Hold `billing.lock`."""
    if volume := _granted(tx, grant, which, to_write=True):
        return volume
    job_id = str(grant.job_id)
    if which == OUTPUTS:
        return versions.new_volume(tx, grant.org_id, grant.outputs_region, outputs_job_id=job_id)
    if grant.attempt_id and not grant.stores_checkpoints:
        mounts.add(tx, grant.org_id, job_id, grant.mount_id)
    # Only those that no mount holds can have a term.
    review_at = tx.now if grant.stores_checkpoints else None
    return versions.new_volume(tx, grant.org_id, grant.region, job_id=job_id, review_at=review_at)


def change(tx: Tx, grant: Grant, which: str, changes: MirrorChanges) -> MirrorChanged:
    volume = to_write(tx, grant, which)
    if which == OUTPUTS:
        outputs.require_own(grant.node_rank, changes)
    for file in changes.put if volume.name else ():
        check_size(file.path, file.size_bytes)
    author = Author(changes.writer, grant.job_id, grant.attempt_number)
    return mirroring.commit(tx, volume, changes, author)


def record_writer(tx: Tx, grant: Grant, which: str, state: WriterState) -> None:
    volume = volume_of(tx, grant, which, to_write=True)
    if not (volume.name and grant.attempt_id):
        raise NotFound(Message("storage.noun_attempt_volume"))
    if grant.mount_id:
        mounts.add(tx, grant.org_id, volume.id, grant.mount_id)
    who = {name: getattr(grant, name) for name in ("attempt_id", "node_id", "job_id", "mount_id")}
    writers.record(tx, Writer(volume_id=volume.id, **who), state)


def parties(tx: Tx, grant: Grant, which: str, paths: list[str]) -> tuple[str, set[str]]:
    """The volume's name, and the jobs on both sides of a conflict at those paths."""
    volume = volume_of(tx, grant, which, to_write=True)
    job_ids = {row.job_id for row in versions.rows_at(tx, volume, paths).values()}
    job_ids |= {grant.job_id, *writers.job_ids(tx, volume.id, grant.mount_id or "")}
    return volume.name or "", {job_id for job_id in job_ids if job_id}
