"""A backup is a SQLite copy of one snapshot, and the files that it names.

So one format serves both databases, and the migrations open the backup of any earlier release.
"""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path

from pydantic import BaseModel
from sqlalchemy import Table, delete, insert, select

from gardu.errors import GarduError, InputError
from gardu.files.private import write_private
from gardu.models import BooksReport
from gardu_server.core import vault
from gardu_server.core.errors import Unavailable
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.recovery import timelines
from gardu_server.core.recovery.timelines import Timeline
from gardu_server.core.settings import Settings
from gardu_server.identity.permissions import SYSTEM
from gardu_server.jobs import logs
from gardu_server.ops import journal_store, key_rotation, org_data, reconciliation
from gardu_server.ops.backup import recovery
from gardu_server.ops.schema import locked_folder, metadata, open_platform, prepare_data_dir
from gardu_server.storage import blobs, code, stores
from gardu_server.storage.volumes import chunks, expiry

_FORMAT = 1
_FILES = "files"  # The stores' objects, each named by its checksum.
_MANIFEST, _CREDENTIALS = "backup.json", "credentials.json"
# What a data folder made for itself, so that the operator has no other copy.
_OWN_FILES = vault.KEY_FILE, _CREDENTIALS
# What a first backup that broke off may have left.
_PARTIAL_BACKUP = re.compile(
    "|".join([r"\.gitignore|\.draft-.*|database-\w+\.sqlite", _FILES, *_OWN_FILES])
)
_TRANSIENT_TABLES = "leases", "gateways"
_ROWS_AT_ONCE = 500


class Manifest(BaseModel):
    format: int = _FORMAT
    version: str
    taken_at: datetime
    database: str
    database_sha256: str
    rows: int
    files: int | None  # None if they were left out.


def back_up(platform: Platform, folder: Path, *, with_files: bool) -> Manifest:
    """In an earlier backup's folder it copies only new files, and that stays valid meanwhile."""
    _require_own_folder(folder, with_files=with_files)
    recovery.begin(platform)
    prepare_data_dir(folder)
    (folder / _FILES).mkdir(exist_ok=True, mode=0o700)
    with (
        locked_folder(folder, f"another backup is being written to {folder}"),
        tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as draft,
    ):
        with _open_sqlite(Path(draft), platform.settings) as copy:
            with platform.read() as source, copy.write() as target:
                taken_at, rows = source.now, _copy_rows(source, target)
            files = _save_files(platform.settings, copy, folder) if with_files else None
        for name in _OWN_FILES:
            _copy_private(platform.settings.data_dir / name, folder / name)
        database = Path(draft, "gardu.db")
        sha256 = _sha256(database)
        database.chmod(0o600)  # A folder that the operator made may be open to all.
        database = database.replace(folder / f"database-{sha256[:12]}.sqlite")
        manifest = Manifest(
            version=version("gardu"),
            taken_at=taken_at,
            database=database.name,
            database_sha256=sha256,
            rows=rows,
            files=None if files is None else len(files),
        )
        write_private(folder / _MANIFEST, manifest.model_dump_json(indent=2) + "\n")
        for stale in {*folder.glob("database-*.sqlite")} - {database}:
            stale.unlink()
        for stale in {*folder.glob(".draft-*")} - {Path(draft)}:
            shutil.rmtree(stale)
        for stale in _files_in(folder):  # So that what was erased leaves the backup too.
            if stale.name not in (files or ()):
                stale.unlink()
    return manifest


def read_manifest(folder: Path) -> Manifest:
    try:
        manifest = Manifest.model_validate_json((folder / _MANIFEST).read_bytes())
        is_known = manifest.format <= _FORMAT
        is_intact = is_known and _sha256(folder / manifest.database) == manifest.database_sha256
    except OSError as error:
        raise InputError(f"{folder} is no whole backup: cannot read {error.filename}") from None
    except ValueError:
        raise InputError(f"{folder / _MANIFEST} is damaged") from None
    if not is_known:
        raise InputError(f"{folder} was written by Gardu {manifest.version}; upgrade this one")
    if not is_intact:
        raise InputError(f"{folder / manifest.database} is damaged: its checksum differs")
    return manifest


def restore(platform: Platform, folder: Path, manifest: Manifest) -> BooksReport:
    """The database is filled in one transaction, last, so a failure leaves it empty."""
    settings = platform.settings
    with platform.read() as tx:
        _require_empty(tx)
        fingerprint = timelines.fingerprint(tx)
    prepare_data_dir(settings.data_dir)
    with tempfile.TemporaryDirectory(prefix=".restoring-", dir=settings.data_dir) as draft:
        shutil.copyfile(folder / manifest.database, Path(draft, "gardu.db"))
        with _open_sqlite(Path(draft), settings) as copy:
            vault.adopt_keys(settings, folder)
            with copy.read() as source:
                key_rotation.require_readable(source, settings)
                timeline = timelines.current(source)
            is_move = timeline is not None and _has_stopped_here(settings, timeline)
            # In the draft, so that what was revoked or erased is never back, even for a moment.
            fork = recovery.prepare_fork(copy, settings)
            is_move = is_move and fork.history.is_complete and not fork.history.missed
            with copy.write() as draft_tx:
                recovery.enter_fork(draft_tx, fork, fingerprint, is_move=is_move)
            with copy.read() as source:
                if manifest.files is not None:
                    _restore_files(settings, source, folder)
                recovery.link_from_parent(fork, replaces=is_move)
                with platform.write() as target:
                    _require_empty(target)
                    target.change(delete(Timeline))
                    _copy_rows(source, target)
    org_data.finish_erasures(platform)
    _copy_private(folder / _CREDENTIALS, settings.data_dir / _CREDENTIALS)
    with platform.read() as tx:
        return reconciliation.check(tx, SYSTEM)


def _has_stopped_here(settings: Settings, timeline: Timeline) -> bool:
    """Whether the backup is of this folder's own SQLite file, with no `gardu up` on it."""
    file = settings.data_dir / "gardu.db"
    if not (file.exists() and timelines.fingerprint_of_file(file) == timeline.fingerprint):
        return False
    try:
        with locked_folder(settings.data_dir, "'gardu up' is running"):
            pass
    except GarduError:
        return False
    with _open_sqlite(settings.data_dir, settings) as platform:
        journal_store.catch_up(platform)
        with platform.read() as tx:
            return tx.get_one(Timeline, 1).name == timeline.name


def _require_own_folder(folder: Path, *, with_files: bool) -> None:
    """A backup replaces and deletes in its folder, so that must be its own."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; name a new folder, or an earlier backup")
    names = {entry.name for entry in folder.glob("*")} - {"lost+found"}
    is_begun = _FILES in names and (
        _MANIFEST in names or all(map(_PARTIAL_BACKUP.fullmatch, names))
    )
    if names and not is_begun:
        raise InputError(f"{folder} holds other things; name a new folder, or an earlier backup")
    if not with_files and any(_files_in(folder)):
        raise InputError(f"{folder} has a backup's files, which --no-files would delete")


def _tables() -> list[Table]:
    return [table for table in metadata().sorted_tables if table.name not in _TRANSIENT_TABLES]


def _require_empty(tx: Tx) -> None:
    for table in _tables():
        # Servers that wait for the restore have begun a timeline.
        if table is not Timeline.__table__ and tx.execute(select(table).limit(1)).first():
            raise GarduError(
                f"the database is in use: it has {table.name}. Restore into a new database or "
                "data folder, before anything is done there"
            )


def _copy_rows(source: Tx, target: Tx) -> int:
    rows = 0
    for table in _tables():
        found = source.execute(select(table).execution_options(yield_per=_ROWS_AT_ONCE))
        for part in found.mappings().partitions():
            target.execute(insert(table), [dict(row) for row in part])
            rows += len(part)
    return rows


def _open_sqlite(folder: Path, settings: Settings) -> closing[Platform]:
    apart = {"data_dir": folder, "database_url": None, "redis_url": None}
    return closing(open_platform(settings.model_copy(update=apart), migrate=True))


def _copy_private(source: Path, target: Path) -> None:
    if source.exists():
        write_private(target, source.read_text())


def _sha256(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _save_files(settings: Settings, copy: Platform, folder: Path) -> set[str]:
    """Return the names of all that the copy of the database needs."""
    own = settings.model_copy(update={"store": str(folder / _FILES)})
    names = set()
    with copy.write() as tx:
        for sha256, blob in _referenced_blobs(tx):
            try:
                if not _path_in(folder, sha256).exists():
                    kept = blobs.Blob(None, f"{sha256[:2]}/{sha256}", blob.size_bytes)
                    _put(own, kept, blob.read(settings), sha256, blob.key)
                names.add(sha256)
            except Unavailable:
                if not expiry.drop_if_unused(tx, sha256):
                    raise GarduError(
                        f"{blob.key} cannot be copied. Check the store and the free space; if it "
                        "was deleted since the backup began, run this again"
                    ) from None
    return names


def _restore_files(settings: Settings, source: Tx, folder: Path) -> None:
    for sha256, blob in _referenced_blobs(source):
        path = _path_in(folder, sha256)
        with path.open("rb") as file:
            pieces = iter(partial(file.read, stores.PIECE_BYTES), b"")
            _put(settings, blob, pieces, sha256, str(path))


def _files_in(folder: Path) -> Iterator[Path]:
    return (folder / _FILES / "blobs").glob("*/*")


def _referenced_blobs(tx: Tx) -> Iterator[tuple[str, blobs.Blob]]:
    for owner in (code, logs, chunks):
        yield from owner.every_blob(tx)


def _path_in(folder: Path, sha256: str) -> Path:
    return folder / _FILES / "blobs" / sha256[:2] / sha256


def _put(
    settings: Settings, blob: blobs.Blob, pieces: Iterable[bytes], sha256: str, origin: str
) -> None:
    with blobs.drafting(settings, blob.store) as upload:
        for piece in pieces:
            upload.write(piece)
        if upload.sha256 != sha256:
            raise GarduError(f"{origin} is damaged: its checksum differs")
        stores.named(settings, blob.store).put(blob.key, upload.draft)
