"""All that is done for an attempt before its meter starts."""

import asyncio
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from gardu.protocol.agent import Assignment
from gardu_agent import context
from gardu_agent.attempts import checkpoints, staging, volumes
from gardu_agent.attempts import launch as environment
from gardu_agent.attempts.software import torch_check
from gardu_agent.attempts.software.packages import Packages
from gardu_agent.node import Node
from gardu_agent.runtimes.base import Cell, Launch, Mount
from gardu_agent.storage import outputs
from gardu_agent.storage.workspace import Workspace, make_own
from gardu_agent.supervisor.client import Supervision
from gardu_agent.workloads import command as job_command
from gardu_agent.workloads import recipe


@dataclass(frozen=True)
class Prepared:
    node: Node
    cell: Cell
    mounts: dict[str, Mount]

    def launch(self, assignment: Assignment, master_port: int, engine_port: int | None) -> Launch:
        ports = master_port, engine_port
        return environment.job_launch(self.node, assignment, self.cell, self.mounts, *ports)


async def prepare(
    node: Node,
    assignment: Assignment,
    workspace: Workspace,
    give_up: threading.Event,
    note: Callable[[str], None],
) -> Prepared:
    runtime = node.runtime
    workspace.create()
    make_own(environment.checkpoint_dir(node, assignment, workspace), runtime.job_user)
    mounts = environment.job_mounts(node, assignment, workspace)

    def fetch() -> str | None:
        if assignment.code_id:
            staging.stage_code(node.server, assignment, workspace, mounts["work"].target, give_up)
        if assignment.reads_outputs:
            staging.stage_outputs(node.server, assignment, workspace, give_up)
        if assignment.volumes or assignment.hub_model:
            view = node.cache.new_view(node.box_name(assignment.attempt_id), workspace.root)
            workspace.view_link.symlink_to(view)
        mounts.update(volumes.stage(node, assignment, workspace, give_up, note))
        mounts.update(checkpoints.stage(node, assignment, workspace, give_up))
        if user := runtime.job_user:
            workspace.hand_over(user)
        return runtime.fetch_image(assignment, workspace.control, give_up)

    # A thread costs a bare job a part of its start, and it has nothing to wait for.
    has_data = assignment.code_id or assignment.volumes or assignment.recipe
    resumes = assignment.resume_from or assignment.attempt_number > 1
    is_bare = not (has_data or resumes or runtime.is_isolated)
    image = None if is_bare else await asyncio.to_thread(fetch)
    helper = context.Chores(node, assignment, workspace, image, give_up)
    if assignment.requirements:
        packages = await asyncio.to_thread(Packages, helper)
        if packages.is_cached:
            workspace.packages_link.symlink_to(packages.record)
        note(await packages.provide())
        mounts["packages"] = environment.mount(node, packages.folder, "packages", is_writable=False)
    await torch_check.require_usable(helper, mounts)
    if assignment.prepare_command:
        mounts |= await recipe.prepare(helper, assignment.prepare_command, mounts, note)
    # It mends scripts in the job's folder, and those are no outputs.
    command, shims = await job_command.prepare(helper, mounts, note)
    if assignment.code_id:
        await asyncio.to_thread(outputs.remember_job_folder, workspace)
    cell = Cell(
        name=node.box_name(assignment.attempt_id),
        command=command,
        cwd=workspace.work,
        env_file=workspace.env_file,
        mounts=list(mounts.values()),
        share=len(assignment.devices) / node.inventory.count,
        image=image,
        gpus=node.gpus_of(assignment),
        vendor=node.inventory.vendor,
        spans_nodes=assignment.nodes > 1,
        is_replica=assignment.service is not None,
        shims=shims,
    )
    if not is_bare:
        await asyncio.to_thread(runtime.create, cell)
    return Prepared(node, cell, mounts)


def keep_packages(workspace: Workspace) -> None:
    """Mark them as used, or they would expire under a job that runs for weeks."""
    with suppress(OSError):
        os.utime(workspace.packages_link)


async def clear_away(node: Node, workspace: Workspace) -> None:
    """Of an attempt that an earlier agent left, and that this one has no use for."""
    for control in (workspace.chore, workspace.control):
        supervision = Supervision(control, workspace.progress_file)
        if supervision.attach():
            supervision.send("stop 0")
            await supervision.ended()
    for box in (node.box_name(workspace.root.name), context.box_name(node, workspace.root.name)):
        await asyncio.to_thread(node.runtime.clean, box)
    await asyncio.to_thread(workspace.remove)
