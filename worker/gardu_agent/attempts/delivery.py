"""Sends what an attempt has made to the server, off the meter. What cannot be sent is set aside."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from gardu.errors import ApiError, InputError
from gardu.messages import Message, message_of
from gardu.protocol.agent import LAST_ROUND, Attached, Failure
from gardu_agent.attempts import checkpoints, staging
from gardu_agent.context import AttemptContext
from gardu_agent.errors import Abandoned, AttemptError
from gardu_agent.storage import file_tree, outputs, transfers, undelivered

_STREAMS = 4
_PIECE_BYTES = 2**20
# The server answers once its store has the file, which for a bucket is a second transfer.
_TIMEOUT_SECONDS, _SLOWEST_STORE_BYTES_PER_SECOND = 300, 10**7


class Delivery:
    def __init__(self, context: AttemptContext) -> None:
        self._context, self._node, self._job = context, context.node, context.assignment
        self._workspace, self._give_up = context.workspace, context.unwanted
        self._lock = threading.Lock()
        self._has_set_aside = False
        self.delivered_bytes = 0
        self.has_undelivered = False
        self.failure: Failure | None = None

    def is_needed(self) -> bool:
        folders = self._workspace.output, self._workspace.work
        has_data = self._job.volumes or self._job.stores_checkpoints
        return bool(has_data) or not all(map(file_tree.is_empty, folders))

    def run(self, uploader: checkpoints.Uploader) -> None:
        """In a thread. One part's failure does not keep the others from being delivered."""
        self._node.undelivered.remove(self._job.attempt_id)  # An earlier agent's.
        if self._job.stores_checkpoints:
            self._try(self._finish_checkpoints, uploader)
        for volume in self._job.volumes:
            if volume.is_writable:
                self._try(self._save_volume, volume)
        self._try(self._collect_outputs)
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
            is_saved = uploader.save(LAST_ROUND, self._give_up, self._advance)
        finally:
            if not is_saved:
                self._set_aside(_all_files(self._workspace.checkpoints, "checkpoints"))

    def _save_volume(self, volume: Attached) -> None:
        sync = staging.volume_sync(self._context, volume)
        try:
            changes = sync.freeze(has_ended=True)
        except OSError as error:
            self._set_aside(_all_files(sync.folder, f"volumes/{volume.name}"), in_cache=True)
            raise _volume_not_saved(volume, error) from None
        if changes.left_out:
            names = ", ".join(ascii(path[:100]) for path in changes.left_out[:5])
            self._context.note(f"Not saved in {volume.name}, which holds only plain files: {names}")
        try:
            sync.send(changes, self._give_up, whole_folders=False, advance=self._advance)
        except Exception as error:
            changed = changes.changed.items()
            unsaved = [(f"volumes/{volume.name}/{path}", link) for path, (link, _) in changed]
            self._set_aside(unsaved, in_cache=True)
            if not isinstance(error, ApiError | InputError | OSError):
                raise
            raise _volume_not_saved(volume, error) from None
        if changes.changed or changes.removed:
            counts = f"{len(changes.changed)} written, {len(changes.removed)} removed"
            self._context.note(f"Saved the files of the volume {volume.name}: {counts}.")

    def _collect_outputs(self) -> None:
        found, unreadable = outputs.find(self._workspace, self._job.outputs, self._context.note)
        waiting, left = iter(found), dict.fromkeys(found)
        errors: list[Exception] = []

        def work() -> None:
            """Until the files run out, or the server refuses one for a cause that all share."""
            while not any(map(_affects_every_file, errors)):
                with self._lock:
                    output = next(waiting, None)
                if output is None:
                    return
                try:
                    self._upload(output)
                    del left[output]
                except (ApiError, InputError, OSError) as error:
                    errors.append(error)

        try:
            with ThreadPoolExecutor(_STREAMS) as pool:
                for stream in [pool.submit(work) for _ in found[:_STREAMS]]:
                    stream.result()
        finally:
            self._set_aside([(f"outputs/{output.name}", output.file) for output in left])
        if errors:
            raise _not_collected(list(left), errors[0])
        if unreadable:
            count, name = len(unreadable), unreadable[0][:200]
            message = Message("agent.some_outputs_not_read", count=count, name=name)
            raise AttemptError("collect_failed", message)

    def _upload(self, output: outputs.Output) -> None:
        if output.size_bytes > self._job.max_output_bytes:
            raise InputError(Message("agent.outputs_over_limit", limit=self._job.max_output_bytes))
        furthest_bytes = 0

        def pieces() -> Iterator[bytes]:
            nonlocal furthest_bytes
            with output.file.open("rb") as file:
                while piece := file.read(_PIECE_BYTES):
                    if self._give_up.is_set():
                        raise Abandoned
                    # Sending the same bytes again is no progress, or a retry would never time out.
                    self._advance(max(0, file.tell() - furthest_bytes))
                    furthest_bytes = max(furthest_bytes, file.tell())
                    yield piece

        route = f"/v1/agent/attempts/{self._job.attempt_id}/output"
        params = {"path": output.name, "is_from_job_folder": output.is_from_job_folder}
        timeout = _TIMEOUT_SECONDS + output.size_bytes / _SLOWEST_STORE_BYTES_PER_SECOND
        put = partial(
            self._node.server.read, "PUT", route, params=params, content=pieces, timeout=timeout
        )
        transfers.retry(put, self._give_up)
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


def _all_files(folder: Path, name: str) -> list[undelivered.Named]:
    """Its plain files, as if the folder were called `name`."""
    return [(f"{name}/{path}", folder / path) for path in file_tree.plain_files(folder)]


def _affects_every_file(error: Exception) -> bool:
    return isinstance(error, InputError) or (isinstance(error, ApiError) and error.status != 422)


def _volume_not_saved(volume: Attached, error: Exception) -> AttemptError:
    cause = error.strerror if isinstance(error, OSError) else message_of(error)
    message = Message("agent.volume_not_saved", name=volume.name, cause=cause)
    return AttemptError("volume_not_saved", message)


def _not_collected(left: Sequence[outputs.Output], error: Exception) -> AttemptError:
    is_refused_as_large = isinstance(error, ApiError) and error.status == 413
    is_too_large = is_refused_as_large or isinstance(error, InputError)
    message = Message(
        "agent.outputs_not_stored",
        count=len(left),
        size=sum(output.size_bytes for output in left),
        name=left[0].name[:200],
        cause=f"{error.strerror}." if isinstance(error, OSError) else message_of(error),
    )
    return AttemptError("outputs_too_large" if is_too_large else "collect_failed", message)
