"""Volumes and checkpoints on the shared mount. One node looks after those that no job is using."""

import asyncio
import os
import subprocess
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import structlog

from gardu.client.transport import Transport
from gardu.errors import ApiError, GarduError
from gardu.protocol.agent import MountResult, MountTask, MountTasks
from gardu_agent.errors import Abandoned
from gardu_agent.storage import file_tree
from gardu_agent.storage.mirror import pull
from gardu_agent.storage.mirror.flush import Flush, save_set_aside
from gardu_agent.storage.mirror.mirror import Mirror
from gardu_agent.storage.mirror.push import Pusher
from gardu_agent.storage.mirror.safe_folder import SafeFolder, User
from gardu_agent.storage.workspace import make_own, make_passable

log = structlog.get_logger()

_ROUTE = "/v1/agent/mount"
_RETRY_SECONDS, _ASK_AGAIN_SECONDS = 15, 300


@dataclass(frozen=True)
class SharedMount:
    root: Path
    server: Transport
    job_user: User

    def _own_folder(self, org_id: str, subject_id: str) -> Path:
        return self.root / "volumes" / org_id / subject_id

    def protect_pods_folders(self) -> None:
        """The kubelet gives them the mode of the claim's root, so a job might replace an index."""
        for folder in self.root.glob("volumes/*/*"):
            with suppress(PermissionError):  # NFS may take root's rights away.
                folder.chmod(0o711)

    def volume(
        self, org_id: str, volume_id: str, route: str, label: str, give_up: threading.Event
    ) -> Mirror:
        own = self._own_folder(org_id, volume_id)
        files, index = own / "files", own / "index"
        if index.exists() and not files.exists():  # Or all of its files would count as deleted.
            file_tree.remove(index)
        if self.job_user and files.exists() and files.stat().st_uid != self.job_user[0]:
            owner = "{}:{}".format(*self.job_user)  # It was made under another runtime.
            subprocess.run(["chown", "-hR", owner, "--", files], env={"PATH": os.defpath})
        make_own(files, self.job_user)
        folder = SafeFolder(files, self.job_user)
        places = self.server, route, folder, index
        return Mirror(*places, give_up, label, own / "drafts", is_two_way=True, is_shared=True)

    def checkpoints(self, org_id: str, job_id: str, route: str, give_up: threading.Event) -> Mirror:
        own = self._own_folder(org_id, job_id)
        make_passable(own)
        folder = SafeFolder(self.root / "checkpoints" / job_id)
        return Mirror(self.server, route, folder, own / "index", give_up, job_id, is_shared=True)

    def carry_out(self, task: MountTask, give_up: threading.Event) -> MountResult:
        is_jobs, route = task.subject_id.startswith("job_"), f"{_ROUTE}/volumes/{task.subject_id}"
        checkpoints = self.root / "checkpoints" / task.subject_id
        result = MountResult(task=task, was_found=not is_jobs or checkpoints.is_dir())
        if task.should_delete:
            for folder in checkpoints, self._own_folder(task.org_id, task.subject_id):
                file_tree.remove(folder)
                if folder.exists():
                    raise OSError(f"could not delete {folder}")
            return result
        if not result.was_found:
            return result
        if is_jobs:
            mirror = self.checkpoints(task.org_id, task.subject_id, route, give_up)
        else:
            mirror = self.volume(task.org_id, task.subject_id, route, "mount", give_up)
        with closing(mirror):
            if task.needs_scan:
                Flush(mirror).run()
            if not is_jobs:
                pull.catch_up(mirror)
                save_set_aside(mirror, Pusher(mirror))
        if mirror.problems:
            raise next(iter(mirror.problems.values()))
        return result


class Caretaker:
    def __init__(self, mount: SharedMount) -> None:
        self._mount = mount
        self.give_up = threading.Event()
        self._seen_requests, self._asked_at = 0, 0.0
        self._retry_at: dict[str, float] = {}  # By the task that has failed.
        self._work: asyncio.Task[None] | None = None

    def follow(self, requests: int) -> None:
        """`requests` are those of every mount, so some may never be this node's to do."""
        if self._work and not self._work.done():
            return
        is_retry_due = any(at <= time.monotonic() for at in self._retry_at.values())
        is_new = requests != self._seen_requests or is_retry_due
        self._seen_requests = requests
        if requests and (is_new or time.monotonic() > self._asked_at + _ASK_AGAIN_SECONDS):
            self._asked_at = time.monotonic()
            self._work = asyncio.create_task(asyncio.to_thread(self.run_tasks))

    def run_tasks(self) -> None:
        server, after, now = self._mount.server, "", time.monotonic()
        self._retry_at = {task: at for task, at in self._retry_at.items() if now < at}
        try:
            while True:
                tasks = server.call(
                    MountTasks, "GET", f"{_ROUTE}/tasks", params={"after": after}
                ).tasks
                if not tasks:
                    return
                # Without its mark, the mount has gone, and every folder would seem to be empty.
                (self._mount.root / "checkpoints" / ".mount-id").stat()
                for task in tasks:
                    self._run(task)
                after = tasks[-1].subject_id
        except (GarduError, OSError, Abandoned) as error:
            self._seen_requests = 0
            log.warning("could not look after the shared mount", error=str(error))

    def _run(self, task: MountTask) -> None:
        if repr(task) in self._retry_at:
            return
        try:
            result = self._mount.carry_out(task, self.give_up)
        except (GarduError, OSError) as error:
            # Each try of what a limit has refused reads all of it again.
            pause_seconds = _ASK_AGAIN_SECONDS if isinstance(error, ApiError) else _RETRY_SECONDS
            self._retry_at[repr(task)] = time.monotonic() + pause_seconds
            log.warning("a folder is not in step", subject_id=task.subject_id, error=str(error))
            return
        self._mount.server.read("PUT", f"{_ROUTE}/tasks", json=result.model_dump())
