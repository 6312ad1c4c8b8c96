"""Code archives: gzipped tar files that cannot write outside their folder."""

import gzip
import os
import re
import shutil
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Protocol, Self, cast

from gardu.errors import InputError
from gardu.files.stray_files import LFS_POINTER_BYTES, is_lfs_pointer
from gardu.messages import Message, message_of

MAX_FILES = 100_000
_MOST_NAMED = 12
_MAX_HEADER_BYTES = 64 * 1024
_MAX_PADDING_BYTES = 4 * 2**20
_DAMAGE = (
    tarfile.TarError,
    gzip.BadGzipFile,
    zlib.error,
    EOFError,
    RecursionError,
    ValueError,
    LookupError,
    OverflowError,
)


def safe_relative_path(name: str) -> str:
    """Normalise a path that someone else chose, or refuse it if it could leave its folder."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts or "\0" in name:
        raise InputError(Message("files.outside_folder", name=name[:200]))
    if len(os.fsencode(name)) > 1024 or any(len(os.fsencode(part)) > 255 for part in parts):
        raise InputError(Message("files.name_too_long", name=name[:200]))
    return "/".join(parts)


class Sink(Protocol):
    def write(self, data: bytes, /) -> object: ...


def compressing(into: Sink) -> gzip.GzipFile:
    # Given a name, GzipFile calls nothing but `write`.
    return gzip.GzipFile("", "wb", compresslevel=1, fileobj=cast(IO[bytes], into), mtime=0)


def pack(folder: Path, files: list[Path], into: IO[bytes], on_file: Callable[[int], None]) -> None:
    """Write an archive whose bytes depend only on the files' names, contents and execute bits."""
    with compressing(into) as compressed, tarfile.open(fileobj=compressed, mode="w") as archive:
        for path in files:
            entry = tarfile.TarInfo(path.relative_to(folder).as_posix())
            if path.is_symlink():
                entry.type, entry.linkname = tarfile.SYMTYPE, _link_target(folder, path)
                archive.addfile(entry)
            elif path.is_dir():
                entry.type = tarfile.DIRTYPE
                archive.addfile(entry)
            else:
                status = path.stat()
                entry.size, entry.mode = status.st_size, _plain_mode(status.st_mode)
                with path.open("rb") as content:
                    archive.addfile(entry, content)
                on_file(entry.size)


def check(path: Path, max_unpacked_bytes: int) -> None:
    """Raise `InputError` unless `unpack` would take the archive, and its files are real."""
    pointers = []
    with _opened(path) as archive:
        for name, entry in _safe_entries(archive, max_unpacked_bytes):
            is_small = entry.isreg() and entry.size < LFS_POINTER_BYTES
            content = archive.extractfile(entry) if is_small else None
            if content and is_lfs_pointer(content.read()):
                pointers.append(name)
    if pointers:
        names = ", ".join(map(repr, pointers[:_MOST_NAMED]))
        raise InputError(Message("files.lfs_pointers", count=len(pointers), names=names))


def entries(
    path: Path, max_unpacked_bytes: int
) -> Iterator[tuple[str, tarfile.TarInfo, IO[bytes] | None]]:
    """Each one's name, its header, and a plain file's content."""
    with _opened(path) as archive:
        for name, entry in _safe_entries(archive, max_unpacked_bytes):
            yield name, entry, archive.extractfile(entry) if entry.isreg() else None


def unpack(path: Path, folder: Path, max_unpacked_bytes: int) -> None:
    """Unpack into an empty folder."""
    with _opened(path) as archive:
        for name, entry in _safe_entries(archive, max_unpacked_bytes):
            target = folder / name
            (target if entry.isdir() else target.parent).mkdir(parents=True, exist_ok=True)
            if entry.issym():
                target.symlink_to(entry.linkname)
            elif entry.islnk():
                os.link(folder / safe_relative_path(entry.linkname), target)
            elif content := archive.extractfile(entry):
                with target.open("xb") as file:
                    shutil.copyfileobj(content, file, 2**20)
                target.chmod(_plain_mode(entry.mode))


def _plain_mode(mode: int) -> int:
    return 0o755 if mode & 0o100 else 0o644


def _link_target(folder: Path, link: Path) -> str:
    target = Path(os.path.realpath(link))
    if not target.is_relative_to(folder):
        raise InputError(Message("files.link_outside_code", link=link))
    return Path(os.path.relpath(target, link.parent)).as_posix()


class _BoundedHeader(tarfile.TarInfo):
    """tarfile reads an extended header whole into memory, whatever size it claims."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        stream = cast(_ArchiveStream, archive.fileobj)
        is_first = stream.tell() == 0
        try:
            with stream.reading_header():
                entry = super().fromtarfile(archive)
        except tarfile.InvalidHeaderError:  # type: ignore[attr-defined]
            if is_first:
                raise
            # tarfile would take it for the end, and leave the rest out.
            raise tarfile.ReadError(Message("files.damaged_header")) from None
        if entry.size < 0 or (entry.size > _MAX_HEADER_BYTES and not entry.isreg()):
            raise InputError(Message("files.oversized_header"))
        return entry


class _ArchiveStream(gzip.GzipFile):
    _is_in_header = False

    @contextmanager
    def reading_header(self) -> Iterator[None]:
        was_in_header, self._is_in_header = self._is_in_header, True  # Headers nest.
        try:
            yield
        finally:
            self._is_in_header = was_in_header

    def read(self, size: int | None = -1) -> bytes:
        if self._is_in_header and (size is None or not 0 <= size <= _MAX_HEADER_BYTES):
            raise InputError(Message("files.oversized_header"))
        return super().read(size)


@contextmanager
def _opened(path: Path) -> Iterator[tarfile.TarFile]:
    try:
        with (
            _ArchiveStream(path) as stream,
            tarfile.open(fileobj=stream, mode="r:", tarinfo=_BoundedHeader) as archive,
        ):
            yield archive
            # tarfile takes a zeroed header for the end, and gzip checks its sum only at its own.
            if stream.read(_MAX_PADDING_BYTES).strip(b"\0") or stream.read(1):
                raise tarfile.ReadError(Message("files.damaged_header"))
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(Message("files.not_an_archive", error=message_of(error))) from None


def _safe_entries(
    archive: tarfile.TarFile, max_unpacked_bytes: int
) -> Iterator[tuple[str, tarfile.TarInfo]]:
    folders, files, links = {""}, set[str](), set[str]()
    unpacked_bytes, last_offset = 0, -1
    for count, entry in enumerate(archive, start=1):
        # A sparse file's negative size leads backwards, and gzip would start again for each.
        if entry.offset <= last_offset:
            raise tarfile.ReadError(Message("files.damaged_header"))
        name, last_offset = safe_relative_path(entry.name), entry.offset
        parts = name.split("/")
        needed = ["/".join(parts[:depth]) for depth in range(1, len(parts) + entry.isdir())]
        # Nothing is ever written through a link, so no chain of links can lead a write astray.
        if any(folder in files or folder in links for folder in needed):
            raise InputError(Message("files.under_a_link", name=name))
        folders.update(needed)
        if not entry.isdir():
            if name in files or name in links or name in folders:
                raise InputError(Message("files.entry_twice", name=name))
            _check_kind(name, entry, files)
            (links if entry.issym() else files).add(name)
        unpacked_bytes += entry.size
        if max(count, len(folders) - 1) > MAX_FILES:
            raise InputError(Message("files.too_many_files", most=MAX_FILES))
        if unpacked_bytes > max_unpacked_bytes:
            raise InputError(Message("files.unpacks_too_large", most_bytes=max_unpacked_bytes))
        entry.pax_headers = {}  # tarfile keeps every entry; these could add up to gigabytes.
        yield name, entry


def _check_kind(name: str, entry: tarfile.TarInfo, files: set[str]) -> None:
    if entry.issym():
        # '..' only at the start: after another link, it could climb further than it seems to.
        climb = re.match(r"(?:\.\.?(?:/|$))*", entry.linkname)
        climbed = climb[0] if climb else ""
        if not entry.linkname or climbed.count("..") > name.count("/"):
            raise InputError(Message("files.link_outside", name=name))
        safe_relative_path(entry.linkname.removeprefix(climbed))
        if len(climbed) > 1024:
            raise InputError(Message("files.link_too_long", name=name))
    elif entry.islnk():
        if safe_relative_path(entry.linkname) not in files:
            raise InputError(Message("files.broken_hard_link", name=name))
    elif not entry.isreg():
        raise InputError(Message("files.special_file", name=name))
