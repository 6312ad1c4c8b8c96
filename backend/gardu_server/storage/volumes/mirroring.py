"""Takes the changes that a node has found in its folder, unless another writer's came first."""

from datetime import datetime
from typing import Any

from pydantic import Field
from sqlalchemy import select

from gardu.files.tree import FOLDER, content_id, folders_above
from gardu.protocol.agent import MirrorChanged
from gardu.spec.fields import Name
from gardu_server.core.platform import Tx
from gardu_server.storage.models import File, Volume
from gardu_server.storage.volumes import files, manifests, versions
from gardu_server.storage.volumes.files import Author, ChangesIn, FileIn, Sha256


class MirrorFile(FileIn):
    size_bytes: int = Field(0, ge=0, le=2**50)  # An output or a checkpoint may be larger.
    sha256: Sha256 | None = None  # Of a whole output, if it has several chunks.

    def columns(self, now: datetime) -> dict[str, Any]:
        return super().columns(now) | {"sha256": self.sha256}


class MirrorChanges(ChangesIn):
    put: list[MirrorFile] = Field([])  # type: ignore[assignment]
    writer: Name | None = None
    # The `content_id` at each path, as the node last knew it. None to overwrite whatever is there.
    expected: dict[str, str] | None = None


def commit(tx: Tx, volume: Volume, changes: MirrorChanges, author: Author) -> MirrorChanged:
    """Hold `billing.lock`."""
    wanted = {file.path: file for file in changes.put}
    parents = {folder for path in wanted for folder in folders_above(path)}
    found = versions.rows_at(tx, volume, {*wanted, *parents, *changes.remove})
    remove, conflicts = {path for path in changes.remove if path in found}, set[str]()
    if changes.expected is not None:
        remove, conflicts = _judge(tx, volume, changes, parents, found)
    put = [one for one in changes.put if conflicts.isdisjoint([one.path, *folders_above(one.path)])]
    for file in put:  # What changes between a folder and anything else is removed first.
        for path in [*folders_above(file.path), file.path]:
            is_folder = path != file.path or file.kind == FOLDER
            if path in found and (found[path].kind == FOLDER) != is_folder:
                remove.add(path)
    accepted = ChangesIn.model_construct(remove=list(remove), put=list(put), overwrite=True)
    missing = files.change(tx, volume, accepted, is_jobs=True, author=author).missing
    skipped = wanted.keys() - {file.path for file in put} - conflicts
    return MirrorChanged(
        missing=missing,
        conflicts=sorted(conflicts),
        skipped=sorted(skipped),
        timeline=manifests.timeline_of(tx),
    )


def _judge(
    tx: Tx, volume: Volume, changes: MirrorChanges, parents: set[str], found: dict[str, Any]
) -> tuple[set[str], set[str]]:
    """Return the paths that may be removed, and those that may not be written."""
    expected = changes.expected or {}

    def is_as_known(path: str) -> bool:
        # Its own row, too: the node may have died before it could note that it was saved.
        row = found[path]
        return content_id(row) == expected.get(path) or row.writer == changes.writer

    remove = {path for path in changes.remove if path in found and is_as_known(path)}

    def is_emptied(folder: str) -> bool:
        below = select(File.path).where(versions.is_in(volume), versions.below(folder))
        return remove.issuperset(tx.scalars(below.limit(len(remove) + 1)))

    remove -= {path for path in remove if found[path].kind == FOLDER and not is_emptied(path)}
    new_ids = dict.fromkeys(parents, FOLDER) | {one.path: content_id(one) for one in changes.put}
    conflicts = set()
    for path in new_ids.keys() & found.keys():
        if content_id(found[path]) == new_ids[path]:
            continue
        if not (is_emptied(path) if found[path].kind == FOLDER else is_as_known(path)):
            conflicts.add(path)
    return remove, conflicts
