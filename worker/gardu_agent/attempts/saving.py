"""Saves an attempt's volumes, outputs and mounted checkpoints while its command runs."""

import errno
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from gardu.errors import ApiError
from gardu.messages import Message, message_of, sentences
from gardu.protocol.agent import CHECKPOINTS, OUTPUTS, Attached, Failure, WriterState
from gardu_agent.attempts import mirrors
from gardu_agent.context import AttemptContext
from gardu_agent.errors import AttemptError
from gardu_agent.storage.mirror.live import Live
from gardu_agent.storage.mirror.mirror import Mirror
from gardu_agent.storage.mirror.push import LIMIT_STATUSES


class Saver:
    """All but `follow` and `abandon` may wait for a disk or the server, so use a thread."""

    def __init__(self, context: AttemptContext, fail: Callable[[Failure], None]) -> None:
        self._context, self._fail = context, fail
        self._began = time.time()
        self._lives: dict[str, Live] = {}
        self._told: set[tuple[str, str]] = set()
        self._turn, self._is_over = threading.Lock(), False

    def _writable(self) -> list[Attached]:
        return [volume for volume in self._context.assignment.volumes if volume.is_writable]

    def announce(self) -> None:
        """Before the command starts, so that no snapshot can miss its first writes."""
        for volume in self._writable():
            with closing(
                mirrors.of_volume(self._context, volume, self._context.stopping)
            ) as mirror:
                mirror.report_writer(WriterState())
        self.start_volumes()

    def start_volumes(self) -> None:
        for volume in self._writable():
            make = partial(mirrors.of_volume, self._context, volume)
            self._start(volume.id, f"the volume {volume.name}", make, volume)
        self.follow()

    def start_outputs(self) -> None:
        self._start(OUTPUTS, "the outputs", partial(mirrors.of_outputs, self._context))

    def start_checkpoints(self) -> None:
        """Those on the mount. They are few files, so one node looks for all the nodes' changes."""
        if self._context.assignment.node_rank == 0 and self._context.node.mount:
            make = partial(mirrors.of_checkpoints, self._context)
            self._start(CHECKPOINTS, "the checkpoints", make)

    def _start(
        self,
        which: str,
        title: str,
        make: Callable[[threading.Event], Mirror],
        volume: Attached | None = None,
    ) -> None:
        with self._turn:
            if not (self._is_over or which in self._lives):
                mirror = make(threading.Event())
                on_problem = partial(self._on_problem, title, mirror, volume)
                self._lives[which] = Live(mirror, on_problem, watches=which != CHECKPOINTS)
                if self._is_over:  # `abandon` does not wait for its turn, and has missed this one.
                    self.abandon()

    def follow(self) -> None:
        for volume in self._writable():
            if live := self._lives.get(volume.id):
                live.follow(volume.version, volume.flush_number)

    def abandon(self) -> None:
        self._is_over = True
        for live in list(self._lives.values()):
            live.abandon()

    @property
    def is_running(self) -> bool:
        return bool(self._lives) or self._turn.locked()

    def stop(self) -> dict[str, dict[str, float]]:
        """Return the files that were last seen open, for each volume and for the outputs."""
        with self._turn:
            self.abandon()
        for live in self._lives.values():
            live.stop()
        return {which: live.pusher.open_paths for which, live in self._lives.items()}

    def _on_problem(
        self, title: str, mirror: Mirror, volume: Attached | None, path: str, error: Exception
    ) -> None:
        cause = str(error.strerror if isinstance(error, OSError) else error)
        if (title, cause) not in self._told:
            self._told.add((title, cause))
            what = f"{path[:200]!a} in {title} is not saved yet"
            if isinstance(error, OSError) and error.errno == errno.ENOSPC and not path:
                what = f"Others' changes to {title} have no room on this node's disk yet"
            elif not path:
                what = f"Changes to {title} are not in step yet"
            self._context.note(f"{what}, and will be tried again: {cause}")
        # Nothing else limits what a job writes to the mount.
        is_refused = isinstance(error, ApiError) and error.status in LIMIT_STATUSES
        if volume and path and is_refused and mirrors.is_on_mount(self._context, volume):
            with suppress(OSError):
                status = mirror.folder.status(path)
                if status and status.st_ctime >= self._began:
                    self._fail(volume_not_saved(self._context, volume, error).failure)


def volume_not_saved(context: AttemptContext, volume: Attached, error: Exception) -> AttemptError:
    cause = error.strerror if isinstance(error, OSError) else message_of(error)
    message = Message("agent.volume_not_saved", name=volume.name, cause=cause)
    if mirrors.is_on_mount(context, volume):
        message = sentences(message, Message("agent.changes_stay_on_mount"))
    return AttemptError("volume_not_saved", message)
