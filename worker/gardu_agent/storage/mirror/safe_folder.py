"""A folder that a job may be changing. No link in it is ever followed, whenever it was made."""

import ctypes
import errno
import fcntl
import os
import signal
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import psutil

from gardu.models import Entry

User = tuple[int, int] | None
ABSENT = errno.ENOENT, errno.ENOTDIR, errno.ELOOP
QUIET_SECONDS = 2  # Where the kernel cannot say, a file that is unchanged for this long is closed.
_LOCAL_TYPES = "ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay"
AS_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # A pipe in its place makes nobody wait.
_AS_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_RENAME_EXCHANGE, _AT_FDCWD = 2, -100
_libc = ctypes.CDLL(None, use_errno=True)


class SafeFolder:
    def __init__(self, root: Path, owner: User = None, *, trusts_mtime: bool = False) -> None:
        """`owner` gets what is made in it."""
        self.root, self.owner, self._trusts_mtime = root, owner, trusts_mtime
        self.has_guessed = False  # That a file is being written, by its time alone.

    @cached_property
    def is_local(self) -> bool:
        """Whether this machine's kernel knows of every process that writes to it."""
        root = self.root.resolve()
        mounts = [m for m in psutil.disk_partitions(all=True) if root.is_relative_to(m.mountpoint)]
        return max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype in _LOCAL_TYPES

    def signature(self, status: os.stat_result) -> str:
        """What any change alters."""
        if stat.S_ISDIR(status.st_mode):
            return f"{status.st_mode}:{status.st_mtime_ns}"
        # The cache's files have other names, and each new one changes the time of the inode.
        ctime_ns = 0 if self._trusts_mtime or status.st_nlink > 1 else status.st_ctime_ns
        return f"{status.st_mode}:{status.st_mtime_ns}:{status.st_size}:{status.st_ino}:{ctime_ns}"

    def _open_folder(self, path: str) -> int:
        try:
            descriptor = os.open(self.root, _AS_FOLDER)
        except OSError as error:  # Not as a missing file, or all the files would count as deleted.
            raise OSError(errno.ESTALE, error.strerror) from None
        for name in path.split("/") if path else ():
            try:
                inner = os.open(name, _AS_FOLDER, dir_fd=descriptor)
            finally:
                os.close(descriptor)
            descriptor = inner
        return descriptor

    @contextmanager
    def opened(self, folder: str) -> Iterator[int]:
        descriptor = self._open_folder(folder)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    @contextmanager
    def parent_of(self, path: str) -> Iterator[tuple[int, str]]:
        """Its open folder, and its own name."""
        folder, _, name = path.rpartition("/")
        with self.opened(folder) as descriptor:
            yield descriptor, name

    def status(self, path: str) -> os.stat_result | None:
        """None only if it is surely not there."""
        folder, _, name = path.rpartition("/")
        try:
            descriptor = self._open_folder(folder)
            try:
                return os.stat(name, dir_fd=descriptor, follow_symlinks=False)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno in ABSENT:
                return None
            raise

    def open(self, path: str) -> int:
        """To read."""
        with self.parent_of(path) as (folder, name):
            return os.open(name, AS_FILE, dir_fd=folder)

    def read_link(self, path: str) -> str:
        with self.parent_of(path) as (folder, name):
            return os.readlink(name, dir_fd=folder)

    def is_being_written(self, descriptor: int) -> bool:
        if (is_open := self.has_writer(descriptor)) is None:
            is_open = abs(time.time() - os.fstat(descriptor).st_ctime) < QUIET_SECONDS
            self.has_guessed |= is_open
        return is_open

    def has_writer(self, descriptor: int) -> bool | None:
        """None if the kernel cannot say. It refuses a read lease on a file open for writing."""
        if not self.is_local:
            return None
        status = os.fstat(descriptor)
        # A writer that comes during the lease causes this signal, which does nothing by default.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        _libc.setfsuid(status.st_uid)  # For this thread only. In a pod, root may not take leases.
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except BlockingIOError:
            return True
        except OSError:  # Another user's file, or a kernel with leases turned off.
            return None
        finally:
            _libc.setfsuid(os.geteuid())
        return False

    def swap(self, path: str, draft: str) -> None:
        """Put the draft there, and leave what was there as the draft. Nothing is overwritten."""
        with self.parent_of(path) as (folder, name):
            names = _AT_FDCWD, os.fsencode(draft), folder, os.fsencode(name)
            if _libc.renameat2(*names, _RENAME_EXCHANGE) == 0:
                return
            if (number := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS):
                raise OSError(number, os.strerror(number))
            # NFS cannot exchange, so the path is missing for a moment.
            os.rename(draft, f"{draft}.new")
            os.rename(name, draft, src_dir_fd=folder)
            with suppress(FileExistsError):
                self.add(path, f"{draft}.new")

    def add(self, path: str, draft: str) -> None:
        """Raise `FileExistsError` if the job has made that path first."""
        with self.parent_of(path) as (folder, name):
            os.link(draft, name, dst_dir_fd=folder, follow_symlinks=False)
        os.unlink(draft)


def apply_attributes(place: int | str | Path, entry: Entry, owner: User) -> None:
    """`place` is a descriptor, or a path that no job can reach."""
    times_ns = time.time_ns(), entry.modified_ns
    if entry.kind == "link":
        if owner:
            os.chown(place, *owner, follow_symlinks=False)
        os.utime(place, ns=times_ns, follow_symlinks=False)
        return
    os.chmod(place, usable_mode(entry))
    os.utime(place, ns=times_ns)
    if owner:
        os.chown(place, *owner)


def usable_mode(entry: Entry) -> int:
    """An agent that is not root must still be able to read a file, and to fill a folder."""
    needed = stat.S_IRWXU if entry.kind == "folder" else stat.S_IRUSR
    return entry.mode & 0o777 | (needed if os.geteuid() else 0)
