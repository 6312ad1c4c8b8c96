"""Fetches an attempt's code, volumes and checkpoints. These run in a thread, off the meter."""

import os
import time
import unicodedata
from contextlib import suppress
from pathlib import Path

from gardu.errors import ApiError, InputError
from gardu.files import archive
from gardu.files.stray_files import is_clutter
from gardu.messages import Message, message_of
from gardu.protocol.agent import CHECKPOINTS, RESUMED, Attached
from gardu.spec.fields import volume_variable
from gardu.units import format_bytes
from gardu_agent.context import AttemptContext
from gardu_agent.errors import AttemptError, NodeError
from gardu_agent.limits import scratch
from gardu_agent.storage import file_tree, transfers
from gardu_agent.storage.folder_sync import FolderSync
from gardu_agent.storage.workspace import make_own


def stage_code(context: AttemptContext) -> None:
    job, workspace = context.assignment, context.workspace
    packed = workspace.control / "code.tar.gz"
    route = f"/v1/agent/attempts/{job.attempt_id}/code"
    try:
        transfers.download(context.node.server, route, packed, context.stopping)
        with scratch.writing_to(workspace.disk):
            archive.unpack(packed, workspace.work, job.max_unpacked_bytes)
    except (ApiError, InputError) as error:
        raise NodeError(Message("agent.code_not_fetched", cause=message_of(error))) from None
    packed.unlink()
    normalise_names(workspace.work, job.model_dump_json())
    if job.inputs:
        _write_input_shard(context, job.inputs)


def normalise_names(code: Path, spec_text: str) -> None:
    """Remove clutter, and compose accents, which macOS stores apart and keyboards type whole.

    A name stays as it is if the spec or a link spells it so.
    """
    paths = [Path(entry) for entry in file_tree.walk(code)]
    spelled = "\n".join([spec_text, *(os.readlink(path) for path in paths if path.is_symlink())])
    for path in reversed(paths):  # What a folder holds comes before the folder.
        composed = path.with_name(unicodedata.normalize("NFC", path.name))
        if is_clutter(path.name):
            if path.is_symlink() or not path.is_dir():
                path.unlink()
            else:
                file_tree.remove(path)
        elif composed != path and path.name not in spelled and not os.path.lexists(composed):
            with suppress(OSError):  # A few letters grow, perhaps past the longest name.
                path.rename(composed)


def _write_input_shard(context: AttemptContext, pattern: str) -> None:
    job, work = context.assignment, context.workspace.work
    found = (Path(entry).relative_to(work) for entry in file_tree.walk(work) if entry.is_file())
    parts, seen_as = Path(pattern).parts, context.mounts["work"].target
    files = sorted(seen_as / path for path in found if file_tree.matches(path.parts, parts))
    if not files:
        raise AttemptError("no_inputs", Message("agent.no_inputs", pattern=pattern))
    shard = files[job.node_rank :: job.nodes]
    context.workspace.inputs_file.write_bytes(b"".join(os.fsencode(path) + b"\n" for path in shard))


def volume_sync(context: AttemptContext, volume: Attached) -> FolderSync:
    """Of the folder that the job sees: the staged one, or else its overlay once that is made."""
    staged = context.cache_view() / "volumes" / volume.name
    overlay = context.workspace.disk.overlay(_layer_name(volume))
    folder = overlay if overlay.parent.exists() else staged
    server, attempt_id = context.node.server, context.assignment.attempt_id
    return FolderSync(server, attempt_id, volume.id, folder, staged.with_suffix(".json"))


def _layer_name(volume: Attached) -> str:
    return f"volume-{volume.name}"


def checkpoint_sync(context: AttemptContext) -> FolderSync:
    attempt_id, folder = context.assignment.attempt_id, context.workspace.checkpoints
    signatures_file = context.workspace.root / "checkpoints.json"
    return FolderSync(context.node.server, attempt_id, CHECKPOINTS, folder, signatures_file)


def stage_volume(context: AttemptContext, volume: Attached) -> None:
    node, user, give_up = context.node, context.node.runtime.job_user, context.stopping
    began, sync = time.monotonic(), volume_sync(context, volume)
    make_own(sync.folder, user)
    disk = context.workspace.disk
    has_overlay = volume.is_writable and disk.exists()
    writes_to_cache = volume.is_writable and not has_overlay
    try:
        targets = sync.lay_out(user, give_up)
        wanted = context.assignment.org_id, volume.id, targets
        fetched_bytes = node.cache.provide(
            *wanted, sync.mover(give_up), user, give_up, is_writable=writes_to_cache
        )
    except ApiError as error:
        message = Message("agent.volume_not_fetched", name=volume.name, cause=message_of(error))
        raise NodeError(message) from None
    sync.remember(targets)
    size_bytes = sum(file.size_bytes for file, _ in targets)
    context.note(
        f"Staged the volume {volume.name} in {time.monotonic() - began:.3f} s: "
        f"{format_bytes(size_bytes)}, of which {format_bytes(fetched_bytes)} had to be fetched."
    )
    name, variable = f"volumes/{volume.name}", volume_variable(volume.name)
    folder = disk.add_overlay(_layer_name(volume), sync.folder) if has_overlay else sync.folder
    context.add_mount(folder, name, variable, is_writable=volume.is_writable)


def stage_checkpoints(context: AttemptContext) -> None:
    """Bring back the job's own, and those of the job that it resumes."""
    node, job, user = context.node, context.assignment, context.node.runtime.job_user
    try:
        if job.stores_checkpoints and job.attempt_number > 1:
            checkpoint_sync(context).download(user, context.stopping)
        if job.resume_from is None:
            return
        folder = context.workspace.files / RESUMED
        make_own(folder, user)
        resumed = FolderSync(node.server, job.attempt_id, RESUMED, folder)
        if not resumed.download(user, context.stopping):
            folder = node.shared_checkpoints(job.resume_from)
    except ApiError as error:
        raise NodeError(Message("agent.checkpoints_not_fetched", cause=message_of(error))) from None
    if not (folder.is_dir() and any(folder.iterdir())):
        raise AttemptError("no_checkpoint", Message("agent.no_checkpoint", job=job.resume_from))
    context.add_mount(folder, RESUMED, "GARDU_RESUME_DIR", is_writable=False)
