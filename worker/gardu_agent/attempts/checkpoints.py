"""Keeps a job's checkpoints in the store, where its nodes share no mount.

Node 0 looks at its folder first, and only then do the others look at theirs. It is node 0 that
marks a checkpoint as complete, so whatever it has marked is whole in the round.
"""

import asyncio
import os
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from gardu.errors import GarduError
from gardu.files import tree
from gardu.files.chunks import DAMAGED
from gardu.protocol.agent import LAST_ROUND, Milestones, Round
from gardu_agent.attempts import mirrors
from gardu_agent.context import AttemptContext
from gardu_agent.errors import Abandoned
from gardu_agent.storage import file_tree, transfers
from gardu_agent.storage.mirror.flush import Flush
from gardu_agent.storage.mirror.safe_folder import SafeFolder

_POLL_SECONDS = 0.1
_UNREPORTED_SECONDS = 300  # Between rounds, for a job that reports no checkpoint.
_PAUSE_SECONDS = 5
RunFlush = Callable[[Flush, bool], None]  # With whether it is to remove files too.


def are_on_mount(context: AttemptContext) -> bool:
    """Whether the job has saved anything there. A slow mount makes it wait, so use a thread."""
    entries = file_tree.walk(context.node.shared_checkpoints(context.assignment.job_id))
    return any(not entry.is_dir(follow_symlinks=False) for entry in entries)


def _run(flush: Flush, removes: bool) -> None:
    flush.run(removes=removes)


class Uploader:
    def __init__(self, context: AttemptContext, milestones: Milestones) -> None:
        """`milestones` changes as the job reports its checkpoints."""
        self._context, self._milestones = context, milestones
        self._is_first = context.assignment.node_rank == 0
        self._saved_round = 0
        self._sent_ms: int | None = None
        self._last_problem = ""

    async def upload_while_running(self, has_ended: threading.Event) -> None:
        sent_at, retry_at = time.monotonic(), 0.0
        while not has_ended.is_set():
            await asyncio.sleep(_POLL_SECONDS)
            number = self._due_round(is_stale=time.monotonic() - sent_at > _UNREPORTED_SECONDS)
            if number and time.monotonic() >= retry_at:
                with suppress(Abandoned):
                    if await asyncio.to_thread(self.save, number, has_ended):
                        sent_at = time.monotonic()
                    else:
                        retry_at = time.monotonic() + _PAUSE_SECONDS

    def _due_round(self, is_stale: bool) -> int | None:
        job = self._context.assignment
        # Without waiting to be told, since this may be an agent that took over in mid-round.
        if job.begun_round > max(self._saved_round, job.settled_round):
            return job.begun_round if job.begun_round < LAST_ROUND else None
        is_wanted = self._is_first and (is_stale or self._milestones.snapshot_ms != self._sent_ms)
        is_settled = job.settled_round >= max(self._saved_round, job.begun_round)
        return job.settled_round + 1 if is_wanted and is_settled else None

    def save(self, number: int, give_up: threading.Event, run: RunFlush = _run) -> bool:
        try:
            self._upload(number, give_up, run)
        except (GarduError, OSError) as error:
            problem = str(error.strerror if isinstance(error, OSError) else error)
            if problem != self._last_problem and getattr(error, "code", None) != DAMAGED:
                self._context.note(f"The checkpoints could not be uploaded. {problem}")
            self._last_problem = problem
            return False
        return True

    def _upload(self, number: int, give_up: threading.Event, run: RunFlush) -> None:
        snapshot_ms = self._milestones.snapshot_ms
        if self._is_first and number != LAST_ROUND:
            # A round of its own each time: the others must look after node 0 has.
            number = max(number, self._context.assignment.begun_round + 1)
        folder = self._context.workspace.checkpoints
        frozen = folder.with_suffix(".frozen")
        file_tree.remove(frozen)
        if number != LAST_ROUND:  # By then nothing changes, and the job may have filled its disk.
            folder = _freeze(folder, frozen)
        with closing(mirrors.of_checkpoints(self._context, give_up, folder)) as mirror:
            flush = Flush(mirror)
            if self._is_first:
                self._announce(Round(number=number, snapshot_ms=snapshot_ms), give_up)
            # Node 0 may still be in a round that needs what the others have removed.
            run(flush, self._is_first or number != LAST_ROUND)
        file_tree.remove(frozen)
        if mirror.problems:
            raise next(iter(mirror.problems.values()))
        self._announce(Round(number=number, is_saved=True), give_up)
        self._saved_round, self._sent_ms = number, snapshot_ms

    def _announce(self, round_: Round, give_up: threading.Event) -> None:
        route = f"/v1/agent/attempts/{self._context.assignment.attempt_id}/round"
        put = partial(self._context.node.server.read, "PUT", route, json=round_.model_dump())
        transfers.retry(put, give_up)


def _freeze(folder: Path, frozen: Path) -> Path:
    """A tree of hard links, which the job cannot delete from. No link that it makes is followed."""
    safe, statuses, paths = SafeFolder(folder), {}, [""]
    while paths:
        path = paths.pop()
        (frozen / path).mkdir(mode=0o700)
        with suppress(FileNotFoundError, NotADirectoryError), safe.opened(path) as descriptor:
            statuses[path] = os.fstat(descriptor)
            for entry in list(os.scandir(descriptor)):
                if entry.is_dir(follow_symlinks=False):
                    paths.append(tree.join(path, entry.name))
                    continue
                with suppress(FileNotFoundError):
                    link = frozen / path / entry.name
                    os.link(entry.name, link, src_dir_fd=descriptor, follow_symlinks=False)
    for path, status in statuses.items():
        os.utime(frozen / path, ns=(status.st_atime_ns, status.st_mtime_ns))
        os.chmod(frozen / path, status.st_mode & tree.PERMISSION_BITS if path else 0o700)
    return frozen
