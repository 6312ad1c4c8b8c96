"""All that is done for an attempt before its meter starts."""

import asyncio
from dataclasses import replace
from functools import partial

from gardu.messages import Message
from gardu.protocol.agent import Protection
from gardu_agent.attempts import earlier_jobs, staging
from gardu_agent.attempts.metrics import collector
from gardu_agent.attempts.software import providing, torch_check
from gardu_agent.caches import lending
from gardu_agent.command import RuntimeCommand
from gardu_agent.context import AttemptContext
from gardu_agent.errors import NodeError
from gardu_agent.limits import scratch
from gardu_agent.network import rdma
from gardu_agent.runtimes.base import NetworkMode
from gardu_agent.storage import outputs
from gardu_agent.storage.workspace import make_own
from gardu_agent.supervisor.client import Options, masks_of
from gardu_agent.workloads.base import Program, Workload
from gardu_agent.workloads.gang_tools import HOSTFILE


async def prepare(context: AttemptContext, workload: Workload) -> tuple[RuntimeCommand, Program]:
    node, job, workspace = context.node, context.assignment, context.workspace
    _require_promised_network(context)
    if node.scratch:
        make_disk = partial(node.scratch.create, gpus=node.gpu_shares_of(job))
        await asyncio.to_thread(workspace.create, make_disk)
    else:
        workspace.create()
    _add_folders(context)
    await workload.stage()
    # A thread costs a bare job a part of its start, and it has nothing to wait for.
    has_earlier_files = job.resume_from or job.job_folders or job.attempt_number > 1
    is_bare = not (job.code_id or job.volumes or has_earlier_files or node.runtime.is_isolated)
    if not is_bare:
        await asyncio.to_thread(_fetch, context)
    await providing.provide(
        context, has_engine=workload.brings_engine, lasting_folder=workload.lasting_folder()
    )
    if has_earlier_files:  # Only now, so that `setup` finds the same folder in every attempt.
        await asyncio.to_thread(_fetch_earlier_files, context)
    await torch_check.require_usable(context)
    context.variables |= rdma.partition_variables(job.rdma_pkey)
    await asyncio.to_thread(lending.lend_defaults, context, with_downloads=workload.downloads)
    program = await workload.prepare()
    if job.code_id:  # Last, since a script that the workload has repaired is no output.
        await asyncio.to_thread(outputs.snapshot_job_folder, workspace)
    spec = replace(
        context.command_spec(node.container_name(job.attempt_id), program.command, context.mounts),
        gpus=node.gpus_of(job),
        vendor=node.inventory.vendor,
        spans_nodes=job.nodes > 1,
        network=_network_mode(context, workload),
        shims=program.shims,
    )
    options = Options(
        cut_off_seconds=job.cut_off_seconds,
        grace_seconds=job.grace_seconds,
        log_limit_bytes=job.log_limit_bytes,
        masks=masks_of({**job.secrets, **program.secrets}),
        prefix=context.log_prefix,
        survives_limits=workload.survives_limits,
        has_keeper=bool(job.keep_seconds),
    )
    return RuntimeCommand(node.runtime, spec, context.supervisor, options, context.network), program


def _require_promised_network(context: AttemptContext) -> None:
    """The node may have changed since the job was placed beside other organisations' jobs."""
    node, job = context.node, context.assignment
    is_able = node.has(Protection.NETWORK) or node.runtime.is_single_use  # A pod has its own.
    if job.has_private_network and not is_able:
        raise NodeError(Message("agent.network_lost"))
    if job.nodes > 1 and node.has(Protection.GANG_NETWORK) != (job.gang_network is not None):
        raise NodeError(Message("agent.gang_network_differs"))


def _network_mode(context: AttemptContext, workload: Workload) -> NetworkMode:
    node, job = context.node, context.assignment
    spans_nodes = job.nodes > 1
    if node.has(Protection.GANG_NETWORK if spans_nodes else Protection.NETWORK):
        gang = job.gang_network
        context.workspace.network_file.write_text(gang.model_dump_json() if gang else "")
        return NetworkMode.PRIVATE
    return node.runtime.fallback_network(spans_nodes=spans_nodes, is_service=workload.is_service)


def _add_folders(context: AttemptContext) -> None:
    job, workspace = context.assignment, context.workspace
    checkpoints = context.node.shared_checkpoints(job.job_id)
    if job.stores_checkpoints:
        checkpoints = workspace.checkpoints
        context.variables["GARDU_CHECKPOINT_IS_LOCAL"] = "1"
    make_own(checkpoints, context.node.runtime.job_user)
    context.add_mount(workspace.tmp, "/tmp")
    for folder in (workspace.work, workspace.home, workspace.output):
        context.add_mount(folder, folder.name)
    for file in (workspace.progress_file, workspace.inputs_file):
        context.add_mount(file, file.name)
    context.add_mount(checkpoints, "checkpoints", "GARDU_CHECKPOINT_DIR")
    context.add_mount(workspace.gang, "gang", is_writable=False)
    context.variables |= {
        "GARDU_HOSTFILE": str(context.mounts["gang"].target / HOSTFILE),
        "GARDU_JOB_ID": job.job_id,
        "GARDU_ATTEMPT": str(job.attempt_number),
        "GARDU_SHARD_INDEX": str(job.node_rank),
        "GARDU_SHARD_COUNT": str(job.nodes),
        "GARDU_DEVICES": ",".join(map(str, job.devices)),
    }


def _fetch(context: AttemptContext) -> None:
    job, runtime = context.assignment, context.node.runtime
    if job.code_id:
        staging.stage_code(context)
    for volume in job.volumes:
        staging.stage_volume(context, volume)
    if job.job_folders:
        earlier_jobs.stage(context)
    if runtime.job_user:
        context.workspace.hand_over(runtime.job_user)
    context.image = runtime.fetch_image(job, context.workspace.control, context.stopping)


def _fetch_earlier_files(context: AttemptContext) -> None:
    with scratch.writing_to(context.workspace.disk):
        staging.stage_earlier_files(context)
    collector.pass_over_earlier_files(context.workspace, context.assignment.outputs)
