"""What a node may read and write for an attempt that it runs."""

from gardu import models as answers
from gardu.protocol.agent import CHECKPOINTS, RESUMED, Listing, Round
from gardu_server.core.errors import NotFound
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import lock_org
from gardu_server.jobs import data as jobs_data
from gardu_server.storage.volumes import billing, checkpoints, files
from gardu_server.storage.volumes.models import Pin, Space, Volume


def _granted(tx: Tx, grant: jobs_data.Grant, which: str, to_write: bool) -> Volume | None:
    if which == CHECKPOINTS and grant.stores_checkpoints:
        return checkpoints.of_job(tx, grant.job_id)
    if which == RESUMED and grant.resume_from and not to_write:
        return checkpoints.of_job(tx, grant.resume_from)
    if any(v.id == which and (v.is_writable or not to_write) for v in grant.volumes):
        return tx.get_one(Volume, which)
    raise NotFound("volume of this attempt")


def _locked(tx: Tx, node_id: str, attempt_id: str) -> jobs_data.Grant:
    billing.lock(tx, jobs_data.grant(tx, node_id, attempt_id).org_id)
    tx.expire_all()
    return jobs_data.grant(tx, node_id, attempt_id)  # It may have ended during the wait.


def space_of(tx: Tx, node_id: str, attempt_id: str, which: str, to_write: bool) -> Space:
    if volume := _granted(tx, jobs_data.grant(tx, node_id, attempt_id), which, to_write):
        return tx.get_one(Space, volume.space_id)
    raise NotFound("chunk")


def pin(tx: Tx, node_id: str, attempt_id: str, which: str) -> tuple[Volume, int] | None:
    """The first node to ask fixes the version for the whole gang."""
    volume = _granted(tx, _locked(tx, node_id, attempt_id), which, to_write=False)
    if volume is None:
        return None
    if earlier := tx.get(Pin, (attempt_id, volume.id)):
        return volume, earlier.version
    version = checkpoints.whole_version(tx, volume) if volume.job_id else volume.version
    if which == CHECKPOINTS:
        files.roll_back(tx, volume, version)  # What the last attempt left half done.
    tx.add(Pin(attempt_id=attempt_id, volume_id=volume.id, version=version, at=tx.now))
    return volume, version


def listing(tx: Tx, pinned: tuple[Volume, int] | None) -> Listing:
    found = tx.scalars(files.at(*pinned)) if pinned else ()
    return Listing(files=[answers.VolumeFile.model_validate(file) for file in found])


def change(
    tx: Tx, node_id: str, attempt_id: str, which: str, changes: files.ChangesIn
) -> answers.Changed:
    grant = _locked(tx, node_id, attempt_id)
    volume = _granted(tx, grant, which, to_write=True)
    volume = volume or checkpoints.create(tx, grant.org_id, grant.job_id, grant.region)
    return files.change(tx, volume, changes, is_jobs=True)


def note_round(tx: Tx, node_id: str, attempt_id: str, round_: Round) -> None:
    grant = _locked(tx, node_id, attempt_id)
    lock_org(tx, grant.org_id)
    tx.expire_all()
    if jobs_data.note_round(tx, node_id, attempt_id, round_):
        checkpoints.mark_whole(tx, grant.job_id)
