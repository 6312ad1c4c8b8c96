"""Keeps the node's disk in order: spare scratch disks, the caches' room, and unused images."""

import asyncio
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import structlog

from gardu.protocol.agent import Phase
from gardu_agent.attempts.attempt import Attempt
from gardu_agent.health.self_test import LEAST_FREE_BYTES
from gardu_agent.limits.scratch import ScratchDisks
from gardu_agent.node import Node
from gardu_agent.storage.scratch_disk import ScratchDisk

log = structlog.get_logger()

_SPARE_SECONDS = 0.25
_ROOM_SECONDS = 5
_COLLECT_SECONDS = 60


async def keep_spare_disks(scratch: ScratchDisks) -> None:
    while True:
        if scratch.missing_spares:
            await _try(scratch.make_spares)
        await asyncio.sleep(_SPARE_SECONDS)


async def keep_room(node: Node, attempts: Mapping[str, Attempt]) -> None:
    collect_at = 0.0
    while True:
        await asyncio.sleep(_ROOM_SECONDS)
        disks = [one.workspace.disk for one in attempts.values() if one.phase < Phase.EXITED]
        await _try(_free_up_caches, node, disks)
        if time.monotonic() >= collect_at:
            images = {attempt.image for attempt in attempts.values() if attempt.image}
            await _try(_collect, node, disks, images)
            collect_at = time.monotonic() + _COLLECT_SECONDS


def _free_up_caches(node: Node, disks: Sequence[ScratchDisk]) -> None:
    """What no job is using gives way to what the running jobs may still write."""
    for cache in (node.packages, node.cache):
        wanted_bytes = _shortfall_bytes(node, disks)
        is_on_disk = cache.root.exists() and cache.root.stat().st_dev == node.data_dir.stat().st_dev
        if is_on_disk and wanted_bytes > 0:
            cache.free_up(wanted_bytes)


def _collect(node: Node, disks: Sequence[ScratchDisk], images_in_use: set[str]) -> None:
    node.packages.make_room()
    node.runtime.collect_images(images_in_use, is_disk_short=_shortfall_bytes(node, disks) > 0)


def _shortfall_bytes(node: Node, disks: Sequence[ScratchDisk]) -> int:
    needed_bytes = LEAST_FREE_BYTES
    for disk in disks:
        with suppress(FileNotFoundError):
            needed_bytes += disk.limit_bytes - disk.allocated_bytes
    return needed_bytes - shutil.disk_usage(node.data_dir).free


async def _try(work: Callable[..., None], *arguments: object) -> None:
    try:
        await asyncio.to_thread(work, *arguments)
    except Exception as error:  # Or an engine's odd answer would end the agent.
        log.warning("the disk could not be put in order", error=repr(error))
