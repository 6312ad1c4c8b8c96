"""Makes a code archive out of a zip file or a plain tar file, or out of two archives."""

import io
import shutil
import stat
import tarfile
import zipfile
import zlib
from pathlib import Path
from typing import IO

from gardu.errors import InputError
from gardu.files import archive
from gardu.files.stray_files import is_clutter
from gardu.messages import Message, message_of

_LONGEST_LINK_BYTES = 4096
_LONGEST_DIRECTORY_BYTES = 256 * archive.MAX_FILES
# RuntimeError is for a password, and OSError for a member that is shorter than it says.
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError)


class NameTaken(InputError):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name


class _BoundedReads(io.BufferedReader):
    """zipfile reads its directory in one piece, and keeps every entry before any can be counted."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size and size > _LONGEST_DIRECTORY_BYTES:
            raise _too_many_files()
        return super().read(size)


def _too_many_files() -> InputError:
    return InputError(Message("files.too_many_files", most=archive.MAX_FILES))


def convert(path: Path, into: archive.Sink, max_unpacked_bytes: int) -> bool:
    """Return False, having written nothing, unless it is a zip file or a plain tar file."""
    with _BoundedReads(io.FileIO(path)) as file:
        start = file.read(tarfile.BLOCKSIZE)
        file.seek(0)
        if start.startswith(b"PK\x03\x04"):
            _from_zip(file, path.stat().st_size, into, max_unpacked_bytes)
        elif start[257:262] == b"ustar" and not start.startswith(b"\x1f\x8b"):
            with archive.compressing(into) as compressed:
                shutil.copyfileobj(file, compressed)
        else:
            return False
    return True


def merge(
    earlier: Path, later: Path, into: archive.Sink, max_unpacked_bytes: int, *, overwrite: bool
) -> None:
    later_names = {name for name, _, _ in archive.entries(later, max_unpacked_bytes)}
    with (
        archive.compressing(into) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as merged,
    ):
        for name, entry, content in archive.entries(earlier, max_unpacked_bytes):
            if name not in later_names:
                merged.addfile(entry, content)
            elif not (overwrite or entry.isdir()):
                raise NameTaken(name)
        for _, entry, content in archive.entries(later, max_unpacked_bytes):
            merged.addfile(entry, content)


def _from_zip(
    file: IO[bytes], size_bytes: int, into: archive.Sink, max_unpacked_bytes: int
) -> None:
    try:
        with (
            # macOS writes its names in UTF-8 without saying so.
            zipfile.ZipFile(file, metadata_encoding="utf-8") as zipped,
            archive.compressing(into) as compressed,
            tarfile.open(fileobj=compressed, mode="w") as made,
        ):
            members = zipped.infolist()
            if len(members) > archive.MAX_FILES:
                raise _too_many_files()
            # Members that share their bytes would have them read again and again.
            if sum(member.compress_size for member in members) > size_bytes:
                raise zipfile.BadZipFile("its members overlap")
            if sum(member.file_size for member in members) > max_unpacked_bytes:
                raise InputError(Message("files.unpacks_too_large", most_bytes=max_unpacked_bytes))
            for name, member in _named(members):
                _copy(zipped, member, tarfile.TarInfo(name), made)
    except InputError:
        raise
    except UnicodeDecodeError:
        raise InputError(Message("files.zip_name_encoding")) from None
    except _ZIP_DAMAGE as error:
        raise InputError(Message("files.not_a_zip", error=message_of(error))) from None


def _named(members: list[zipfile.ZipInfo]) -> list[tuple[str, zipfile.ZipInfo]]:
    """Less the one top folder in which Finder, Explorer and GitHub wrap a project."""
    named = []
    for member in members:
        name = archive.safe_relative_path(member.filename.replace("\\", "/"))
        if name and not any(map(is_clutter, name.split("/"))):
            named.append((name, member))
    tops = {name.partition("/")[0] for name, _ in named}
    if len(tops) > 1 or any(name in tops and not _is_folder(member) for name, member in named):
        return named
    return [(name.partition("/")[2], member) for name, member in named if "/" in name]


def _is_folder(member: zipfile.ZipInfo) -> bool:
    return member.filename.endswith(("/", "\\"))  # PowerShell writes backslashes.


def _copy(
    zipped: zipfile.ZipFile, member: zipfile.ZipInfo, entry: tarfile.TarInfo, made: tarfile.TarFile
) -> None:
    # Stored and deflated are the methods that zipfile unpacks in pieces of a bounded size.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(Message("files.zip_compression"))
    mode = member.external_attr >> 16
    with zipped.open(member) as content:
        if _is_folder(member):
            entry.type = tarfile.DIRTYPE
        elif stat.S_ISLNK(mode):
            entry.type, entry.linkname = tarfile.SYMTYPE, content.read(_LONGEST_LINK_BYTES).decode()
        else:
            # Windows has no execute bits to give.
            entry.size, entry.mode = member.file_size, stat.S_IMODE(mode) or 0o755
        made.addfile(entry, content)
