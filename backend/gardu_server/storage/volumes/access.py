"""What a node may read and write for an attempt that it runs."""

from typing import NamedTuple

from gardu import models as answers
from gardu.messages import Message
from gardu.protocol.agent import CHECKPOINTS, RESUMED, Attached, Listing
from gardu_server.core.errors import NotFound
from gardu_server.core.platform import Tx
from gardu_server.storage.models import Pin, Space, Volume
from gardu_server.storage.volumes import checkpoints, files


class Grant(NamedTuple):
    """The storage that one attempt may use."""

    attempt_id: str
    org_id: str
    job_id: str
    region: str
    volumes: list[Attached]
    stores_checkpoints: bool
    resume_from: str | None


def _granted(tx: Tx, grant: Grant, which: str, to_write: bool) -> Volume | None:
    """`which` is a volume's id, `CHECKPOINTS` or `RESUMED`. None if no checkpoint is stored yet."""
    if which == CHECKPOINTS and grant.stores_checkpoints:
        return checkpoints.of_job(tx, grant.job_id)
    if which == RESUMED and grant.resume_from and not to_write:
        return checkpoints.of_job(tx, grant.resume_from)
    if any(v.id == which and (v.is_writable or not to_write) for v in grant.volumes):
        return tx.get_one(Volume, which)
    raise NotFound(Message("storage.noun_attempt_volume"))


def space_of(tx: Tx, grant: Grant, which: str, *, to_write: bool) -> Space:
    volume = _granted(tx, grant, which, to_write)
    if volume is None:
        raise NotFound(Message("storage.noun_chunk"))
    return tx.get_one(Space, volume.space_id)


def pin(tx: Tx, grant: Grant, which: str) -> tuple[Volume, int] | None:
    """The first node to ask fixes the version for the whole gang."""
    volume = _granted(tx, grant, which, to_write=False)
    if volume is None:
        return None
    if earlier := tx.get(Pin, (grant.attempt_id, volume.id)):
        return volume, earlier.version
    version = checkpoints.complete_version(tx, volume) if volume.job_id else volume.version
    if which == CHECKPOINTS:
        files.roll_back(tx, volume, version)  # What the last attempt left half done.
    tx.add(Pin(attempt_id=grant.attempt_id, volume_id=volume.id, version=version, at=tx.now))
    return volume, version


def listing(tx: Tx, pinned: tuple[Volume, int] | None) -> Listing:
    found = tx.scalars(files.at(*pinned)) if pinned else ()
    return Listing(files=[answers.VolumeFile.model_validate(file) for file in found])


def change(tx: Tx, grant: Grant, which: str, changes: files.ChangesIn) -> answers.Changed:
    volume = _granted(tx, grant, which, to_write=True)
    volume = volume or checkpoints.create(tx, grant.org_id, grant.job_id, grant.region)
    return files.change(tx, volume, changes, is_jobs=True)
