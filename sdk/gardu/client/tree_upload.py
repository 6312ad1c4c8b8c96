"""Copies a local file or folder into a volume. Only what differs is read or sent."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from operator import itemgetter
from pathlib import Path

from gardu.client.mover import Mover, Upload
from gardu.client.progress import Copied, counter
from gardu.client.transport import OnProgress
from gardu.errors import InputError
from gardu.files import chunks, tree
from gardu.files.spool import Spool
from gardu.models import Entry
from gardu.spec.fields import path_in_volume

_Found = tuple[str, str, os.stat_result]  # Its path in the volume, its local path, and its status.


def upload(
    mover: Mover,
    source: Path,
    path: str,
    copied: Copied,
    *,
    keep_links: bool,
    includes: Callable[[Path], bool] | None,
    on_progress: OnProgress | None,
) -> None:
    """Everything is checked before anything is sent."""
    found = _Walk(source, keep_links, includes, copied).everything(path)
    total_bytes = 0
    with closing(Spool[_Found]()) as changed:
        for one, stored in _paired(found, mover.entries(path=path)):
            target, _, status = one
            size_bytes = status.st_size if stat.S_ISREG(status.st_mode) else 0
            if not stat.S_ISDIR(status.st_mode):
                copied.count(target, size_bytes)
            if stored is None or stored.stamp != _stamp(status):
                chunks.check_size(path_in_volume(target), size_bytes)
                changed.append(one)
                total_bytes += size_bytes
        check = counter("checking", total_bytes, on_progress)
        mover = replace(mover, advance=counter("uploading", total_bytes, on_progress))
        mover.upload(_read(*one, check) for one in changed)


def _stamp(status: os.stat_result) -> str:
    """Size and time alone would take two files of one archive for the same."""
    return f"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}-{status.st_ctime_ns:x}"


def _paired(
    found: Iterable[_Found], stored: Iterator[Entry]
) -> Iterator[tuple[_Found, Entry | None]]:
    """Both come in the order of their paths."""
    entry = next(stored, None)
    for one in found:
        while entry and entry.path < one[0]:
            entry = next(stored, None)
        yield one, entry if entry and entry.path == one[0] else None


def _read(path: str, local: str, status: os.stat_result, advance: Callable[[int], None]) -> Upload:
    target = os.readlink(local) if stat.S_ISLNK(status.st_mode) else None
    entry = tree.entry_of(path, status, target)._replace(stamp=_stamp(status))
    if entry.kind != "file":
        return Upload(entry)
    with open(local, "rb") as file:
        source: Path | bytes
        if status.st_size <= chunks.SMALL_BYTES:
            source = file.read(status.st_size)
            size_bytes, checksums = len(source), chunks.checksums_of_small(source)
            advance(size_bytes)
        else:
            source, size_bytes = Path(local), status.st_size
            checksums = chunks.checksums_of(file, size_bytes, advance)
    return Upload(entry._replace(size_bytes=size_bytes, chunks=checksums), source)


class _Walk:
    """A link that leaves the folder is followed, since it would be broken in a job.

    A snapshot in a Hugging Face cache, for one, is made of such links.
    """

    def __init__(
        self,
        source: Path,
        keep_links: bool,
        includes: Callable[[Path], bool] | None,
        copied: Copied,
    ) -> None:
        self._includes = includes
        self._source, self._keep_links, self._copied = str(source), keep_links, copied

    def everything(self, path: str) -> Iterator[_Found]:
        status = os.stat(self._source)
        if path:
            yield path, self._source, status
        if stat.S_ISDIR(status.st_mode):
            yield from self._below(self._source, path, "", (os.path.realpath(self._source),))

    def _below(self, folder: str, path: str, inner: str, tops: tuple[str, ...]) -> Iterator[_Found]:
        """`inner` is the folder's path below the last of `tops`, to which links have led."""
        with os.scandir(folder) as listing:
            names = [(one.name, _may_be_folder(one)) for one in listing]
        if self._includes:
            names = [pair for pair in names if self._includes(Path(folder, pair[0]))]
        # What a folder holds is sorted as "name/", which may come long after the folder itself.
        steps = [(name, name) for name, _ in names]
        steps += [(f"{name}/", name) for name, may_be_folder in names if may_be_folder]
        prefix, local_prefix = f"{path}/" if path else "", os.path.join(folder, "")
        for key, name in sorted(steps, key=itemgetter(0)):
            local = local_prefix + name
            status, is_followed = os.lstat(local), False
            if stat.S_ISLNK(status.st_mode) and self._is_followed(local, tree.join(inner, name)):
                status, is_followed = os.stat(local), True
            if key == name:
                self._copied.followed_links += is_followed
                if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                    raise InputError(f"{local} is a special file; move it away")
                yield prefix + name, local, status
            elif is_followed:
                yield from self._below(local, prefix + name, "", _with_new_top(tops, local))
            elif stat.S_ISDIR(status.st_mode):
                yield from self._below(local, prefix + name, tree.join(inner, name), tops)

    def _is_followed(self, link: str, inner: str) -> bool:
        is_inside = tree.link_destination(inner, os.readlink(link)) is not None
        return not (is_inside or self._keep_links) and os.path.exists(link)


def _may_be_folder(entry: os.DirEntry[str]) -> bool:
    """`is_dir` raises for a link that loops, or that leads to where this user may not look."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _with_new_top(tops: tuple[str, ...], link: str) -> tuple[str, ...]:
    top = os.path.realpath(link)
    if any(Path(earlier).is_relative_to(top) for earlier in tops):
        raise InputError(f"{link} is a link to a folder that holds it; use --keep-links")
    return (*tops, top)
