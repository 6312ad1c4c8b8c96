"""What a job wrote to `GARDU_OUTPUT_DIR`, or made in its own folder: a volume with no name.

`gardu.files.output_layout` says how it is laid out.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, func, select, update
from sqlalchemy.orm import InstrumentedAttribute

from gardu.files import output_layout, tree
from gardu.files.output_layout import OUTPUT, WORK
from gardu.messages import Message
from gardu.models import Output
from gardu_server.core.errors import Invalid, NotFound
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Platform, Tx
from gardu_server.identity.permissions import scoped
from gardu_server.storage.models import File, Space, Volume
from gardu_server.storage.volumes import chunks, manifests, versions
from gardu_server.storage.volumes.mirroring import MirrorChanges

_OF_NOTHING = hashlib.sha256().hexdigest()


def of_job(tx: Tx, job_id: str) -> Volume | None:
    return tx.scalar(select(Volume).filter_by(outputs_job_id=job_id))


def _of_own_job(tx: Tx, org_id: str, job_id: str) -> Volume | None:
    return tx.scalar(scoped(Volume, org_id).filter_by(outputs_job_id=job_id))


def require_own(node_rank: int, changes: MirrorChanges) -> None:
    """A node writes only below its own two folders."""
    own = f"{node_rank}/{OUTPUT}/", f"{node_rank}/{WORK}/"
    paths = [*changes.remove, *(file.path for file in changes.put)]
    lacks_checksum = any(len(file.chunks) > 1 and not file.sha256 for file in changes.put)
    if lacks_checksum or not all(path.startswith(own) for path in paths):
        raise Invalid("put", Message("storage.not_own_outputs"))


def delete_all(tx: Tx, job_id: str) -> int:
    """Return their size. The caller holds `billing.lock`, and sees that nothing needs them."""
    volume = of_job(tx, job_id)
    if volume is None:
        return 0
    size_bytes = volume.size_bytes
    versions.clear(tx, volume)
    tx.change(update(File).filter_by(volume_id=volume.id).values(output_id=None))
    return size_bytes


def size_bytes_of(job_id: InstrumentedAttribute[str]) -> ColumnElement[int]:
    size_bytes = select(Volume.size_bytes).filter_by(outputs_job_id=job_id)
    return func.coalesce(size_bytes.scalar_subquery(), 0)


def list_outputs(tx: Tx, org_id: str, job_id: str, paging: PageRequest) -> Rows[Output]:
    volume = _of_own_job(tx, org_id, job_id)
    if volume is None:
        return Rows([], None)
    found = paginate(tx, versions.at(volume).where(File.kind != tree.FOLDER), File.path, paging)
    return Rows(_described(tx, volume, found.items), found.next_cursor)


def under(tx: Tx, org_id: str, location: str) -> list[Output]:
    """At `JOB_ID/path` or below it. Of two nodes' files of one name, the first node's."""
    job_id, _, path = location.partition("/")
    volume = _of_own_job(tx, org_id, job_id)
    if volume is None:
        return []
    rows = tx.scalars(versions.at(volume).where(File.kind != tree.FOLDER)).all()
    found = sorted(_described(tx, volume, rows), key=lambda output: -output.node_rank)
    inside = (one for one in found if not path or f"{one.path}/".startswith(f"{path}/"))
    return list({output.path: output for output in inside}.values())


def may_hold(tx: Tx, job_id: str, nodes: int, path: str) -> bool:
    """False if a download would surely have nothing there. Only a whole listing could tell more."""
    volume = of_job(tx, job_id)
    if volume is None or not volume.files:
        return False
    first = path.partition("/")[0]
    if not path or re.fullmatch(f"node-[0-9]+|{WORK}_*", first):  # The layout may make these up.
        return True
    places = (f"{rank}/{part}/{first}" for rank in range(nodes) for part in (OUTPUT, WORK))
    return any(tx.scalar(select(versions.at(volume, path=one).exists())) for one in places)


def _described(tx: Tx, volume: Volume, rows: Sequence[File]) -> list[Output]:
    """A link is shown as the file that it points to, or else not at all."""
    origins = {row.path: output_layout.origin_of(row.path) for row in rows}
    rivals = {  # For each of the job folder's files: the outputs that could be in its way.
        path: [f"{rank}/{OUTPUT}/{step}" for step in [*tree.folders_above(name), name]]
        for path, (rank, part, name) in origins.items()
        if part == WORK
    }
    found = versions.rows_at(tx, volume, {rival for paths in rivals.values() for rival in paths})
    described = []
    for row in rows:
        file = _file_behind(tx, volume, row)
        if file is None:
            continue
        rank, part, name = origins[row.path]
        *above, same = rivals.get(row.path, [""])
        if same in found or any(found[one].kind != tree.FOLDER for one in above if one in found):
            name = f"{_folder_apart(tx, volume, rank)}/{name}"
        described.append(
            Output(
                id=str(row.output_id),
                path=name,
                node_rank=rank,
                size_bytes=file.size_bytes,
                sha256=file.sha256 or next(iter(file.chunks), _OF_NOTHING),
                attempt=row.attempt,
                is_from_job_folder=part == WORK,
            )
        )
    return described


def _folder_apart(tx: Tx, volume: Volume, rank: int) -> str:
    def is_taken(name: str) -> bool:
        paths = [f"{rank}/{part}/{name}" for part in (OUTPUT, WORK)]
        return bool(versions.rows_at(tx, volume, paths))

    return output_layout.folder_apart(is_taken)


def _file_behind(tx: Tx, volume: Volume, row: File) -> Any | None:
    if row.kind == "file":
        return row
    path = manifests.resolve(tx, volume, None, row.path) or ""
    found = versions.rows_at(tx, volume, [path]).get(path)
    return found if found and found.kind == "file" else None


def read(
    platform: Platform, org_id: str, job_id: str, output_id: str
) -> tuple[Iterator[bytes], int, str]:
    """Its bytes, size and name. A running job may have replaced it since it was listed."""
    with platform.read() as tx:
        volume = _of_own_job(tx, org_id, job_id)
        row = volume and tx.scalar(select(File).filter_by(output_id=output_id, volume_id=volume.id))
        file = volume and row and _file_behind(tx, volume, row)
        if not (volume and row and file):
            raise NotFound(Message("storage.noun_output"))
        space = tx.get_one(Space, volume.space_id)
    return chunks.read(platform, space, file.chunks), file.size_bytes, row.path.rpartition("/")[2]
