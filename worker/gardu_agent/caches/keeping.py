"""Keeps what an attempt has added to its cached folders, and holds the cache to its bound."""

import asyncio
import shutil
from contextlib import suppress
from pathlib import Path

from gardu_agent.caches import lending
from gardu_agent.context import AttemptContext
from gardu_agent.node import Node
from gardu_agent.storage import file_tree, folder_changes
from gardu_agent.storage.cache import Cache
from gardu_agent.storage.folder_cache import CachedFolder
from gardu_agent.storage.workspace import Workspace

_LEAST_FREE_FRACTION = 0.05  # Of a shared mount, which checkpoints and volumes need more.
# How long a job's end waits for each. After that, the work goes on by itself.
_COPYING_SECONDS, _MEASURING_SECONDS = 20, 1


def leases_of(workspace: Workspace) -> dict[str, Path]:
    """By the kind of folder."""
    leases = {}
    for kind in file_tree.names_in(workspace.cache_leases):
        with suppress(FileNotFoundError):
            leases[kind] = (workspace.cache_leases / kind).readlink()
    return leases


def written_directly(workspace: Workspace) -> list[CachedFolder]:
    """The attempt's folders that its scratch disk does not bound."""
    return [
        CachedFolder.of_lease(lease)
        for kind, lease in leases_of(workspace).items()
        if not workspace.disk.changes_of(lending.layer_name(kind)).exists()
    ]


def cache_of(node: Node, folder: CachedFolder) -> Cache:
    return node.cache if folder.root.is_relative_to(node.cache.folders.root) else node.warm_cache


async def start_keeping(context: AttemptContext) -> asyncio.Task[None]:
    """Once its processes are gone. It waits a while, so that the job after this one is warm."""
    task = asyncio.create_task(asyncio.to_thread(_keep, context))
    has_copies = context.workspace.disk.exists()
    await asyncio.wait([task], timeout=_COPYING_SECONDS if has_copies else _MEASURING_SECONDS)
    return task


def _keep(context: AttemptContext) -> None:
    """A failure costs only a cold start."""
    disk, leases = context.workspace.disk, leases_of(context.workspace)
    for kind in sorted(leases, key=lambda kind: kind == lending.DOWNLOADS):  # The slowest last.
        lease = leases[kind]
        folder, changes = CachedFolder.of_lease(lease), disk.changes_of(lending.layer_name(kind))
        try:
            if not changes.exists():
                settle(context.node, lease)
            # On a full disk, any file may have been cut short.
            elif kind != lending.MODEL and not disk.is_full():
                _keep_changes(context, kind, lease, changes)
        except (OSError, RecursionError) as error:
            cause = error.strerror if isinstance(error, OSError) else "its folders are too deep"
            context.note(f"What the job added to the {kind} cache is not kept: {cause}.")
        lending.give_back(context, kind)
        if folder.is_retired:
            folder.remove_if_unused()


def _keep_changes(context: AttemptContext, kind: str, lease: Path, changes: Path) -> None:
    folder = CachedFolder.of_lease(lease)
    deleted = folder_changes.prune(changes)
    has_additions = folder_changes.has_files(changes)
    if not (deleted or has_additions):
        return
    for path in deleted:
        folder_changes.delete(folder.files, path)
    added_bytes, cache = file_tree.size_bytes(changes), cache_of(context.node, folder)
    try:
        if not has_additions:
            return
        if folder.is_retired or not _make_room(context.node, folder, added_bytes):
            if added_bytes <= cache.limit_bytes:  # The next job starts an empty one, where it fits.
                folder.retire()
            context.note(f"What the job added to the {kind} cache is not kept: there is no room.")
            return
        folder.record_size(folder.size_bytes() + added_bytes)  # So that others count it meanwhile.
        folder_changes.add(changes, folder.files, folder.root / f"draft-{lease.name}")
    finally:
        folder.record_size(file_tree.size_bytes(folder.root))


def settle(node: Node, lease: Path) -> None:
    """After a command has written to the folder itself."""
    folder = CachedFolder.of_lease(lease)
    for entry in file_tree.walk(folder.files):
        # While another job is there, the draft may be its download.
        with suppress(FileNotFoundError):
            if folder_changes.is_draft(entry) and folder.holders() == [lease.name]:
                folder_changes.delete(folder.files, Path(entry).relative_to(folder.files))
    measure(node, folder)


def measure(node: Node, folder: CachedFolder) -> int:
    """Record its size, and make room for what it has grown by."""
    size_bytes = file_tree.size_bytes(folder.root) if folder_changes.has_files(folder.files) else 0
    before_bytes = folder.size_bytes()
    if size_bytes != before_bytes:
        folder.record_size(size_bytes)
    if size_bytes > before_bytes and not _make_room(node, folder, 0):
        folder.retire()
    return size_bytes


def _make_room(node: Node, folder: CachedFolder, added_bytes: int) -> bool:
    cache = cache_of(node, folder)
    if folder.size_bytes() + added_bytes > cache.limit_bytes:
        return False  # And nobody else's files go in vain.
    if (wanted_bytes := _excess_bytes(node, cache, added_bytes)) <= 0:
        return True
    cache.free_up(wanted_bytes)
    return _excess_bytes(node, cache, added_bytes) <= 0


def _excess_bytes(node: Node, cache: Cache, added_bytes: int) -> int:
    over_limit_bytes = cache.size_bytes() - cache.limit_bytes
    return max(over_limit_bytes, shortfall_bytes(node, cache)) + added_bytes


def shortfall_bytes(node: Node, cache: Cache) -> int:
    """How much the cache's disk lacks of the room that must stay free. Negative if it has more."""
    disk = shutil.disk_usage(cache.root)
    return (0 if cache is node.cache else round(disk.total * _LEAST_FREE_FRACTION)) - disk.free
