"""Saves the rest of what an attempt has made, off the meter. What cannot be sent is set aside."""

import stat
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from gardu.errors import ApiError, GarduError, InputError
from gardu.messages import Message, message_of
from gardu.protocol.agent import (
    LAST_ROUND,
    OUTPUTS,
    Attached,
    DeliveryProgress,
    Failure,
    WriterState,
)
from gardu_agent.attempts import checkpoints, mirrors
from gardu_agent.attempts.saving import volume_not_saved
from gardu_agent.context import AttemptContext
from gardu_agent.errors import Abandoned, AttemptError
from gardu_agent.storage import file_tree, outputs, undelivered
from gardu_agent.storage.mirror.flush import Flush
from gardu_agent.storage.mirror.mirror import Mirror
from gardu_agent.storage.mirror.push import Pusher

_Unsaved = dict[str, int]  # Each plain file's size, by its path.


class Delivery:
    def __init__(self, context: AttemptContext) -> None:
        self._context, self._node, self._job = context, context.node, context.assignment
        self._workspace, self._give_up = context.workspace, context.unwanted
        self._lock = threading.Lock()
        self._has_set_aside = False
        self._files = self._size_bytes = self._done_files = 0
        self._open_paths: Mapping[str, dict[str, float]] = {}
        self._killed_at: float | None = None
        self.delivered_bytes = 0  # Each byte counts when it is read, and again when it is sent.
        self.has_undelivered = self.has_uncopied_checkpoints = False
        self.failure: Failure | None = None

    @property
    def progress(self) -> DeliveryProgress | None:
        if not self._files:
            return None
        done_bytes = min(self._size_bytes, self.delivered_bytes // 2)
        totals = {"files": self._files, "size_bytes": self._size_bytes}
        return DeliveryProgress(**totals, done_files=self._done_files, done_bytes=done_bytes)

    def is_needed(self, has_checkpoints: bool) -> bool:
        folders = self._workspace.output, self._workspace.work
        has_data = self._job.volumes or self._job.stores_checkpoints or has_checkpoints
        has_saved = (self._workspace.root / f"{OUTPUTS}-index").exists()
        return bool(has_data) or has_saved or not all(map(file_tree.is_empty, folders))

    def run(
        self,
        uploader: checkpoints.Uploader,
        open_paths: Mapping[str, dict[str, float]],
        killed_at: float | None,
    ) -> None:
        """In a thread. One part's failure does not keep the others from being delivered."""
        self._open_paths, self._killed_at = open_paths, killed_at
        self._node.undelivered.remove(self._job.attempt_id)  # An earlier agent's.
        if self._job.stores_checkpoints:
            self._try(self._finish_checkpoints, uploader)
        for volume in self._job.volumes:
            if volume.is_writable:
                self._try(self._save_volume, volume)
        self._try(self._collect_outputs)
        if self._node.mount and not self._job.stores_checkpoints:
            self._try(self._copy_mounted_checkpoints)
        self.has_undelivered = self._has_set_aside

    def _try(self, part: Callable[..., None], *arguments: object) -> None:
        try:
            part(*arguments)
        except Abandoned:
            pass
        except Exception as error:
            if not isinstance(error, AttemptError):
                cause = error.strerror if isinstance(error, OSError) else type(error).__name__
                message = Message("agent.outputs_not_read", cause=cause)
                error = AttemptError("collect_failed", message)
            self._context.note(str(error))
            self.failure = self.failure or error.failure

    def _finish_checkpoints(self, uploader: checkpoints.Uploader) -> None:
        is_saved = False
        try:
            is_saved = uploader.save(LAST_ROUND, self._give_up, self._run_flush)
        finally:
            if not is_saved:
                folder = self._workspace.checkpoints
                paths = file_tree.plain_files(folder)
                self._set_aside([(f"checkpoints/{path}", folder / path) for path in paths])

    def _copy_mounted_checkpoints(self) -> None:
        """They are safe on the mount, so a failure here does not fail the job."""
        if not checkpoints.are_on_mount(self._context):
            return
        with closing(mirrors.of_checkpoints(self._context, self._give_up)) as mirror:
            if error := self._flush(mirror, Pusher(mirror)):
                self.has_uncopied_checkpoints = True
                self._context.note(f"The checkpoints are only on the mount for now. {error}")

    def _save_volume(self, volume: Attached) -> None:
        with closing(mirrors.of_volume(self._context, volume, self._give_up)) as mirror:
            if mirrors.is_on_mount(self._context, volume):
                # Other jobs share the folder, so it stays as a disk would have left it.
                error = self._flush(mirror, Pusher(mirror))
            else:
                name = f"volumes/{volume.name}/"
                error, _ = self._flush_or_set_aside(mirror, volume.id, lambda path: name + path)
            if mirror.left_out:
                names = outputs.first_names(mirror.left_out)
                self._context.note(f"Not saved in {volume.name}, which cannot hold them: {names}")
            if error:
                raise volume_not_saved(self._context, volume, error)
            mirror.report_writer(WriterState(is_done=True))

    def _collect_outputs(self) -> None:
        selection = outputs.OutputSelection(self._workspace, self._job.outputs)
        selection.tidy()
        with closing(mirrors.of_outputs(self._context, self._give_up)) as mirror:
            mirror.selection = selection
            error, unsaved = self._flush_or_set_aside(
                mirror, OUTPUTS, lambda path: f"outputs/{selection.name_of(path)}"
            )
            misnamed = _misnamed(mirror)
        for remark in selection.remarks(mirror.left_out - {*misnamed}):
            self._context.note(remark)
        if error:
            raise _not_collected(unsaved or dict.fromkeys(mirror.problems, 0), error)
        if misnamed:
            too_long = InputError(Message("files.name_too_long", name=misnamed[0][:200]))
            raise _not_collected(unsaved or dict.fromkeys(misnamed, 0), too_long)

    def _flush_or_set_aside(
        self, mirror: Mirror, which: str, name_of: Callable[[str], str]
    ) -> tuple[Exception | None, _Unsaved]:
        error: Exception | None = Abandoned()
        try:
            error = self._flush(mirror, self._pusher(mirror, which))
        finally:
            unsaved = (_unsaved(mirror) if error else {}) | _files_at(mirror, _misnamed(mirror))
            files = [(name_of(path), mirror.folder.root / path) for path in unsaved]
            self._set_aside(files, in_cache=which != OUTPUTS)
        return error, unsaved

    def _pusher(self, mirror: Mirror, which: str) -> Pusher:
        pusher = Pusher(mirror, killed_at=self._killed_at)
        pusher.open_paths = dict(self._open_paths.get(which, {}))
        return pusher

    def _flush(self, mirror: Mirror, pusher: Pusher) -> Exception | None:
        """Return why not everything is saved, if it is not."""
        try:
            self._run_flush(Flush(mirror, pusher))
        except (GarduError, OSError) as error:
            return error
        for path, copy in list(pusher.kept_beside.items())[:20]:
            self._context.note(
                f"{path!a} may be half-written, as the job was killed. "
                f"Its last whole version stays, and this one is kept as {copy!a}."
            )
        return next(iter(mirror.problems.values()), None)

    def _run_flush(self, flush: Flush, removes: bool = True) -> None:
        self._files += flush.files
        self._size_bytes += flush.size_bytes
        flush.mirror.on_moved = self._advance
        flush.run(removes=removes, on_saved=self._count)

    def _count(self, files: int) -> None:
        self._done_files += files
        self._advance(1)  # So that empty files count too.

    def _advance(self, size_bytes: int) -> None:
        with self._lock:
            self.delivered_bytes += size_bytes

    def _set_aside(self, files: Sequence[undelivered.Named], *, in_cache: bool = False) -> None:
        if not files:
            return
        self._has_set_aside = True
        kept, attempt_id, disk = self._node.undelivered, self._job.attempt_id, self._workspace.disk
        if disk.exists():
            kept.keep_with_disk(attempt_id, files, disk)
            return
        for scratch in (self._workspace.home, self._workspace.tmp):
            file_tree.remove(scratch)  # Even a link needs room, and the disk may be full.
        kept.keep(attempt_id, files, in_cache=in_cache)


def _unsaved(mirror: Mirror) -> _Unsaved:
    """Even after the delivery has been given up."""
    found = {}
    with closing(replace(mirror, give_up=threading.Event())) as patient:
        for paths in patient.differences():
            for path in paths:
                status = patient.look(path)
                if status and stat.S_ISREG(status.st_mode):
                    found[path] = status.st_size
    return found


def _misnamed(mirror: Mirror) -> list[str]:
    """The files and folders whose paths a volume cannot hold."""
    statuses = ((path, mirror.folder.status(path)) for path in sorted(mirror.left_out))
    kinds = stat.S_IFREG, stat.S_IFDIR
    return [path for path, status in statuses if status and stat.S_IFMT(status.st_mode) in kinds]


def _files_at(mirror: Mirror, tops: Sequence[str]) -> _Unsaved:
    found, root = {}, mirror.folder.root
    for top in tops:
        for path in top, *(f"{top}/{inner}" for inner in file_tree.plain_files(root / top)):
            status = mirror.folder.status(path)
            if status and stat.S_ISREG(status.st_mode):
                found[path] = status.st_size
    return found


def _not_collected(left: _Unsaved, error: Exception) -> AttemptError:
    name = next(iter(left), "").partition("/")[2][:200]
    if isinstance(error, OSError) and not any(left.values()):
        message = Message("agent.some_outputs_not_read", count=len(left), name=name)
        return AttemptError("collect_failed", message)
    message = Message(
        "agent.outputs_not_stored",
        count=len(left),
        size=sum(left.values()),
        name=name,
        cause=f"{error.strerror}." if isinstance(error, OSError) else message_of(error),
    )
    is_too_large = isinstance(error, ApiError) and error.status == 413
    return AttemptError("outputs_too_large" if is_too_large else "collect_failed", message)
