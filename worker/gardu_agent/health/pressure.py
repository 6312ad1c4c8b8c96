"""Watches the node's disk and memory, and pins trouble on the attempt that it belongs to."""

import asyncio
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from gardu.protocol.agent import Phase
from gardu_agent.attempts.attempt import Run
from gardu_agent.attempts.failures import diagnosis
from gardu_agent.attempts.launch import shared_checkpoints
from gardu_agent.node import Node
from gardu_agent.storage import file_tree, undelivered

_PERIOD_SECONDS = 0.5
_FULL_DISK_BYTES = 256 * 1024
_BLAMELESS_DISK_FRACTION = 0.01
_LOW_MEMORY_FRACTION = 0.03


async def watch(node: Node, runs: Mapping[str, Run]) -> None:
    while True:
        await asyncio.sleep(_PERIOD_SECONDS)
        active = [run for run in runs.values() if run.phase < Phase.EXITED]
        if active:
            with suppress(OSError):
                _mark_memory_hog(active)
                await _check_disk(node, node.data_dir, active)
                if node.cache.root.stat().st_dev != node.data_dir.stat().st_dev:
                    users = [run for run in active if run.workspace.view_link.is_symlink()]
                    await _check_disk(node, node.cache.root, users)


def _mark_memory_hog(runs: list[Run]) -> None:
    memory = psutil.virtual_memory()
    is_short = memory.available < memory.total * _LOW_MEMORY_FRACTION
    for run in runs:
        run.hogs_memory = is_short and sum(map(_resident_bytes, run.processes())) > memory.total / 2


def _resident_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0


async def _check_disk(node: Node, folder: Path, runs: list[Run]) -> None:
    disk, device = shutil.disk_usage(folder), folder.stat().st_dev
    if disk.free >= _FULL_DISK_BYTES or not runs:
        return
    sizes = {run: await asyncio.to_thread(_written_bytes, node, run, device) for run in runs}
    largest = max(sizes, key=sizes.__getitem__)
    kept_bytes = await asyncio.to_thread(undelivered.size_bytes, node, device)
    is_to_blame = sizes[largest] >= max(disk.total * _BLAMELESS_DISK_FRACTION, kept_bytes)
    for run in runs:
        run.disk_is_full_of_others = not (is_to_blame and run is largest)
    largest.stop(0, diagnosis.DISK_FULL if is_to_blame else diagnosis.DISK_FULL_OF_OTHERS)


def _written_bytes(node: Node, run: Run, device: int) -> int:
    workspace, job = run.workspace, run.assignment
    folders = [*workspace.own_folders(), shared_checkpoints(node, job.job_id)]
    total = sum(
        file_tree.size_bytes(f) for f in folders if f.exists() and f.stat().st_dev == device
    )
    if workspace.view_link.is_symlink() and workspace.view.stat().st_dev == device:
        # What was staged for it is old, and the cache's to keep within bounds.
        total += file_tree.size_bytes(
            workspace.view, since_ns=workspace.view_link.lstat().st_mtime_ns
        )
    return total
