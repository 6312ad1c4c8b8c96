"""A volume's rows through its versions. Whoever changes them holds `billing.lock`.

Every entry's folders have rows too, so a change never has to look at more than its own paths.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Self

from sqlalchemy import (
    ColumnElement,
    Select,
    bindparam,
    delete,
    func,
    insert,
    or_,
    select,
    true,
    tuple_,
    update,
)

from gardu.files.tree import FOLDER, content_id
from gardu_server.core.ids import new_id
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import scoped
from gardu_server.storage import blobs, stores
from gardu_server.storage.models import File, Snapshot, Space, Volume
from gardu_server.storage.volumes import billing, chunks, mounts

COLUMNS = File.__table__.c
_PAGE_ROWS = 2000
_MOST_RELEASED = 20_000  # In one transaction. The worker does the rest.
_EXPIRE = update(File).where(
    File.volume_id == bindparam("volume"),
    File.path == bindparam("its_path"),
    File.born == bindparam("its_born"),
)


class Totals(NamedTuple):
    files: int = 0  # With the links.
    folders: int = 0
    size_bytes: int = 0

    @classmethod
    def of(cls, rows: Iterable[Any]) -> Self:
        sizes = [(row.kind == FOLDER, row.size_bytes) for row in rows]
        folders = sum(is_folder for is_folder, _ in sizes)
        return cls(len(sizes) - folders, folders, sum(size_bytes for _, size_bytes in sizes))

    def plus(self, other: Self, times: int = 1) -> Self:
        return type(self)(*(own + times * its for own, its in zip(self, other, strict=True)))


def new_volume(tx: Tx, org_id: str, region: str, **columns: object) -> Volume:
    """A region's volumes share a space, and so do its outputs. A job's checkpoints get one."""
    which = {
        "region": region,
        "store": stores.name_for(tx.settings, region),
        "is_billed": "name" in columns,
        "holds_outputs": "outputs_job_id" in columns,
    }
    space = None if "job_id" in columns else tx.scalar(scoped(Space, org_id).filter_by(**which))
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
    """The entry at the path, and those below it."""
    return select(File).where(is_in(volume, version), at_or_below(path))


def is_in(volume: Volume, version: int | None = None) -> ColumnElement[bool]:
    is_there = File.died.is_(None) if version is None else _is_in(version)
    return (File.volume_id == volume.id) & is_there


def _is_in(version: int | ColumnElement[int]) -> ColumnElement[bool]:
    # The sums keep SQLite on the index of paths.
    return (File.born + 0 <= version) & or_(File.died.is_(None), File.died + 0 > version)


def below(path: str) -> ColumnElement[bool]:
    """Paths are compared byte by byte, and "0" follows "/"."""
    return (File.path > f"{path}/") & (File.path < f"{path}0") if path else true()


def at_or_below(path: str, after: str = "") -> ColumnElement[bool]:
    """With one lower bound, since SQLite uses only one for its index."""
    is_late_enough = File.path > after if after >= path else File.path >= path
    if not path:
        return is_late_enough if after else true()
    is_within = (File.path == path) | (File.path + "" > f"{path}/")
    return is_late_enough & (File.path < f"{path}0") & is_within


def rows_at(
    tx: Tx, volume: Volume, paths: Collection[str], version: int | None = None
) -> dict[str, Any]:
    """As plain columns."""
    query = select(*COLUMNS).where(is_in(volume, version))
    return {
        row.path: row
        for batch in chunks.batches(paths)
        for row in tx.rows(query.where(File.path.in_(batch)))
    }


def totals_where(tx: Tx, *where: ColumnElement[bool]) -> Totals:
    folders = func.count().filter(File.kind == FOLDER)
    query = select(func.count() - folders, folders, func.coalesce(func.sum(File.size_bytes), 0))
    return Totals(*map(int, tx.rows(query.where(*where)).one()))


def totals_of(volume: Volume) -> Totals:
    return Totals(volume.files, volume.folders, volume.size_bytes)


def add_version(
    tx: Tx,
    volume: Volume,
    removed: Iterable[ColumnElement[bool]],
    added: Iterable[Sequence[dict[str, Any]]],
    totals: Totals,
) -> None:
    """`added` is batches of new rows' columns, and `totals` is what the volume comes to."""
    volume.version += 1
    space, gone = tx.get_one(Space, volume.space_id), 0
    for which in removed:
        gone += tx.change(update(File).where(is_in(volume), which).values(died=volume.version))
    own = {"volume_id": volume.id, "born": volume.version, "died": None, "expires_at": None}
    for batch in filter(None, added):
        tx.change(insert(File), [columns | own for columns in batch])
        chunks.count_uses(tx, space, Counter(sha for row in batch for sha in row["chunks"]))
    if space.holds_outputs:
        billing.add_bytes(tx, volume.org_id, totals.size_bytes - volume.size_bytes, "outputs")
    volume.files, volume.folders, volume.size_bytes = totals
    if gone:
        release(tx, volume, volume.version)
    if volume.name:
        mounts.request_fetch(tx, volume.id)


def release(tx: Tx, volume: Volume, died: int | None = None) -> None:
    """Stop counting the files that are neither in the volume nor in a snapshot."""
    is_held = select(Snapshot).filter_by(volume_id=volume.id).where(_is_in(Snapshot.version + 0))
    is_dead = File.died.is_not(None) if died is None else File.died == died
    free = File.volume_id == volume.id, is_dead, File.expires_at.is_(None), ~is_held.exists()
    query = select(File.path, File.born, File.chunks).where(*free)
    rows = tx.rows(query.limit(_MOST_RELEASED)).all()
    if rows:
        keys = [{"volume": volume.id, "its_path": row.path, "its_born": row.born} for row in rows]
        tx.change(_EXPIRE.values(expires_at=tx.now + blobs.DELETE_DELAY), keys)
        uses = Counter[str]()
        uses.subtract(sha256 for row in rows for sha256 in row.chunks)
        chunks.count_uses(tx, tx.get_one(Space, volume.space_id), uses)
    if died is None or len(rows) == _MOST_RELEASED:
        volume.needs_release = len(rows) == _MOST_RELEASED


def _pages_after(
    tx: Tx, version: int, event: Literal["born", "died"], *where: ColumnElement[bool]
) -> Iterator[Sequence[Any]]:
    """The rows that were born, or have died, after the version. An index leads to just those."""
    order, last = (COLUMNS[event], COLUMNS.path), (version + 1, "")
    query = select(*COLUMNS).where(*where).order_by(*order).limit(_PAGE_ROWS)
    while rows := tx.rows(query.where(tuple_(*order) > last)).all():
        yield rows
        last = getattr(rows[-1], event), rows[-1].path


def roll_back(tx: Tx, volume: Volume, version: int) -> None:
    """To a snapshot's version, or to 0 for nothing."""
    if version == volume.version:
        return
    then, is_newer = is_in(volume, version), File.born > version
    totals = totals_of(volume).plus(totals_where(tx, then, File.died > version))
    totals = totals.plus(totals_where(tx, is_in(volume, volume.version), is_newer), -1)
    anew = {"writer": None, "job_id": None, "output_id": None}
    gone = _pages_after(tx, version, "died", then)
    added = ([row._asdict() | anew for row in rows] for rows in gone)
    add_version(tx, volume, [is_newer], added, totals)


def take_snapshot(tx: Tx, volume: Volume, name: str) -> Snapshot:
    """It replaces one of the same name."""
    totals = {"version": volume.version, "files": volume.files, "size_bytes": volume.size_bytes}
    return tx.merge(Snapshot(volume_id=volume.id, name=name, created_at=tx.now, **totals))


def clear(tx: Tx, volume: Volume) -> None:
    tx.change(delete(Snapshot).filter_by(volume_id=volume.id))
    roll_back(tx, volume, 0)
    release(tx, volume)


def dismantle(tx: Tx, volume: Volume) -> None:
    """One step of clearing a deleted volume. The worker goes on while it `needs_release`."""
    tx.change(delete(Snapshot).filter_by(volume_id=volume.id))
    paths = select(File.path).where(is_in(volume)).order_by(File.path).limit(_MOST_RELEASED)
    if first := tx.scalars(paths).all():
        which = File.path <= first[-1]
        totals = totals_of(volume).plus(totals_where(tx, is_in(volume), which), -1)
        add_version(tx, volume, [which], [], totals)
    if volume.files or volume.folders:
        volume.needs_release = True
    else:
        release(tx, volume)


def would_be_lost(tx: Tx, volume: Volume, version: int) -> bool:
    """Whether going back to the version would drop a file that is in no snapshot."""
    newest = tx.scalar(select(func.max(Snapshot.version)).filter_by(volume_id=volume.id)) or 0
    is_there = is_in(volume, volume.version)
    for rows in _pages_after(tx, newest, "born", is_there, File.kind != FOLDER):
        then = rows_at(tx, volume, [row.path for row in rows], version)
        if not all(row.path in then and is_same(row, then[row.path]) for row in rows):
            return True
    return False


def is_same(row: Any, other: Any) -> bool:
    return (content_id(row), row.mode) == (content_id(other), other.mode)
