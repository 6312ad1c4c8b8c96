"""An ext4 file system in a sparse file, on a loop device that goes when it is unmounted."""

import errno
import fcntl
import os
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import psutil

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_BYTES_PER_INODE = 16 * 1024
# A new sparse file reads as zeros, so nothing has to be written but the group descriptors.
# With larger flex groups (-G), each first use of one makes the kernel prepare thousands of bitmaps.
_FORMAT = (
    *("-q", "-F", "-m0", "-b4096", "-I256", f"-i{_BYTES_PER_INODE}", "-G128"),
    "-Osparse_super2,^resize_inode",
    "-Enodiscard,lazy_itable_init=1,lazy_journal_init=1,num_backup_sb=0",
)
# A file then has the same inode number as in the lower folder, and a changed one is whole in the
# upper folder. Without `redirect_dir`, no folder of the lower could be renamed.
_OVERLAY = "redirect_dir=on,index=off,metacopy=off,xino=off,nosuid,nodev"
_LOOP_SET_DIRECT_IO, _BLKRASET = 0x4C08, 0x1262
_READ_AHEAD_SECTORS = 16384
# `mount` reuses an image's loop device, but two at once could each make one, and ruin the image.
_mounting = threading.Lock()


def make(image: Path, size_bytes: int) -> None:
    image.touch(mode=0o600)
    os.truncate(image, size_bytes)
    _run("mkfs.ext4", *_FORMAT, image)


def mount(image: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    with _mounting:
        _run("mount", "-t", "ext4", "-o", "loop,nosuid,nodev,noinit_itable", image, folder)
    number = folder.stat().st_dev
    name = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve().name
    # Or every byte would be cached twice. Some file systems cannot do it, and are only slower.
    with suppress(OSError), open(f"/dev/{name}", "rb", buffering=0) as device:
        fcntl.ioctl(device, _BLKRASET, _READ_AHEAD_SECTORS)
        fcntl.ioctl(device, _LOOP_SET_DIRECT_IO, 1)


def hold_open(image: Path, parent: Path) -> int:
    """A descriptor that keeps it loaded, which makes `mount` quick, and that no mount outlives."""
    try:
        mount(image, parent / "held")
        return os.open(parent / "held", os.O_RDONLY)
    finally:
        unmount_below(parent)


def mount_overlay(layer: Path) -> None:
    """At `merged` in that folder, from its `lower`, `upper` and `work`, which may be links."""
    # By relative names, since a comma or a colon in a path would end the option.
    options = f"lowerdir=lower,upperdir=upper,workdir=work,{_OVERLAY}"
    _run("mount", "-t", "overlay", "-o", options, "gardu", layer / "merged", cwd=layer)


def unmount_below(folder: Path) -> None:
    """The last one first. What still has a file open there keeps it until it closes the file."""
    folder = folder.resolve()
    # Below a folder that is bound onto itself, each mount is listed twice, and both go at once.
    places = dict.fromkeys(found.mountpoint for found in psutil.disk_partitions(all=True))
    for place in map(Path, reversed(places)):
        if folder in place.parents:
            _run("umount", "--lazy", place)
            place.rmdir()  # Which also ends the copies of the mount that other sandboxes hold.


def flush(folder: Path) -> None:
    _run("sync", "--file-system", folder)


def trim(folder: Path) -> None:
    """Give the room of deleted files back to the node's disk, if that can punch holes."""
    flush(folder)
    with suppress(OSError):
        _run("fstrim", folder)


def _run(*argv: str | Path, cwd: Path | None = None) -> None:
    try:
        done = subprocess.run(
            argv, cwd=cwd, env={"PATH": _PATH}, capture_output=True, errors="replace"
        )
    except FileNotFoundError:
        raise OSError(errno.ENOENT, f"{argv[0]} is not installed") from None
    if done.returncode:
        raise OSError(errno.EIO, " ".join(done.stderr.split())[:300] or f"{argv[0]} failed")
