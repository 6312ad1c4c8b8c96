"""Watches the node's disk and memory, and finds the attempt that is using them up.

An attempt with a scratch disk cannot write past its limit. This ends one that has reached it, and
bounds the little that it can write elsewhere on the node.
"""

import asyncio
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from gardu.protocol.agent import Phase
from gardu_agent.attempts.attempt import Attempt
from gardu_agent.attempts.failures import diagnosis
from gardu_agent.caches import keeping
from gardu_agent.limits import scratch
from gardu_agent.node import Node
from gardu_agent.storage import file_tree

_PERIOD_SECONDS = 0.5
_FULL_DISK_BYTES = 256 * 1024
_BLAMELESS_DISK_FRACTION = 0.01
# A scratch disk loses writes once the disk under it is full, so its job is stopped before that.
_MARGIN_FRACTION, _MOST_MARGIN_BYTES = 0.01, 2**30
_LOW_MEMORY_FRACTION = 0.03


async def watch(node: Node, attempts: Mapping[str, Attempt]) -> None:
    while True:
        await asyncio.sleep(_PERIOD_SECONDS)
        active = [attempt for attempt in attempts.values() if attempt.phase < Phase.EXITED]
        ended = [attempt for attempt in attempts.values() if attempt.phase >= Phase.EXITED]
        for attempt in active:
            with suppress(OSError):
                _check_limit(attempt)
        if active:
            with suppress(OSError):
                _mark_memory_hog(active)
                await _check_disk(node, node.data_dir, active, ended)
                if node.cache.root.stat().st_dev != node.data_dir.stat().st_dev:
                    users = [attempt for attempt in active if _writes_to_cache(node, attempt)]
                    await _check_disk(node, node.cache.root, users, ended)


def is_crowded_by_deliveries(node: Node, attempts: Collection[Attempt]) -> bool:
    """Whether the files of ended attempts take room that the next job's scratch disk may need."""
    if node.scratch is None:
        return False
    ended_bytes = sum(_scratch_bytes(one) for one in attempts if one.phase >= Phase.EXITED)
    if ended_bytes <= node.scratch.total_bytes * _BLAMELESS_DISK_FRACTION:
        return False
    active_bytes = sum(_scratch_bytes(one) for one in attempts if one.phase < Phase.EXITED)
    return shutil.disk_usage(node.data_dir).free < node.scratch.total_bytes - active_bytes


def _check_limit(attempt: Attempt) -> None:
    disk = attempt.workspace.disk
    if attempt.phase == Phase.RUNNING and disk.exists() and disk.is_full():
        attempt.stop(0, scratch.limit_reached(disk))


def _writes_to_cache(node: Node, attempt: Attempt) -> bool:
    folders = keeping.written_directly(attempt.workspace)
    has_folder = any(keeping.cache_of(node, folder) is node.cache for folder in folders)
    return has_folder or attempt.workspace.view_link.is_symlink()


def _mark_memory_hog(attempts: list[Attempt]) -> None:
    memory = psutil.virtual_memory()
    is_short = memory.available < memory.total * _LOW_MEMORY_FRACTION
    for attempt in attempts:
        used_bytes = sum(map(_resident_bytes, attempt.processes())) if is_short else 0
        attempt.hogs_memory = used_bytes > memory.total / 2


def _resident_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0


async def _check_disk(
    node: Node, folder: Path, attempts: list[Attempt], ended: list[Attempt]
) -> None:
    disk, device = shutil.disk_usage(folder), folder.stat().st_dev
    least_bytes = _FULL_DISK_BYTES
    if node.scratch and folder == node.data_dir:
        least_bytes = max(least_bytes, min(int(disk.total * _MARGIN_FRACTION), _MOST_MARGIN_BYTES))
    if disk.free >= least_bytes or not attempts:
        return
    sizes = {one: await asyncio.to_thread(_written_bytes, node, one, device) for one in attempts}
    largest = max(sizes, key=sizes.__getitem__)
    kept_bytes = await asyncio.to_thread(node.undelivered.size_bytes, device)
    for one in ended:  # Their GPUs may have gone to these jobs, while their files are still here.
        kept_bytes += await asyncio.to_thread(_written_bytes, node, one, device)
        kept_bytes += _scratch_bytes(one) if folder == node.data_dir else 0
    is_to_blame = sizes[largest] >= max(disk.total * _BLAMELESS_DISK_FRACTION, kept_bytes)
    if node.scratch and not is_to_blame:  # All are within their limits. This frees the most.
        # The disk of a job with no GPU is on top of the GPUs' shares, so it gives way first.
        borrowers = [one for one in attempts if not one.assignment.devices]
        largest = max(borrowers or attempts, key=_scratch_bytes)
    for attempt in attempts:
        attempt.disk_is_full_of_others = not (is_to_blame and attempt is largest)
    largest.stop(0, diagnosis.DISK_FULL if is_to_blame else diagnosis.DISK_FULL_OF_OTHERS)


def _scratch_bytes(attempt: Attempt) -> int:
    try:
        return attempt.workspace.disk.allocated_bytes
    except FileNotFoundError:  # It has no disk, or that is being deleted.
        return 0


def _written_bytes(node: Node, attempt: Attempt, device: int) -> int:
    """Outside its scratch disk, if it has one."""
    workspace, job = attempt.workspace, attempt.assignment
    folders = [node.shared_checkpoints(job.job_id)]
    if not workspace.disk.exists():
        folders += workspace.own_folders()
    total = sum(
        file_tree.size_bytes(f) for f in folders if f.exists() and f.stat().st_dev == device
    )
    for cached in keeping.written_directly(workspace):
        if cached.files.stat().st_dev == device:
            total += file_tree.size_bytes(cached.files, workspace.cache_leases.stat().st_mtime_ns)
    if workspace.view_link.is_symlink() and workspace.view.stat().st_dev == device:
        # What was staged for it is old, and the cache's to keep within bounds.
        total += file_tree.size_bytes(
            workspace.view, since_ns=workspace.view_link.lstat().st_mtime_ns
        )
    return total
