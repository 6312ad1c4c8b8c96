"""Fetches an attempt's code, volumes and checkpoints. These run in a thread, off the meter."""

import os
import time
import unicodedata
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

from gardu.errors import ApiError, InputError
from gardu.files import archive
from gardu.files.spool import Spool
from gardu.files.stray_files import is_clutter
from gardu.messages import Message, message_of
from gardu.models import Entry
from gardu.protocol.agent import RESUMED, Attached, MirrorManifest, WriterState
from gardu.spec.fields import volume_variable
from gardu.units import format_bytes
from gardu_agent.attempts import mirrors
from gardu_agent.context import AttemptContext
from gardu_agent.errors import AttemptError, NodeError
from gardu_agent.limits import scratch
from gardu_agent.storage import file_tree, transfers
from gardu_agent.storage.cache import Staging
from gardu_agent.storage.mirror import pull
from gardu_agent.storage.mirror.index import Saved
from gardu_agent.storage.mirror.mirror import Mirror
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


def stage_volume(context: AttemptContext, volume: Attached) -> None:
    try:
        if mirrors.is_on_mount(context, volume):
            folder = _catch_up_on_mount(context, volume)
        else:
            folder = _stage_in_cache(context, volume)
    except ApiError as error:
        message = Message("agent.volume_not_fetched", name=volume.name, cause=message_of(error))
        raise NodeError(message) from None
    name, variable = f"volumes/{volume.name}", volume_variable(volume.name)
    context.add_mount(folder, name, variable, is_writable=volume.is_writable)


def _catch_up_on_mount(context: AttemptContext, volume: Attached) -> Path:
    """The folder lacks only what has been uploaded since a node last looked."""
    with closing(mirrors.of_volume(context, volume, context.stopping)) as mirror:
        # The server must know of the folder to have it deleted, even if the job never starts.
        mirror.report_writer(WriterState(is_done=True))
        pull.catch_up(mirror)
    return mirror.folder.root


def _stage_in_cache(context: AttemptContext, volume: Attached) -> Path:
    node, user, disk = context.node, context.node.runtime.job_user, context.workspace.disk
    began, staged = time.monotonic(), mirrors.staged_folder(context, volume)
    make_own(staged / "files", user)
    has_overlay = volume.is_writable and disk.exists()
    with (
        closing(mirrors.of_volume(context, volume, context.stopping)) as mirror,
        closing(Spool[Entry]()) as listed,
    ):
        for page in mirror.mover.pages(MirrorManifest, path=volume.path):
            for entry in page.entries:
                listed.append(entry._replace(stamp=None, attempt=None))
        place = context.assignment.org_id, volume.id, context.cache_view(), staged / "files"
        writes_to_cache = volume.is_writable and not has_overlay
        staging = Staging(*place, mirror.mover, user, context.stopping, writes_to_cache)
        fetched_bytes = node.cache.provide(staging, listed)
        if volume.is_writable:
            _start_index(mirror, page, listed)
        size_bytes = sum(entry.size_bytes for entry in listed)
    context.note(
        f"Staged the volume {volume.name} in {time.monotonic() - began:.3f} s: "
        f"{format_bytes(size_bytes)}, of which {format_bytes(fetched_bytes)} had to be fetched."
    )
    return (
        disk.add_overlay(mirrors.layer_name(volume), staged) if has_overlay else staged
    ) / "files"


def _start_index(mirror: Mirror, listing: MirrorManifest, entries: Iterable[Entry]) -> None:
    index = mirror.index
    with index.transaction():
        index.set_state(index.state()._replace(timeline=listing.timeline, version=listing.version))
        for entry in entries:
            if status := mirror.folder.status(entry.path):
                index.record(Saved(entry, mirror.folder.signature(status)))


def stage_earlier_files(context: AttemptContext) -> None:
    """Bring back the job's own outputs and checkpoints, and those of the job that it resumes."""
    node, job, give_up = context.node, context.assignment, context.stopping
    try:
        if job.attempt_number > 1:
            _fetch(mirrors.of_outputs(context, give_up))
            if job.stores_checkpoints:
                _fetch(mirrors.of_checkpoints(context, give_up))
        if job.resume_from is None:
            return
        folder = node.shared_checkpoints(job.resume_from)
        if not file_tree.names_in(folder):
            folder = context.workspace.files / RESUMED
            make_own(folder, node.runtime.job_user)
            _fetch(mirrors.of_folder(context, RESUMED, folder, give_up))
    except ApiError as error:
        raise NodeError(Message("agent.checkpoints_not_fetched", cause=message_of(error))) from None
    if not file_tree.names_in(folder):
        raise AttemptError("no_checkpoint", Message("agent.no_checkpoint", job=job.resume_from))
    context.add_mount(folder, RESUMED, "GARDU_RESUME_DIR", is_writable=False)


def _fetch(mirror: Mirror) -> None:
    with closing(mirror):
        pull.catch_up(mirror)
