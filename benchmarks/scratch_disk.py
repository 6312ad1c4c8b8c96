"""What a scratch disk adds to a start, and its speed against the plain disk under it. Needs root.

The two take turns on the temporary folder's disk. Each write ends in a flush, and each read starts
with nothing cached.
"""

import os
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from gardu_agent.limits.scratch import ScratchDisks
from gardu_agent.storage import disk_image
from gardu_agent.storage.workspace import Workspace

STARTS, ROUNDS = 9, 5
FILE_MIB, SMALL_FILES = 256, 3000
TARGET_MS = 75
BLOCK = os.urandom(2**20)


def seconds(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def added_ms(folder, size_bytes, has_spare):
    disks, workspace = ScratchDisks(folder, size_bytes, 1), Workspace(folder / "attempt")
    times = {None: [], partial(disks.create, gpus=1): []}
    for _ in range(STARTS):
        for make_disk, taken in times.items():
            if has_spare:
                disks.make_spares()
            try:
                taken.append(seconds(workspace.create, make_disk))
            finally:
                workspace.remove()
    plain, with_disk = map(statistics.median, times.values())
    return (with_disk - plain) * 1000


def write_large(folder):
    with (folder / "large").open("wb", buffering=0) as file:
        for _ in range(FILE_MIB):
            file.write(BLOCK)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_large(folder):
    with (folder / "large").open("rb", buffering=0) as file:
        while file.read(len(BLOCK)):
            pass


def write_small(folder):
    for number in range(SMALL_FILES):
        (folder / str(number)).write_bytes(BLOCK[:4096])
    disk_image.flush(folder)


def compare_speeds(folder):
    disks, workspace = ScratchDisks(folder, 20 * 2**30, 1), Workspace(folder / "attempt")
    works = {
        write_large: (FILE_MIB, "MiB/s"),
        read_large: (FILE_MIB, "MiB/s"),
        write_small: (SMALL_FILES, "files/s"),
    }
    times = {(work, side): [] for work in works for side in ("plain", "scratch")}
    for _ in range(ROUNDS):
        (folder / "plain").mkdir()
        try:
            workspace.create(partial(disks.create, gpus=1))
            for (work, side), taken in times.items():
                disk_image.flush(folder)
                taken.append(seconds(work, folder / "plain" if side == "plain" else workspace.work))
        finally:
            workspace.remove()
            shutil.rmtree(folder / "plain")
    for work, (amount, unit) in works.items():
        plain, scratch = (amount / statistics.median(times[work, s]) for s in ("plain", "scratch"))
        print(f"{work.__name__}: {scratch:,.0f} against {plain:,.0f} {unit}, {scratch / plain:.0%}")


def main():
    with tempfile.TemporaryDirectory() as name:
        for gib in (100, 4096):
            ahead, unready = (added_ms(Path(name), gib * 2**30, spare) for spare in (True, False))
            verdict = "met" if ahead <= TARGET_MS else "MISSED"
            print(f"{gib} GiB: {ahead:.0f} ms more ({verdict}), {unready:.0f} ms with no spare")
        compare_speeds(Path(name))


if __name__ == "__main__":
    main()
