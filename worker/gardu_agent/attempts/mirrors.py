"""The mirror of each of an attempt's folders. An agent that takes over finds the same ones."""

import json
import threading
from pathlib import Path

from gardu.models import Entry
from gardu.protocol.agent import CHECKPOINTS, OUTPUTS, Attached
from gardu_agent.context import AttemptContext
from gardu_agent.storage.mirror.index import Saved
from gardu_agent.storage.mirror.mirror import Mirror
from gardu_agent.storage.mirror.safe_folder import SafeFolder
from gardu_agent.storage.outputs import OutputSelection


def route_of(context: AttemptContext, which: str) -> str:
    return f"/v1/agent/attempts/{context.assignment.attempt_id}/volumes/{which}"


def _label(context: AttemptContext) -> str:
    job = context.assignment
    return f"{job.job_id}-node-{job.node_rank}" if job.nodes > 1 else job.job_id


def _one_way(
    context: AttemptContext, which: str, folder: SafeFolder, give_up: threading.Event
) -> Mirror:
    workspace, route = context.workspace, route_of(context, which)
    index, drafts = workspace.root / f"{which}-index", workspace.files / "drafts"
    return Mirror(context.node.server, route, folder, index, give_up, _label(context), drafts)


def staged_folder(context: AttemptContext, volume: Attached) -> Path:
    """In the cache. The job gets its folder `files`, and the agent keeps drafts beside that."""
    return context.cache_view() / "staged" / volume.name


def layer_name(volume: Attached) -> str:
    return f"staged-{volume.name}"


def is_on_mount(context: AttemptContext, volume: Attached) -> bool:
    has_mount = context.node.mount is not None
    return volume.is_writable and has_mount and not _old_signatures_file(context, volume)


def of_volume(context: AttemptContext, volume: Attached, give_up: threading.Event) -> Mirror:
    node, route, label = context.node, route_of(context, volume.id), _label(context)
    if node.mount and is_on_mount(context, volume):
        return node.mount.volume(context.assignment.org_id, volume.id, route, label, give_up)
    if file := _old_signatures_file(context, volume):
        return _of_old_volume(context, volume, file, give_up)
    staged, disk = staged_folder(context, volume), context.workspace.disk
    overlay = disk.overlay(layer_name(volume))
    root = overlay if overlay.parent.exists() else staged
    return Mirror(
        node.server,
        route,
        SafeFolder(root / "files", node.runtime.job_user),
        # With the cache. If a reboot wipes that, its files must not count as deleted by the job.
        staged.with_name(f"{volume.name}.index"),
        give_up,
        label,
        drafts=root / "drafts",
        is_two_way=True,
        within=volume.path,
        reserved_bytes=disk.limit_bytes // 2 if disk.exists() else 0,
    )


def _old_signatures_file(context: AttemptContext, volume: Attached) -> Path | None:
    file = context.workspace.view_link / "volumes" / f"{volume.name}.json"
    return file.resolve() if file.exists() else None


def _of_old_volume(
    context: AttemptContext, volume: Attached, file: Path, give_up: threading.Event
) -> Mirror:
    """Of an attempt that an agent of 0.1.0 has started, and whose writes must not be lost."""
    mirror = _one_way(context, volume.id, SafeFolder(file.with_suffix("")), give_up)
    with mirror.index.transaction():
        if mirror.index.state().timeline is None:
            mirror.index.set_state(mirror.index.state()._replace(timeline=""))
            for path, (inode, size_bytes, time_ns, _) in json.loads(file.read_bytes()).items():
                now = mirror.folder.status(path)
                is_same = now and (now.st_ino, now.st_size, now.st_mtime_ns) == (
                    inode,
                    size_bytes,
                    time_ns,
                )
                signature = mirror.folder.signature(now) if now and is_same else ""
                mirror.index.record(Saved(Entry(path, "file", 0, 0, 0, None, []), signature))
    return mirror


def of_outputs(context: AttemptContext, give_up: threading.Event) -> Mirror:
    job, workspace = context.assignment, context.workspace
    folder = SafeFolder(workspace.files, context.node.runtime.job_user)
    mirror = _one_way(context, OUTPUTS, folder, give_up)
    mirror.prefix, mirror.selection = str(job.node_rank), OutputSelection(workspace, job.outputs)
    return mirror


def of_checkpoints(
    context: AttemptContext, give_up: threading.Event, folder: Path | None = None
) -> Mirror:
    """`folder` stands in for the job's own, where the nodes share no mount."""
    job, node = context.assignment, context.node
    if node.mount and not job.stores_checkpoints:
        return node.mount.checkpoints(
            job.org_id, job.job_id, route_of(context, CHECKPOINTS), give_up
        )
    return of_folder(context, CHECKPOINTS, folder or context.workspace.checkpoints, give_up)


def of_folder(
    context: AttemptContext, which: str, folder: Path, give_up: threading.Event
) -> Mirror:
    # A round's hard links change the times of the inodes.
    safe = SafeFolder(folder, context.node.runtime.job_user, trusts_mtime=True)
    return _one_way(context, which, safe, give_up)
