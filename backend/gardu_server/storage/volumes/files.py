"""Checks a set of changes to a volume's files, and makes a version of it. Hold `billing.lock`."""

import math
from collections.abc import Collection, Mapping
from contextlib import closing
from datetime import datetime
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, model_validator
from sqlalchemy import ColumnElement, bindparam, select, update

from gardu import models as answers
from gardu.errors import FieldError
from gardu.files.chunks import CHUNK_BYTES, MAX_FILE_BYTES, spans
from gardu.files.tree import FOLDER, PERMISSION_BITS, folders_above
from gardu.messages import Message
from gardu.spec.fields import Input, Name, Text, VolumePath
from gardu_server.core.errors import Conflict, Invalid, TooLarge
from gardu_server.core.ids import new_id
from gardu_server.core.platform import Tx
from gardu_server.storage.models import File, Space, Volume
from gardu_server.storage.volumes import billing, chunks, versions
from gardu_server.storage.volumes.versions import Totals

Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
OVERWRITE = "If false, a path that holds other content is a 409 `file_exists`."
_SPARE_FOLDERS = 1000  # So that a low limit on files is met by files first.
_MOST_TARGET_BYTES = 4095  # As Linux has it.
_RESTAMP = update(File).where(
    File.volume_id == bindparam("volume"), File.path == bindparam("its_path"), File.died.is_(None)
)


class FileIn(Input):
    path: VolumePath
    size_bytes: int = Field(0, ge=0, le=MAX_FILE_BYTES)
    chunks: list[Sha256] = Field([], description="The SHA-256 of each 16 MiB of it.")
    is_executable: bool = Field(False, description="Counts only if there is no `mode`.")
    kind: answers.EntryKind = "file"
    mode: int | None = Field(None, ge=0, le=PERMISSION_BITS)
    modified_ns: int | None = Field(None, ge=0, lt=2**63, description="By default, now.")
    target: Text | None = Field(None, description="Of a link. Any text, as `ln -s` takes it.")
    stamp: Name | None = Field(None, description="The manifest repeats it, for you to compare.")

    @model_validator(mode="after")
    def _check_path_and_chunks(self) -> Self:
        if not self.path:
            raise FieldError("path", Message("storage.needs_file_name"))
        if self.kind != "file" and self.size_bytes:
            raise FieldError("size_bytes", Message("storage.only_files_have_sizes"))
        has_target = 0 < len((self.target or "").encode()) <= _MOST_TARGET_BYTES
        if not (has_target if self.kind == "link" else self.target is None):
            raise FieldError("target", Message("storage.only_links_have_targets"))
        expected = math.ceil(self.size_bytes / CHUNK_BYTES)
        if len(self.chunks) != expected:
            raise FieldError("chunks", Message("storage.wrong_chunk_count", expected=expected))
        return self

    def columns(self, now: datetime) -> dict[str, Any]:
        mode = self.mode
        if mode is None:
            mode = 0o755 if self.is_executable or self.kind != "file" else 0o644
        time_ns = int(now.timestamp() * 1e9) if self.modified_ns is None else self.modified_ns
        names = "path", "kind", "size_bytes", "chunks", "target", "stamp"
        columns = {name: getattr(self, name) for name in names}
        return columns | {"mode": mode, "modified_ns": time_ns, "updated_at": now, "sha256": None}


class ChangesIn(Input):
    remove: list[VolumePath] = Field([], description="Files, or folders with all that they hold.")
    put: list[FileIn] = Field([], description="Any folders above them are made too.")
    overwrite: bool = Field(True, description=OVERWRITE)


class Author(NamedTuple):
    writer: str | None = None  # A mirror's id.
    job_id: str | None = None
    attempt: int | None = None


def change(
    tx: Tx, volume: Volume, changes: ChangesIn, is_jobs: bool, author: Author | None = None
) -> answers.Changed:
    """Apply all the changes. If any chunk is yet to be uploaded, apply none and list those."""
    space, gone = tx.get_one(Space, volume.space_id), _outermost(changes.remove)
    wanted = {file.path: file for file in changes.put}
    missing = _missing_chunks(tx, space, wanted.values())
    parents = {folder for path in wanted for folder in folders_above(path)}
    found = versions.rows_at(tx, volume, wanted.keys() | parents)
    for path in wanted.keys() & found.keys():  # A file can replace a folder that holds no file.
        is_in_the_way = found[path].kind == FOLDER and wanted[path].kind != FOLDER
        if is_in_the_way and not _keeps_files(tx, volume, path, gone):
            gone = _outermost({*gone, path})
    found = {path: row for path, row in found.items() if not _is_removed(path, gone)}
    _check_kinds(wanted, parents, found)
    wanted |= {path: FileIn(path=path, kind="folder") for path in parents - {*wanted, *found}}
    same = {path for path in wanted.keys() & found.keys() if _is_same(found[path], wanted[path])}
    new = [file for path, file in wanted.items() if path not in same]
    old = [found[file.path] for file in new if file.path in found]
    if not changes.overwrite:
        _refuse_to_replace(old, wanted)
    removed = _conditions(tx, volume, gone)
    lost = Totals.of(old)
    for which in removed:
        lost = lost.plus(versions.totals_where(tx, versions.is_in(volume), which))
    totals = versions.totals_of(volume).plus(Totals.of(new)).plus(lost, -1)
    _check_limits(tx, volume, totals)
    before_bytes = billing.used_bytes(tx, space)
    if missing:
        # A lower bound, so that what cannot fit is refused before it is sent.
        if (more_bytes := sum(missing.values()) - lost.size_bytes) > 0:
            billing.require_allowed(tx, space, before_bytes + more_bytes, is_jobs)
        return answers.Changed(missing=list(missing))
    _restamp(tx, volume, [wanted[path] for path in same if wanted[path].stamp != found[path].stamp])
    if new or any(lost):
        removed += [File.path.in_(batch) for batch in chunks.batches([row.path for row in old])]
        shared, now = (author or Author())._asdict(), tx.now
        rows = [file.columns(now) | shared | {"output_id": _output_id(volume)} for file in new]
        versions.add_version(tx, volume, removed, [rows], totals)
    if (after_bytes := billing.used_bytes(tx, space)) > before_bytes:
        billing.require_allowed(tx, space, after_bytes, is_jobs)
    return answers.Changed(missing=[])


def _outermost(paths: Collection[str]) -> set[str]:
    named = set(paths)
    return {path for path in named if not path or named.isdisjoint(["", *folders_above(path)])}


def _is_removed(path: str, gone: set[str]) -> bool:
    return bool(gone) and not gone.isdisjoint(["", path, *folders_above(path)])


def _conditions(tx: Tx, volume: Volume, gone: set[str]) -> list[ColumnElement[bool]]:
    """No row meets two of them."""
    rows = versions.rows_at(tx, volume, gone).values()
    folders = [row.path for row in rows if row.kind == FOLDER] + [""] * ("" in gone)
    by_name = [File.path.in_(batch) for batch in chunks.batches([row.path for row in rows])]
    return [*by_name, *map(versions.below, folders)]


def _missing_chunks(tx: Tx, space: Space, files: Collection[FileIn]) -> dict[str, int]:
    """With their sizes."""
    sizes: dict[str, int] = {}
    for file in files:
        for sha256, _, size_bytes in spans(file.size_bytes, file.chunks):
            if sizes.setdefault(sha256, size_bytes) != size_bytes:
                raise Invalid("put", Message("storage.chunk_has_two_sizes"))
    known = chunks.present(tx, space, sizes)
    if any(chunk.size_bytes != sizes[sha256] for sha256, chunk in known.items()):
        raise Invalid("put", Message("storage.wrong_size"))
    return {sha256: size_bytes for sha256, size_bytes in sizes.items() if sha256 not in known}


def _keeps_files(tx: Tx, volume: Volume, folder: str, gone: set[str]) -> bool:
    below = select(File.path).where(versions.is_in(volume), versions.below(folder))
    query = below.where(File.kind != FOLDER).execution_options(yield_per=1000)
    with closing(tx.scalars(query)) as paths:
        return not all(_is_removed(path, gone) for path in paths)


def _check_kinds(wanted: Mapping[str, FileIn], parents: set[str], found: Mapping[str, Any]) -> None:
    for path in sorted(wanted.keys() | parents):
        are_folders = {one.kind == FOLDER for one in (wanted.get(path), found.get(path)) if one}
        if len(are_folders | ({True} if path in parents else set())) > 1:
            raise Conflict(Message("storage.file_and_folder", path=path[:200]))


def _is_same(row: Any, file: FileIn) -> bool:
    """What the change leaves out does not count."""
    has_mode = file.mode == row.mode
    if file.mode is None:
        has_mode = file.kind != "file" or file.is_executable == bool(row.mode & 0o100)
    has_content = (file.kind, file.chunks, file.target) == (row.kind, row.chunks, row.target)
    return has_content and has_mode and file.modified_ns in (None, row.modified_ns)


def _refuse_to_replace(old: Collection[Any], wanted: Mapping[str, FileIn]) -> None:
    for row in old:
        file = wanted[row.path]
        if row.kind != FOLDER and (file.chunks, file.target) != (row.chunks, row.target):
            raise Conflict(Message("storage.file_exists", path=row.path[:200]), code="file_exists")


def _check_limits(tx: Tx, volume: Volume, totals: Totals) -> None:
    settings, before = tx.settings, versions.totals_of(volume)
    most = settings.max_output_files if volume.outputs_job_id else settings.max_volume_files
    if totals.files > max(most, before.files) or totals.folders > max(
        most + _SPARE_FOLDERS, before.folders
    ):
        if volume.outputs_job_id:
            raise TooLarge(Message("storage.too_many_outputs", limit=most))
        raise TooLarge(Message("storage.too_many_files", limit=most))
    most_bytes = settings.max_output_bytes
    if volume.outputs_job_id and totals.size_bytes > max(most_bytes, before.size_bytes):
        raise TooLarge(Message("storage.outputs_too_large", limit=most_bytes))


def _restamp(tx: Tx, volume: Volume, files: Collection[FileIn]) -> None:
    stamped = [file for file in files if file.stamp]
    if stamped:
        rows = [{"volume": volume.id, "its_path": f.path, "stamp": f.stamp} for f in stamped]
        tx.change(_RESTAMP, rows)


def _output_id(volume: Volume) -> str | None:
    return new_id("out") if volume.outputs_job_id else None
