"""Gives each attempt a scratch disk of its own, as large as its GPUs' share of the node's."""

import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gardu.errors import InputError
from gardu.messages import Message, lines
from gardu.protocol.agent import Failure, MissingProtection, Protection
from gardu.units import format_bytes
from gardu_agent.errors import AttemptError
from gardu_agent.storage import disk_image, file_tree
from gardu_agent.storage.cache import Cache
from gardu_agent.storage.scratch_disk import ScratchDisk

_USABLE_FRACTION = 0.9  # The rest is for packages, logs and undelivered files.
_LEAST_BYTES = 32 * 2**20
_MOST_BYTES = 15 * 2**40  # The image is one file, and ext4 has none of 16 TiB.
_DISK_FULL = "disk_full"
_MAY_HIDE_A_FULL_DISK = (
    _DISK_FULL,
    "job_failed",
    "requirements_failed",
    "setup_failed",
    "prepare_failed",
)


class ScratchDisks:
    """A large one is slow to format and to load, so one of each size in use is kept ready."""

    def __init__(self, data_dir: Path, total_bytes: int, gpus: int) -> None:
        self.total_bytes, self._gpus = total_bytes, gpus
        self._folder = data_dir / "spare-disks"
        self.missing_spares = {self.limit_bytes(1), self.limit_bytes(gpus)}
        self._spares: dict[int, tuple[Path, int]] = {}  # By size, each with its descriptor.
        disk_image.unmount_below(self._folder)
        file_tree.remove(self._folder)
        self._folder.mkdir(mode=0o700)

    def limit_bytes(self, gpus: float) -> int:
        share_bytes = int(self.total_bytes * gpus) // self._gpus // 2**20 * 2**20
        return min(max(share_bytes, _LEAST_BYTES), _MOST_BYTES)

    def create(self, disk: ScratchDisk, gpus: float) -> None:
        size_bytes = self.limit_bytes(gpus)
        with ExitStack() as held:
            if spare := self._spares.pop(size_bytes, None):
                image, descriptor = spare
                held.callback(os.close, descriptor)
                image.rename(disk.image)
            else:
                disk_image.make(disk.image, size_bytes)
            disk.mount()
        if gpus == int(gpus):  # Jobs with no GPU come in too many sizes to keep one of each.
            self.missing_spares.add(size_bytes)

    def make_spares(self) -> None:
        while self.missing_spares:
            size_bytes, image = self.missing_spares.pop(), self._folder / secrets.token_hex(8)
            if size_bytes in self._spares:
                continue
            try:
                disk_image.make(image, size_bytes)
                self._spares[size_bytes] = image, disk_image.hold_open(image, self._folder)
            except OSError:
                image.unlink(missing_ok=True)
                raise


def total_bytes(data_dir: Path, cache: Cache, chosen_gb: float | None, share: float = 1) -> int:
    """What all of the node's scratch disks may hold together."""
    disk = shutil.disk_usage(data_dir)
    if chosen_gb is not None:
        if not 0 < chosen_gb * 10**9 <= disk.total:
            size = format_bytes(disk.total)
            raise InputError(f"--scratch-gb: must be over 0, and fit the {size} of {data_dir}")
        return round(chosen_gb * 10**9)
    # What jobs and the cache hold now is room too, or each restart would give another answer.
    room_bytes = disk.free
    for root in data_dir.glob("attempts/*"):
        with suppress(FileNotFoundError):
            room_bytes += ScratchDisk(root).allocated_bytes
    cache_bytes = 0
    if cache.root.stat().st_dev == data_dir.stat().st_dev:
        room_bytes += cache.size_bytes()
        cache_bytes = min(cache.limit_bytes, room_bytes // 2)
    return round((room_bytes * _USABLE_FRACTION - cache_bytes) * share)


def find_missing(data_dir: Path) -> list[MissingProtection]:
    """Make a small disk with an overlay on it, in that folder or the nearest that exists."""
    if os.geteuid() != 0:
        return _missing(Message("agent.scratch_needs_root"), Message("agent.run_as_root"))
    parent = file_tree.nearest_existing(data_dir)
    try:
        with tempfile.TemporaryDirectory(prefix="scratch-probe-", dir=parent) as name:
            folder = Path(name).resolve()
            disk = ScratchDisk(folder)
            (folder / "lower").mkdir()
            try:
                disk_image.make(disk.image, _LEAST_BYTES)
                disk.mount()
                disk.add_overlay("probe", folder / "lower")
            finally:
                disk.unmount()
    except OSError as error:
        reason = Message("agent.scratch_not_made", cause=error.strerror or str(error))
        return _missing(reason, Message("agent.scratch_needs_loop_devices"))
    return []


def remove_probes(data_dir: Path) -> None:
    """Of an agent that was killed as it started."""
    for folder in data_dir.glob("scratch-probe-*"):
        disk_image.unmount_below(folder)
        file_tree.remove(folder)


def limit_reached(disk: ScratchDisk) -> Failure:
    message = Message("agent.scratch_is_full", limit=disk.limit_bytes, files=disk.most_files)
    return Failure(code=_DISK_FULL, message=message)


@contextmanager
def writing_to(disk: ScratchDisk) -> Iterator[None]:
    """If the job's own files do not fit, no node is to blame. The disk need not look full after."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENOSPC and disk.exists():
            raise AttemptError(_DISK_FULL, limit_reached(disk).message) from None
        raise


def explain(disk: ScratchDisk, failure: Failure) -> Failure:
    """The failure, with the limit if that is its cause."""
    if failure.code not in _MAY_HIDE_A_FULL_DISK or not os.path.ismount(disk.folder):
        return failure
    full = limit_reached(disk)
    if failure.message == full.message:
        return failure
    # A program may have deleted what it could not finish, and then only its words are left.
    says_so = failure.code == _DISK_FULL or "No space left on device" in str(failure.message)
    if disk.is_full():
        message = lines(full.message, failure.message)
    elif says_so and not failure.platform_fault:
        limit = Message("agent.scratch_limit", limit=disk.limit_bytes, files=disk.most_files)
        message = lines(failure.message, limit)
    else:
        return failure
    changes = {"code": _DISK_FULL, "platform_fault": False, "is_secondary": False}
    return failure.model_copy(update=changes | {"message": message})


def _missing(reason: Message, fix: Message) -> list[MissingProtection]:
    return [MissingProtection(protection=Protection.SCRATCH, reason=reason, fix=fix)]
