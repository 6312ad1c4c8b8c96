"""Keeps a job's checkpoints in the store, where its nodes share no mount. See docs/storage.md.

Node 0 looks at its folder first, and only then do the others look at theirs. It is node 0 that
marks a checkpoint as complete, so whatever it has marked is whole in the round.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from gardu.errors import ApiError, GarduError
from gardu.files.chunks import DAMAGED
from gardu.protocol.agent import CHECKPOINTS, LAST_ROUND, RESUMED, Assignment, Round
from gardu_agent.attempts import launch, staging
from gardu_agent.attempts.staging import Abandoned, StagingError
from gardu_agent.node import Node
from gardu_agent.runtimes.base import Mount
from gardu_agent.storage import file_tree
from gardu_agent.storage.folder_sync import Advance, Mirror
from gardu_agent.storage.workspace import Workspace, make_own

_LOOK_SECONDS = 0.1
_UNASKED_SECONDS = 300  # Between rounds, for a job that reports no checkpoint.
_PAUSE_SECONDS = 5


def stage(
    node: Node, job: Assignment, workspace: Workspace, give_up: threading.Event
) -> dict[str, Mount]:
    """Bring back the job's own, and those of the job that it resumes."""
    user = node.runtime.job_user
    try:
        if job.stores_checkpoints and job.attempt_number > 1:
            own = Mirror(node.server, job.attempt_id, CHECKPOINTS, workspace.checkpoints)
            own.download(user, give_up)
        if job.resume_from is None:
            return {}
        make_own(folder := workspace.root / RESUMED, user)
        if not Mirror(node.server, job.attempt_id, RESUMED, folder).download(user, give_up):
            folder = launch.shared_checkpoints(node, job.resume_from)
    except ApiError as error:
        message = f"the checkpoints could not be fetched: {error}"
        raise StagingError("node_error", message, platform_fault=True) from None
    if not (folder.is_dir() and any(folder.iterdir())):
        raise StagingError(
            "no_checkpoint", f"{job.resume_from} left no checkpoint to be found here."
        )
    return {RESUMED: launch.mount(node, folder, RESUMED, is_writable=False)}


def are_on_mount(node: Node, job: Assignment) -> bool:
    """Whether the job has saved anything there. A slow mount makes it wait, so use a thread."""
    entries = file_tree.walk(launch.shared_checkpoints(node, job.job_id))
    return any(not entry.is_dir(follow_symlinks=False) for entry in entries)


class Uploader:
    def __init__(
        self,
        node: Node,
        workspace: Workspace,
        assignment: Callable[[], Assignment],
        snapshot_ms: Callable[[], int | None],
        note: Callable[[str], None],
    ) -> None:
        self._assignment, self._snapshot_ms, self._note = assignment, snapshot_ms, note
        self._server, self._attempt_id = node.server, assignment().attempt_id
        self._mirror = Mirror(node.server, self._attempt_id, CHECKPOINTS, workspace.checkpoints)
        self._is_first = assignment().node_rank == 0
        self._saved_round = 0
        self._sent_ms: int | None = None
        self._last_problem = ""

    async def keep_up(self, has_ended: threading.Event) -> None:
        sent_at, retry_at = time.monotonic(), 0.0
        while not has_ended.is_set():
            await asyncio.sleep(_LOOK_SECONDS)
            number = self._due_round(is_stale=time.monotonic() - sent_at > _UNASKED_SECONDS)
            if number and time.monotonic() >= retry_at:
                with suppress(Abandoned):
                    if await asyncio.to_thread(self._try, number, has_ended):
                        sent_at = time.monotonic()
                    else:
                        retry_at = time.monotonic() + _PAUSE_SECONDS

    def finish(self, give_up: threading.Event, advance: Advance) -> bool:
        return self._try(LAST_ROUND, give_up, advance)

    def _due_round(self, is_stale: bool) -> int | None:
        job = self._assignment()
        # Without waiting to be told, since this may be an agent that took over in mid-round.
        if job.begun_round > max(self._saved_round, job.settled_round):
            return job.begun_round if job.begun_round < LAST_ROUND else None
        is_wanted = self._is_first and (is_stale or self._snapshot_ms() != self._sent_ms)
        is_settled = job.settled_round >= max(self._saved_round, job.begun_round)
        return job.settled_round + 1 if is_wanted and is_settled else None

    def _try(self, number: int, give_up: threading.Event, advance: Advance | None = None) -> bool:
        try:
            self._upload(number, give_up, advance)
        except (GarduError, OSError) as error:
            problem = str(error.strerror if isinstance(error, OSError) else error)
            if problem != self._last_problem and getattr(error, "code", None) != DAMAGED:
                self._note(f"The checkpoints could not be uploaded. {problem}")
            self._last_problem = problem
            return False
        return True

    def _upload(self, number: int, give_up: threading.Event, advance: Advance | None) -> None:
        snapshot_ms = self._snapshot_ms()
        if self._is_first and number != LAST_ROUND:
            # A round of its own each time: the others must look after node 0 has.
            number = max(number, self._assignment().begun_round + 1)
        changes = self._mirror.freeze()
        if self._is_first:
            self._tell(Round(number=number, snapshot_ms=snapshot_ms), give_up)
        elif number == LAST_ROUND:
            changes.removed.clear()  # Node 0 may still be in a round that needs them.
        self._mirror.send(changes, give_up, whole_folders=True, advance=advance)
        self._tell(Round(number=number, is_saved=True), give_up)
        self._saved_round, self._sent_ms = number, snapshot_ms

    def _tell(self, round_: Round, give_up: threading.Event) -> None:
        def put() -> None:
            route = f"/v1/agent/attempts/{self._attempt_id}/round"
            with self._server.stream("PUT", route, json=round_.model_dump()):
                pass

        staging.persist(put, give_up)
