"""Keeps a job's checkpoints in the store, where its nodes share no mount.

Node 0 looks at its folder first, and only then do the others look at theirs. It is node 0 that
marks a checkpoint as complete, so whatever it has marked is whole in the round.
"""

import asyncio
import threading
import time
from contextlib import suppress
from functools import partial

from gardu.errors import GarduError
from gardu.files.chunks import DAMAGED
from gardu.protocol.agent import LAST_ROUND, Milestones, Round
from gardu_agent.attempts import staging
from gardu_agent.context import AttemptContext
from gardu_agent.errors import Abandoned
from gardu_agent.storage import file_tree, mounted_checkpoints, transfers
from gardu_agent.storage.folder_sync import Advance

_POLL_SECONDS = 0.1
_UNREPORTED_SECONDS = 300  # Between rounds, for a job that reports no checkpoint.
_PAUSE_SECONDS = 5


def are_on_mount(context: AttemptContext) -> bool:
    """Whether the job has saved anything there. A slow mount makes it wait, so use a thread."""
    entries = file_tree.walk(context.node.shared_checkpoints(context.assignment.job_id))
    return any(not entry.is_dir(follow_symlinks=False) for entry in entries)


def size_on_mount_bytes(context: AttemptContext) -> int:
    """Use a thread here too."""
    folder = context.node.shared_checkpoints(context.assignment.job_id)
    return mounted_checkpoints.size_bytes(folder)


class Uploader:
    def __init__(self, context: AttemptContext, milestones: Milestones) -> None:
        """`milestones` changes as the job reports its checkpoints."""
        self._context, self._milestones = context, milestones
        self._sync = staging.checkpoint_sync(context)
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

    def save(self, number: int, give_up: threading.Event, advance: Advance | None = None) -> bool:
        try:
            self._upload(number, give_up, advance)
        except (GarduError, OSError) as error:
            problem = str(error.strerror if isinstance(error, OSError) else error)
            if problem != self._last_problem and getattr(error, "code", None) != DAMAGED:
                self._context.note(f"The checkpoints could not be uploaded. {problem}")
            self._last_problem = problem
            return False
        return True

    def _upload(self, number: int, give_up: threading.Event, advance: Advance | None) -> None:
        snapshot_ms = self._milestones.snapshot_ms
        if self._is_first and number != LAST_ROUND:
            # A round of its own each time: the others must look after node 0 has.
            number = max(number, self._context.assignment.begun_round + 1)
        changes = self._sync.freeze(has_ended=number == LAST_ROUND)
        if self._is_first:
            self._announce(Round(number=number, snapshot_ms=snapshot_ms), give_up)
        elif number == LAST_ROUND:
            changes.removed.clear()  # Node 0 may still be in a round that needs them.
        self._sync.send(changes, give_up, whole_folders=True, advance=advance)
        self._announce(Round(number=number, is_saved=True), give_up)
        self._saved_round, self._sent_ms = number, snapshot_ms

    def _announce(self, round_: Round, give_up: threading.Event) -> None:
        route = f"/v1/agent/attempts/{self._context.assignment.attempt_id}/round"
        put = partial(self._context.node.server.read, "PUT", route, json=round_.model_dump())
        transfers.retry(put, give_up)
