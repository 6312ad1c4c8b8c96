"""Lists a whole tree quickly, or what has changed in it, and follows links without leaving it."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import func, select, tuple_
from sqlalchemy.orm import aliased

from gardu.files import tree
from gardu.messages import Message
from gardu.models import Entry, Manifest
from gardu.protocol.agent import MirrorManifest
from gardu_server.core.errors import Conflict, Invalid
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.recovery import timelines
from gardu_server.storage.models import File, Snapshot, Volume
from gardu_server.storage.volumes import versions

_PAGE_ROWS = 5000
_ROWS = select(File.path, File.kind, File.size_bytes, File.mode, File.modified_ns, File.target)
_ROWS = _ROWS.add_columns(File.chunks, File.stamp, File.attempt, File.born, File.writer)


class _Cursor(NamedTuple):
    version: int
    path: str = ""
    # For changes, which come by version: first what was removed, and then what was written.
    changed_in: int = 0
    is_past_removals: bool = False

    @property
    def text(self) -> str:
        return json.dumps(self, ensure_ascii=False)


def _read_cursor(text: str) -> _Cursor:
    try:
        version, path, changed_in, is_past_removals = json.loads(text)
        if not (0 <= int(version) < 2**63 and 0 <= int(changed_in) < 2**63 and "\0" not in path):
            raise ValueError
        return _Cursor(
            int(version), path.encode().decode(), int(changed_in), bool(is_past_removals)
        )
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        raise Invalid("cursor", Message("core.bad_cursor")) from None


def _entry(row: Sequence[Any]) -> Entry:
    return Entry._make(row[: len(Entry._fields)])


def _page(tx: Tx, volume: Volume, path: str, at: _Cursor) -> tuple[Sequence[Any], str | None]:
    is_held = select(Snapshot).filter_by(volume_id=volume.id, version=at.version).exists()
    if 0 < at.version < volume.forgotten_version and not tx.scalar(select(is_held)):
        raise Conflict(Message("storage.listing_too_slow"))
    where = versions.is_in(volume, at.version), versions.at_or_below(path, after=at.path)
    rows = tx.rows(_ROWS.where(*where).order_by(File.path).limit(_PAGE_ROWS)).all()
    return rows, at._replace(path=rows[-1].path).text if len(rows) == _PAGE_ROWS else None


def page(tx: Tx, volume: Volume, version: int, path: str, cursor: str | None) -> Manifest:
    """In the order of the paths' bytes. A cursor brings its own version."""
    at = _read_cursor(cursor) if cursor else _Cursor(version)
    rows, next_cursor = _page(tx, volume, path, at)
    return Manifest.model_construct(
        version=at.version,
        size_bytes=None if cursor else size_bytes(tx, volume, at.version, path),
        entries=list(map(_entry, rows)),
        next_cursor=next_cursor,
    )


def size_bytes(tx: Tx, volume: Volume, version: int, path: str) -> int:
    if version == volume.version and not path:
        return volume.size_bytes
    where = versions.is_in(volume, version), versions.at_or_below(path)
    return int(tx.scalar(select(func.sum(File.size_bytes)).where(*where)) or 0)


def entries(
    platform: Platform, volume: Volume, path: str = "", version: int | None = None
) -> Iterator[Entry]:
    """No transaction stays open meanwhile."""
    cursor: str | None = _Cursor(volume.version if version is None else version).text
    while cursor:
        with platform.read() as tx:
            found = page(tx, tx.get_one(Volume, volume.id), 0, path, cursor)
        yield from found.entries
        cursor = found.next_cursor


def timeline_of(tx: Tx) -> str:
    timeline = timelines.current(tx)
    return timeline.name if timeline else ""


def changes(
    tx: Tx, volume: Volume, since: int, path: str, writer: str, cursor: str | None
) -> MirrorManifest:
    """How each path stands that has changed after that version."""
    at = _read_cursor(cursor) if cursor else _Cursor(volume.version, changed_in=since + 1)
    is_whole = not max(1, volume.forgotten_version) <= since <= at.version
    removed: list[str] = []
    if is_whole:
        rows, next_cursor = _page(tx, volume, path, at)
    else:
        rows, next_cursor = [], None
        if not at.is_past_removals:
            removed, at = _removed(tx, volume, since, path, at)
            next_cursor = at.text
        if at.is_past_removals:
            rows, next_cursor = _written(tx, volume, path, at)
    return MirrorManifest.model_construct(
        version=at.version,
        size_bytes=None,
        entries=list(map(_entry, rows)),
        next_cursor=next_cursor,
        timeline=timeline_of(tx),
        is_whole=is_whole,
        removed=removed,
        own=[row.path for row in rows if row.writer == writer],
    )


def _removed(
    tx: Tx, volume: Volume, since: int, path: str, at: _Cursor
) -> tuple[list[str], _Cursor]:
    later = aliased(File)
    is_back = select(later).where(later.volume_id == volume.id, later.path == File.path)
    is_back = is_back.where(later.born + 0 <= at.version)
    is_back = is_back.where(func.coalesce(later.died, at.version + 1) > at.version)
    query = select(File.died, File.path).filter_by(volume_id=volume.id)
    query = query.where(tuple_(File.died, File.path) > (at.changed_in, at.path))
    query = query.where(File.died <= at.version, versions.at_or_below(path), ~is_back.exists())
    rows = tx.rows(query.order_by(File.died, File.path).limit(_PAGE_ROWS)).all()
    following = _Cursor(at.version, changed_in=since + 1, is_past_removals=True)
    if len(rows) == _PAGE_ROWS:
        following = _Cursor(at.version, rows[-1].path, rows[-1].died)
    return [row.path for row in rows], following


def _written(tx: Tx, volume: Volume, path: str, at: _Cursor) -> tuple[Sequence[Any], str | None]:
    query = _ROWS.where(versions.is_in(volume, at.version), versions.at_or_below(path))
    query = query.where(tuple_(File.born, File.path) > (at.changed_in, at.path))
    rows = tx.rows(query.order_by(File.born, File.path).limit(_PAGE_ROWS)).all()
    if len(rows) < _PAGE_ROWS:
        return rows, None
    return rows, at._replace(changed_in=rows[-1].born, path=rows[-1].path).text


def resolve(tx: Tx, volume: Volume, version: int | None, path: str) -> str | None:
    """The path with every link in it followed. None if one leaves the volume, or they loop."""
    for _ in range(tree.MOST_LINKS):
        steps = [*tree.folders_above(path), path]
        rows = versions.rows_at(tx, volume, steps, version)
        link = next((rows[step] for step in steps if step in rows and rows[step].target), None)
        if link is None:
            return path
        destination = tree.link_destination(link.path, link.target + path.removeprefix(link.path))
        if destination is None:
            return None
        path = destination
    return None
