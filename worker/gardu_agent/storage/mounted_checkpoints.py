"""Measures and deletes jobs' checkpoints on the shared mount, which the server cannot reach."""

import asyncio
import stat
import time
from contextlib import suppress
from pathlib import Path

import structlog

from gardu.client.transport import Transport
from gardu.errors import GarduError
from gardu.protocol.agent import (
    MOST_BYTES,
    CheckpointResult,
    CheckpointResults,
    CheckpointTask,
    CheckpointTasks,
)
from gardu_agent.storage import file_tree

log = structlog.get_logger()

_ROUTE = "/v1/agent/checkpoints"
_ASK_AGAIN_SECONDS = 300


def size_bytes(folder: Path) -> int:
    """The lengths of its files, as `ls -l` shows them. A file with several names counts once."""
    by_inode = {}
    for entry in file_tree.walk(folder):
        with suppress(OSError):
            status = entry.stat(follow_symlinks=False)
            if stat.S_ISREG(status.st_mode):
                by_inode[status.st_dev, status.st_ino] = status.st_size
    return min(sum(by_inode.values()), MOST_BYTES)


class CheckpointTaskRunner:
    def __init__(self, server: Transport, shared_dir: Path | None) -> None:
        self._server, self._shared_dir = server, shared_dir
        self._seen_tasks, self._asked_at = 0, 0.0
        self._task: asyncio.Task[None] | None = None

    def follow(self, tasks: int) -> None:
        """`tasks` are those of every mount, so some may never be this node's to do."""
        if self._shared_dir is None or (self._task and not self._task.done()):
            return
        is_due = tasks != self._seen_tasks or time.monotonic() > self._asked_at + _ASK_AGAIN_SECONDS
        self._seen_tasks = tasks
        if tasks and is_due:
            self._asked_at = time.monotonic()
            parent = self._shared_dir / "checkpoints"
            self._task = asyncio.create_task(asyncio.to_thread(run_tasks, self._server, parent))


def run_tasks(server: Transport, parent: Path) -> None:
    after = ""
    try:
        while tasks := server.call(CheckpointTasks, "GET", _ROUTE, params={"after": after}).tasks:
            # Without its mark, the mount has gone, and every folder would seem to be empty.
            (parent / ".mount-id").stat()
            results = [result for task in tasks if (result := _run(parent / task.job_id, task))]
            server.read("PUT", _ROUTE, json=CheckpointResults(results=results).model_dump())
            after = tasks[-1].job_id
    except (GarduError, OSError) as error:
        log.warning("could not measure or delete checkpoints", error=str(error))


def _run(folder: Path, task: CheckpointTask) -> CheckpointResult | None:
    result = CheckpointResult(job_id=task.job_id, was_found=folder.is_dir())
    if not task.should_delete:
        return result.model_copy(update={"size_bytes": size_bytes(folder)})
    file_tree.remove(folder)
    if folder.exists():
        log.warning("could not delete a job's checkpoints", folder=str(folder))
        return None
    return result.model_copy(update={"is_deleted": True})
