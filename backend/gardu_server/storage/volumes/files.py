"""A volume's files through its versions. Whoever changes them holds `billing.lock`."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Annotated, Self

from pydantic import Field, model_validator
from sqlalchemy import ColumnElement, Select, delete, func, or_, select, true, update

from gardu import models as answers
from gardu.errors import FieldError
from gardu.files.chunks import CHUNK_BYTES, MAX_FILE_BYTES, spans
from gardu.messages import Message
from gardu.spec.fields import Input, VolumePath
from gardu_server.core.errors import Conflict, Invalid, TooLarge
from gardu_server.core.ids import new_id
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import scoped
from gardu_server.storage import stores
from gardu_server.storage.models import File, Snapshot, Space, Volume
from gardu_server.storage.volumes import billing, chunks

Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
OVERWRITE = "If false, a path that holds other content is a 409 `file_exists`."


class FileIn(Input):
    path: VolumePath
    size_bytes: int = Field(ge=0, le=MAX_FILE_BYTES)
    chunks: list[Sha256] = Field(description="The SHA-256 of each 16 MiB of it.")
    is_executable: bool = False

    @model_validator(mode="after")
    def _check_path_and_chunks(self) -> Self:
        if not self.path:
            raise FieldError("path", Message("storage.needs_file_name"))
        expected = math.ceil(self.size_bytes / CHUNK_BYTES)
        if len(self.chunks) != expected:
            raise FieldError("chunks", Message("storage.wrong_chunk_count", expected=expected))
        return self


class ChangesIn(Input):
    remove: list[VolumePath] = Field([], description="Files, or folders with all that they hold.")
    put: list[FileIn] = Field([])
    overwrite: bool = Field(True, description=OVERWRITE)


def new_volume(tx: Tx, org_id: str, region: str, *, is_billed: bool, **columns: object) -> Volume:
    """Billed volumes of a region share a space. A job's checkpoints get their own."""
    which = {
        "region": region,
        "store": stores.name_for(tx.settings, region),
        "is_billed": is_billed,
    }
    space = tx.scalar(scoped(Space, org_id).filter_by(**which)) if is_billed else None
    if space is None:
        space = Space(id=new_id("spc"), org_id=org_id, **which)
        tx.add(space)
        tx.flush()
    columns |= {"org_id": org_id, "space_id": space.id, "region": region, "created_at": tx.now}
    volume = Volume(id=new_id("vol"), **columns)
    tx.add(volume)
    tx.flush()
    return volume


def at(volume: Volume, version: int | None = None, path: str = "") -> Select[File]:
    """The file at the path, or those below it."""
    is_there = _is_in(version) if version is not None else File.died.is_(None)
    return select(File).where(File.volume_id == volume.id, is_there, _at_or_below(path))


def _is_in(version: int | ColumnElement[int]) -> ColumnElement[bool]:
    return (File.born <= version) & or_(File.died.is_(None), File.died > version)


def _at_or_below(path: str) -> ColumnElement[bool]:
    # Not LIKE, which SQLite matches without regard to case.
    is_below = func.substr(File.path, 1, len(path) + 1) == f"{path}/"
    return (File.path == path) | is_below if path else true()


def change(tx: Tx, volume: Volume, changes: ChangesIn, is_jobs: bool) -> answers.Changed:
    """Apply all the changes. If any chunk is yet to be uploaded, apply none and list those."""
    space = tx.get_one(Space, volume.space_id)
    wanted = {file.path: file for file in changes.put}
    sizes = _chunk_sizes(wanted.values())
    known = chunks.present(tx, space, sizes)
    if any(chunk.size_bytes != sizes[sha256] for sha256, chunk in known.items()):
        raise Invalid("put", Message("storage.wrong_size"))
    existing = set(tx.scalars(at(volume).with_only_columns(File.path)))
    gone = set(changes.remove)
    removed = {p for p in existing if p in gone or gone & _folders_of(p)} if gone else set()
    _check_names(tx, (existing - removed) | wanted.keys(), wanted.keys() - existing)
    old = [
        file
        for part in chunks.batches(removed | (existing & wanted.keys()))
        for file in tx.scalars(at(volume).where(File.path.in_(part)))
    ]
    same = {file.path for file in old if file.path in wanted and _same(file, wanted[file.path])}
    old = [file for file in old if file.path not in same]
    replaced = [file.path for file in old if file.path not in removed]
    if replaced and not changes.overwrite:
        raise Conflict(Message("storage.file_exists", path=replaced[0][:200]), code="file_exists")
    before_bytes = billing.used_bytes(tx, space)
    if missing := [sha256 for sha256 in sizes if sha256 not in known]:
        # A lower bound, so that what cannot fit is refused before it is sent.
        more_bytes = sum(sizes[sha256] for sha256 in missing) - sum(f.size_bytes for f in old)
        if more_bytes > 0:
            billing.require_allowed(tx, space, before_bytes + more_bytes, is_jobs)
        return answers.Changed(missing=missing)
    _replace(tx, volume, old, [file for path, file in wanted.items() if path not in same])
    after_bytes = billing.used_bytes(tx, space)
    if after_bytes > before_bytes:
        billing.require_allowed(tx, space, after_bytes, is_jobs)
    return answers.Changed(missing=[])


def _chunk_sizes(files: Collection[FileIn]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for file in files:
        for sha256, _, size_bytes in spans(answers.VolumeFile.model_validate(file)):
            if sizes.setdefault(sha256, size_bytes) != size_bytes:
                raise Invalid("put", Message("storage.chunk_has_two_sizes"))
    return sizes


def _same(file: File, other: File | FileIn) -> bool:
    return (file.chunks, file.is_executable) == (other.chunks, other.is_executable)


def _folders_of(path: str) -> set[str]:
    """With the root, which is empty."""
    return {"", *(path[:end] for end, letter in enumerate(path) if letter == "/")}


def _check_names(tx: Tx, paths: set[str], new: set[str]) -> None:
    if new and len(paths) > tx.settings.max_volume_files:
        raise TooLarge(Message("storage.too_many_files", limit=tx.settings.max_volume_files))
    parents = {path.rpartition("/")[0] for path in paths} if new else set()
    if clashes := paths & parents.union(*map(_folders_of, parents)):
        raise Conflict(Message("storage.file_and_folder", path=min(clashes)[:200]))


def _replace(tx: Tx, volume: Volume, old: Sequence[File], new: Sequence[File | FileIn]) -> None:
    if not (old or new):
        return
    volume.version += 1
    volume.files += len(new) - len(old)
    volume.size_bytes += sum(f.size_bytes for f in new) - sum(f.size_bytes for f in old)
    for file in old:
        file.died = volume.version
    tx.add_all(
        File(
            volume_id=volume.id,
            path=file.path,
            born=volume.version,
            size_bytes=file.size_bytes,
            chunks=file.chunks,
            is_executable=file.is_executable,
            updated_at=file.updated_at if isinstance(file, File) else tx.now,
        )
        for file in new
    )
    release(tx, volume, Counter(sha256 for file in new for sha256 in file.chunks))


def release(tx: Tx, volume: Volume, uses: Counter[str] | None = None) -> None:
    """Stop counting the files that are neither in the volume nor in a snapshot."""
    uses = Counter(uses)
    is_held = select(Snapshot).filter_by(volume_id=volume.id).where(_is_in(Snapshot.version + 0))
    free = File.volume_id == volume.id, File.died.is_not(None), File.expires_at.is_(None)
    for checksums in tx.scalars(select(File.chunks).where(*free, ~is_held.exists())):
        uses.subtract(checksums)
    expires_at = tx.now + chunks.DELETE_DELAY
    tx.change(update(File).where(*free, ~is_held.exists()).values(expires_at=expires_at))
    chunks.count_uses(tx, tx.get_one(Space, volume.space_id), uses)


def roll_back(tx: Tx, volume: Volume, version: int) -> None:
    """To a snapshot's version, or to 0 for nothing."""
    then = {file.path: file for file in tx.scalars(at(volume, version))}
    now = {file.path: file for file in tx.scalars(at(volume))}
    same = {path for path in then.keys() & now.keys() if _same(then[path], now[path])}
    old, new = ([side[path] for path in side.keys() - same] for side in (now, then))
    _replace(tx, volume, old, new)


def take_snapshot(tx: Tx, volume: Volume, name: str) -> Snapshot:
    """It replaces one of the same name."""
    totals = {"version": volume.version, "files": volume.files, "size_bytes": volume.size_bytes}
    return tx.merge(Snapshot(volume_id=volume.id, name=name, created_at=tx.now, **totals))


def clear(tx: Tx, volume: Volume) -> None:
    tx.change(delete(Snapshot).filter_by(volume_id=volume.id))
    roll_back(tx, volume, 0)
    release(tx, volume)


def would_be_lost(tx: Tx, volume: Volume, version: int) -> bool:
    """Whether going back to the version would drop a file that is in no snapshot."""
    newest = select(func.max(Snapshot.version)).filter_by(volume_id=volume.id).scalar_subquery()
    then = {file.path: file for file in tx.scalars(at(volume, version))}
    unsaved = tx.scalars(at(volume).where(File.born > newest)).all()
    return any(file.path not in then or not _same(file, then[file.path]) for file in unsaved)
