"""Writes a volume's entries into a local folder. Only what differs is fetched."""

import hashlib
import os
import stat
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path

from gardu.client.mover import Mover, batches
from gardu.client.progress import Copied
from gardu.errors import InputError
from gardu.files import archive, chunks
from gardu.files.spool import Spool
from gardu.models import Entry

_FILES_AT_ONCE, _BYTES_AT_ONCE = 4000, 2**30


def download(mover: Mover, named: Iterable[tuple[str, Entry]], root: Path, copied: Copied) -> None:
    """Each name is relative to `root`, and was chosen by someone else."""
    real_root = os.path.realpath(root)

    @lru_cache(maxsize=1024)
    def folder_at(name: str) -> str:
        folder = os.path.join(root, name)
        if not Path(os.path.realpath(folder)).is_relative_to(real_root):
            raise InputError(f"{name!r} would be written outside {root}")
        os.makedirs(folder, exist_ok=True)
        return folder

    def place_of(name: str) -> str:
        folder, _, own_name = archive.safe_relative_path(name).rpartition("/")
        return os.path.join(folder_at(folder), own_name)

    with (
        closing(Spool[tuple[str, Entry]]()) as links,
        closing(Spool[tuple[str, Entry]]()) as folders,
    ):
        for batch in batches(named, _weight):
            files = []
            for name, entry in batch:
                if entry.kind == "folder":
                    folder = folder_at(archive.safe_relative_path(name))
                    _let_owner_in(folder)
                    folders.append((folder, entry))
                elif entry.kind == "link":
                    links.append((name, entry))
                else:
                    files.append((entry, place_of(name)))
            _write_files(mover, files, copied)
        for name, entry in links:  # After the files, so that none is written through one.
            _write_link(place_of(name), entry, copied)
            folder_at.cache_clear()
        for folder, entry in folders:
            _set_mode_and_time(
                folder, entry._replace(mode=entry.mode | stat.S_IRUSR | stat.S_IXUSR)
            )


def _weight(pair: tuple[str, Entry]) -> float:
    return 1 / _FILES_AT_ONCE + pair[1].size_bytes / _BYTES_AT_ONCE


def _let_owner_in(folder: str) -> None:
    """An earlier download may have left it read-only."""
    if not os.access(folder, os.W_OK):
        os.chmod(folder, stat.S_IMODE(os.stat(folder).st_mode) | stat.S_IRWXU)


def _write_files(mover: Mover, files: list[tuple[Entry, str]], copied: Copied) -> None:
    wanted = []
    for entry, target in files:
        copied.count(target, entry.size_bytes)
        if _holds(target, entry):
            mover.advance(entry.size_bytes)
            _set_mode_and_time(target, entry)
        else:
            wanted.append((entry, _draft_of(target), target))
    mover.fill(wanted)
    for entry, draft, target in wanted:
        _set_mode_and_time(draft, entry)
        os.replace(draft, target)


def _holds(target: str, entry: Entry) -> bool:
    with suppress(OSError):
        status = os.lstat(target)
        if stat.S_ISREG(status.st_mode) and status.st_size == entry.size_bytes:
            with open(target, "rb") as file:
                spans = chunks.spans(entry.size_bytes, entry.chunks)
                return all(chunks.checksum_of_span(file, *span) == sha for sha, *span in spans)
    return False


def _write_link(target: str, entry: Entry, copied: Copied) -> None:
    copied.count(target, 0)
    draft = Path(_draft_of(target))
    draft.unlink(missing_ok=True)
    draft.symlink_to(entry.target or "")
    if os.utime in os.supports_follow_symlinks:
        os.utime(draft, ns=(entry.modified_ns, entry.modified_ns), follow_symlinks=False)
    draft.replace(target)


def _set_mode_and_time(place: str, entry: Entry) -> None:
    os.chmod(place, entry.mode & 0o777)
    os.utime(place, ns=(entry.modified_ns, entry.modified_ns))


def _draft_of(target: str) -> str:
    folder, name = os.path.split(target)
    draft = os.path.join(folder, f".{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}.part")
    if os.path.islink(draft):  # An earlier download may have brought a link of this name.
        os.unlink(draft)
    return draft
