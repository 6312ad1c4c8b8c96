"""Looks after cached folders while jobs use them: their leases, their size and their bound."""

import asyncio
import os
import time
from collections.abc import Mapping
from contextlib import suppress

from gardu.messages import Message
from gardu.protocol.agent import Failure, Phase
from gardu_agent.attempts.attempt import Attempt
from gardu_agent.caches import keeping, lending
from gardu_agent.node import Node
from gardu_agent.storage.folder_cache import CachedFolder

_PERIOD_SECONDS = 0.5
_RENEW_SECONDS = 60
_REST_FACTOR = 20  # So measuring takes a twentieth of a core at most, however many the files.


async def keep_leases(node: Node, attempts: Mapping[str, Attempt]) -> None:
    while True:
        with suppress(OSError):
            await asyncio.to_thread(_renew_and_collect, node, list(attempts.values()))
        await asyncio.sleep(_RENEW_SECONDS)


def _renew_and_collect(node: Node, attempts: list[Attempt]) -> None:
    for attempt in attempts:
        for lease in keeping.leases_of(attempt.workspace).values():
            with suppress(OSError):
                os.utime(lease)
    node.cache.folders.remove_stale()
    if node.warm_cache is not node.cache:
        node.warm_cache.folders.remove_stale()
        if (wanted_bytes := keeping.shortfall_bytes(node, node.warm_cache)) > 0:
            node.warm_cache.free_up(wanted_bytes)


async def watch_growth(node: Node, attempts: Mapping[str, Attempt]) -> None:
    """Of the folders that a job, or a recipe's preparation, writes with no overlay between."""
    due_at: dict[CachedFolder, float] = {}
    while True:
        await asyncio.sleep(_PERIOD_SECONDS)
        writers: dict[CachedFolder, list[Attempt]] = {}
        for attempt in attempts.values():
            if attempt.phase < Phase.EXITED:
                for folder in keeping.written_directly(attempt.workspace):
                    writers.setdefault(folder, []).append(attempt)
        due_at = {folder: due_at.get(folder, 0) for folder in writers}
        for folder, its_writers in writers.items():
            began = time.monotonic()
            if began < due_at[folder]:
                continue
            with suppress(OSError):
                size_bytes = await asyncio.to_thread(keeping.measure, node, folder)
                for attempt in its_writers:
                    _stop_if_over(node, attempt, folder, size_bytes)
            due_at[folder] = began + (time.monotonic() - began) * _REST_FACTOR


def _stop_if_over(node: Node, attempt: Attempt, folder: CachedFolder, size_bytes: int) -> None:
    if not node.runtime.is_isolated:  # Its jobs may write anywhere.
        return
    disk, cache_bytes = attempt.workspace.disk, keeping.cache_of(node, folder).limit_bytes
    # A folder that was nearly full when the job came must still take one whole download.
    limit_bytes = 2 * cache_bytes
    message = Message("agent.cache_over_limit", limit=limit_bytes)
    if folder.root.name.startswith(lending.MODEL):
        if not disk.exists():
            return
        limit_bytes = max(cache_bytes, disk.limit_bytes)
        message = Message("agent.model_over_limit", limit=limit_bytes)
    if size_bytes > limit_bytes:
        attempt.stop(0, Failure(code="disk_full", message=message, retriable=False))
