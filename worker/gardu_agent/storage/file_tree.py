"""Walks, reads and removes what a job has made, however deep or tangled. No link is followed."""

import ctypes
import os
import shutil
import stat
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import filterfalse
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)


def walk(
    root: Path, is_left_out: Callable[[os.DirEntry[str]], bool] = lambda entry: False
) -> Iterator[os.DirEntry[str]]:
    """Everything below it. `os.walk` recurses, and so fails on a deep tree."""
    folders = [str(root)]
    while folders:
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in filterfalse(is_left_out, entries):
                yield entry
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)


def plain_files(root: Path) -> list[str]:
    """Their paths, relative to it."""
    files = (entry for entry in walk(root) if entry.is_file(follow_symlinks=False))
    return [entry.path.removeprefix(f"{root}/") for entry in files]


def names_in(folder: Path) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []


def nearest_existing(path: Path) -> Path:
    return next(found for found in (path, *path.parents) if found.exists())


def read_from(path: Path, offset: int, size_bytes: int) -> bytes:
    """A negative offset counts from the end. Anything but a plain file reads as empty."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return b""
    try:
        status = os.fstat(descriptor)
        start = offset if offset >= 0 else max(0, status.st_size + offset)
        return os.pread(descriptor, size_bytes, start) if stat.S_ISREG(status.st_mode) else b""
    finally:
        os.close(descriptor)


def is_empty(folder: Path) -> bool:
    """False if it cannot be read, so that whoever reads it next says why."""
    try:
        return not os.listdir(folder)
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def size_bytes(root: Path, since_ns: int | None = None) -> int:
    """Of all that is below it, or of what has been written since then."""
    total_bytes = 0
    for entry in walk(root):
        with suppress(OSError):
            status = entry.stat(follow_symlinks=False)
            if since_ns is None or status.st_mtime_ns >= since_ns:
                total_bytes += status.st_blocks * 512
    return total_bytes


def remove(root: Path) -> None:
    with suppress(RecursionError):
        shutil.rmtree(root, ignore_errors=True)
    if root.is_dir() and not root.is_symlink():  # It is too deep, or parts of it are read-only.
        for command in ("chmod", "-R", "u+rwX"), ("rm", "-rf"):
            subprocess.run([*command, "--", root], env={"PATH": os.defpath}, capture_output=True)


def copy(source: Path, target: Path) -> bool:
    """With its owners, holes and hard links. Return whether it could; if not, nothing is left."""
    command = "cp", "--archive", "--no-target-directory", "--", source, target
    if subprocess.run(command, env={"PATH": os.defpath}, capture_output=True).returncode:
        remove(target)
    return target.exists()


def make_durable(place: Path) -> None:
    """Flush its whole file system, which for many small files is far quicker than each in turn."""
    descriptor = os.open(place, os.O_RDONLY)
    try:
        if _libc.syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(descriptor)


def matches(path: Sequence[str], pattern: Sequence[str]) -> bool:
    """A glob, in a time that no pattern can blow up. Both are lists of names."""
    reached = {0}  # Places in the pattern.
    for name in path:
        for place, part in enumerate(pattern):
            if place in reached and part == "**":
                reached.add(place + 1)
        parts = [(place, pattern[place]) for place in reached if place < len(pattern)]
        reached = {place for place, part in parts if part == "**"}
        reached |= {place + 1 for place, part in parts if fnmatchcase(name, part)}
    return len(pattern) in reached


def outermost(paths: Iterable[Path]) -> list[Path]:
    """Without any that lies inside an earlier one."""
    found: list[Path] = []
    for path in paths:
        if not any(map(path.is_relative_to, found)):
            found.append(path)
    return found
