"""Moves what a job has added through an overlay into the cached folder below it.

Other jobs may be writing in that folder, so it is reached by descriptors, and no link is followed.
"""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gardu_agent.storage import disk_image, file_tree

# What Hugging Face and torch.hub call a file until it is whole, and what Triton calls a folder.
_DRAFT_SUFFIXES, _DRAFT_PREFIX = (".incomplete", ".partial"), "tmp.pid_"
_BLOCK_BYTES = 2**20


def is_draft(entry: os.DirEntry[str]) -> bool:
    name = entry.name
    if name.endswith(".so") and "/inductor/" in entry.path:
        # Inductor links in place, and the linker makes the file executable only once it is whole.
        return not entry.stat(follow_symlinks=False).st_mode & stat.S_IXUSR
    return name.endswith(_DRAFT_SUFFIXES) or name.startswith(_DRAFT_PREFIX)


def has_files(folder: Path) -> bool:
    return any(not entry.is_dir(follow_symlinks=False) for entry in file_tree.walk(folder))


def prune(upper: Path) -> list[Path]:
    """Leave only whole files, links and folders. Return what the job has deleted from below."""
    deleted = []
    for entry in file_tree.walk(upper):
        path, status = Path(entry), entry.stat(follow_symlinks=False)
        if stat.S_ISCHR(status.st_mode):  # An overlay's mark of a deletion.
            deleted.append(path.relative_to(upper))
        if stat.S_ISDIR(status.st_mode):
            if is_draft(entry) or _was_renamed(path):
                file_tree.remove(path)
        elif is_draft(entry) or not (entry.is_symlink() or stat.S_ISREG(status.st_mode)):
            path.unlink()
    return deleted


def _was_renamed(folder: Path) -> bool:
    """Its other files are then still below, under the old name."""
    with suppress(OSError):
        return bool(os.getxattr(folder, "trusted.overlay.redirect", follow_symlinks=False))
    return False


def delete(files: Path, path: Path) -> None:
    with suppress(FileNotFoundError, NotADirectoryError), opened(files, *path.parts[:-1]) as parent:
        _remove(path.name, parent)


def add(upper: Path, files: Path, draft: Path) -> None:
    """By way of `draft`, which is beside `files`. So a new file or folder appears whole."""
    try:
        file_tree.remove(draft)
        if not file_tree.copy(upper, draft):
            raise OSError(errno.EIO, "the files could not be copied")
        disk_image.flush(draft)  # Or a power cut could leave an empty file under a checksum's name.
        with opened(draft) as source, opened(files) as target:
            _merge(source, target)
    finally:
        file_tree.remove(draft)


def _merge(source: int, target: int) -> None:
    for name in sorted(os.listdir(source)):  # So the hub's `blobs` come before its `snapshots`.
        new = os.lstat(name, dir_fd=source)
        try:
            old = os.lstat(name, dir_fd=target)
        except FileNotFoundError:
            os.rename(name, name, src_dir_fd=source, dst_dir_fd=target)
            continue
        if stat.S_ISDIR(new.st_mode) and stat.S_ISDIR(old.st_mode):
            with _child(name, source) as inner_source, _child(name, target) as inner_target:
                _merge(inner_source, inner_target)
        elif _is_same_large_file(name, new, old, source, target):
            # Over NFS, replacing it would fail a job that is reading it on another node.
            times = new.st_atime_ns, new.st_mtime_ns
            os.utime(name, ns=times, dir_fd=target, follow_symlinks=False)
        else:
            if stat.S_ISDIR(new.st_mode) or stat.S_ISDIR(old.st_mode):
                _remove(name, target)
            os.rename(name, name, src_dir_fd=source, dst_dir_fd=target)


def _is_same_large_file(
    name: str, new: os.stat_result, old: os.stat_result, source: int, target: int
) -> bool:
    are_files = stat.S_ISREG(new.st_mode) and stat.S_ISREG(old.st_mode)
    if not (are_files and new.st_size == old.st_size >= _BLOCK_BYTES):
        return False
    with _child(name, source, os.O_NONBLOCK) as one, _child(name, target, os.O_NONBLOCK) as other:
        return all(
            os.pread(one, _BLOCK_BYTES, offset) == os.pread(other, _BLOCK_BYTES, offset)
            for offset in range(0, new.st_size, _BLOCK_BYTES)
        )


def _remove(name: str, parent: int) -> None:
    if stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
        shutil.rmtree(name, dir_fd=parent)
    else:
        os.unlink(name, dir_fd=parent)


@contextmanager
def opened(root: Path, *names: str) -> Iterator[int]:
    """A folder below `root`. A link on the way raises `NotADirectoryError`."""
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    descriptor = os.open(root, flags)
    try:
        for name in names:
            parent, descriptor = descriptor, os.open(name, flags, dir_fd=descriptor)
            os.close(parent)
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _child(name: str, parent: int, flags: int = os.O_DIRECTORY) -> Iterator[int]:
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | flags, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def make_folders(root: Path, path: Path, user: tuple[int, int] | None) -> None:
    """For the job's user, as `make_own` does, but below a folder that jobs can write."""
    for depth, name in enumerate(path.parts):
        with opened(root, *path.parts[:depth]) as parent, suppress(FileExistsError):
            os.mkdir(name, dir_fd=parent)
            with _child(name, parent) as made:
                try:
                    if user:
                        os.fchown(made, *user)
                except PermissionError:
                    os.fchmod(made, 0o777)
