"""Removes what is left of an ended command, and decides whether the job or the node failed."""

import asyncio
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from gardu.errors import GarduError
from gardu.protocol.agent import Failure
from gardu_agent.attempts.failures import diagnosis
from gardu_agent.context import AttemptContext
from gardu_agent.hardware.vendor import Reading
from gardu_agent.node import Node
from gardu_agent.runtimes.pod import PodRuntime
from gardu_agent.storage.file_tree import read_from
from gardu_agent.storage.workspace import Workspace
from gardu_agent.supervisor.client import Status, SupervisorClient
from gardu_agent.workloads.base import Workload

_SETTLE_SECONDS = 1
_TAIL_BYTES = 256 * 1024


class HardwareChecks(Protocol):
    async def recheck(self) -> None:
        """Stop the attempts whose hardware has failed."""

    async def await_free_gpus(
        self, devices: Sequence[int], give_up: threading.Event
    ) -> Failure | None:
        """Until no process is on them and no memory is in use, or for a short while."""

    async def probe_gpus(self, devices: Sequence[int]) -> Failure | None:
        """Start CUDA on them. Raise `OSError` if that cannot be tried."""

    async def doubts_gpus(self, devices: Sequence[int]) -> bool:
        """Whether CUDA fails to start on one that a kept job has, and does not use."""

    def latest_reading(self, attempt_id: str, device: int) -> Reading | None:
        """None until the GPU has been read while this attempt had it."""


async def read_failure(
    context: AttemptContext, workload: Workload, status: Status, *, was_watched: bool
) -> Failure | None:
    """From the exit status, the log and the runtime, which is cleaned up on the way."""
    failure = diagnose(context, workload, status, was_watched=was_watched)
    runtime, is_oom = context.node.runtime, failure and failure.code == "out_of_memory"
    if failure and is_oom and status.saw_oom_kill and isinstance(runtime, PodRuntime):
        failure = runtime.with_memory_limit(failure)
    runtime_failure = await clean_runtime(context, _log_tail(context) if status.exit_code else "")
    if failure and not failure.platform_fault:
        return runtime_failure or failure
    return failure


def diagnose(
    context: AttemptContext, workload: Workload, status: Status, *, was_watched: bool
) -> Failure | None:
    return diagnosis.diagnose(
        status,
        _log_tail(context) if status.exit_code else "",
        was_watched=was_watched,
        is_isolated=context.node.runtime.is_isolated,
        failed_lines=workload.failed_lines() if status.exit_code else (),
    )


async def check_node(
    context: AttemptContext, hardware: HardwareChecks, failure: Failure, *, was_running: bool
) -> Failure:
    """A dying machine kills jobs first, and a crash can come before its Xid is seen."""
    was_killed = failure.exit_code in diagnosis.KILLED_EXIT_CODES
    is_suspicious = was_running and (was_killed or failure.code == diagnosis.DISK_FULL.code)
    if context.node.inventory.gpus or is_suspicious:
        await asyncio.sleep(_SETTLE_SECONDS)
        await hardware.recheck()
        with suppress(OSError):  # With no verdict, the job's own failure stands.
            return await hardware.probe_gpus(context.assignment.devices) or failure
    return failure


async def clean_runtime(context: AttemptContext, log_tail: str = "") -> Failure | None:
    runtime = context.node.runtime
    if not runtime.has_own_files:
        return None
    name = context.node.container_name(context.assignment.attempt_id)
    return await asyncio.to_thread(runtime.clean, name, log_tail)


async def remove_leftover(node: Node, workspace: Workspace) -> None:
    """Of an attempt that an earlier agent left, and that this one has no use for."""
    for control in (workspace.setup, workspace.control):
        supervisor = SupervisorClient(control, workspace.progress_file)
        supervisor.attach()
        await supervisor.abort()
    attempt_id = workspace.root.name
    for name in (node.container_name(attempt_id), node.setup_container_name(attempt_id)):
        await asyncio.to_thread(node.runtime.clean, name)
    await asyncio.to_thread(workspace.remove)


def mount_disks(node: Node) -> None:
    """Those of the attempts that have run, which a reboot or an agent's exit has unmounted."""
    node.undelivered.unmount()
    for workspace in map(Workspace, node.data_dir.glob("attempts/*")):
        try:
            if workspace.assignment_file.exists() and workspace.disk.exists():
                workspace.disk.mount()
        except OSError as error:  # To go on would be to deliver nothing, and then delete it all.
            raise GarduError(
                f"{workspace.disk.image} holds a job's files and cannot be mounted: "
                f"{error.strerror}; run as root, repair it with e2fsck, or move its folder away"
            ) from None


def unmount_disks(node: Node) -> None:
    """As the agent exits, when none of its threads is reading them. A job that runs keeps its."""
    node.undelivered.unmount()
    for workspace in map(Workspace, node.data_dir.glob("attempts/*")):
        if workspace.disk.exists() and not SupervisorClient(workspace.control).attach():
            workspace.disk.unmount()


def _log_tail(context: AttemptContext) -> str:
    data = read_from(context.workspace.log_file, -_TAIL_BYTES, _TAIL_BYTES)
    lines = data.decode(errors="replace").splitlines()
    return "\n".join(line.removeprefix(context.log_prefix) for line in lines)
