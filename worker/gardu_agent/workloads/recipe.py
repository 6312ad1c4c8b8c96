"""Has a recipe check its data and fetch its model before the meter starts."""

import asyncio
from collections.abc import Callable

from gardu.protocol.agent import BAD_INPUT_EXIT_CODE
from gardu.spec.recipes import result_size
from gardu.units import format_seconds
from gardu_agent import context
from gardu_agent.attempts import launch
from gardu_agent.attempts.staging import StagingError
from gardu_agent.runtimes.base import Mount

_REMARK = "[gardu] "


async def prepare(
    helper: context.Chores,
    command: list[str],
    mounts: dict[str, Mount],
    note: Callable[[str], None],
) -> dict[str, Mount]:
    """Return the mount of its model, if it has one."""
    node, job = helper.node, helper.assignment
    if job.hub_model is None:
        await _run(helper, command, mounts, note)
        return {}
    owner = job.org_id, job.hub_model, helper.workspace.view, node.runtime.job_user
    folder = await asyncio.to_thread(node.cache.lend_model, *owner)
    own = {"model": launch.mount(node, folder, "model")}
    try:
        await _run(helper, command, mounts | own, note)
    finally:
        await asyncio.to_thread(node.cache.weigh_model, folder)
    return own


async def _run(
    helper: context.Chores,
    command: list[str],
    mounts: dict[str, Mount],
    note: Callable[[str], None],
) -> None:
    job = helper.assignment
    env = context.operators_variables("HF_ENDPOINT$|HF_HUB_") | {"OMP_NUM_THREADS": "1"}
    given = launch.while_preparing(job, mounts) | job.secrets
    if not helper.node.runtime.hides_gpus:  # So nothing of the customer's may run yet.
        given = {name: value for name, value in given.items() if name == "HF_TOKEN"}
        mounts = {name: mount for name, mount in mounts.items() if name != "packages"}
    env |= given | launch.of_the_job(job, mounts)
    env[result_size.LIMIT_VARIABLE] = str(job.max_output_bytes)
    env[result_size.HAS_GPUS_VARIABLE] = "1" if helper.node.inventory.vendor else ""
    result = await helper.run(command, mounts, env, job.prepare_timeout_seconds)
    for line in result.lines if job.node_rank == 0 else ():
        if line.startswith(_REMARK):
            note(line.removeprefix(_REMARK))
    if result.exit_code == BAD_INPUT_EXIT_CODE:
        raise StagingError("bad_input", "\n".join(result.lines).rpartition("error: ")[2])
    if result.exit_code != 0:
        limit = format_seconds(job.prepare_timeout_seconds)
        problem = "failed" if result.exit_code else f"took more than {limit}"
        raise StagingError("prepare_failed", f"preparing the recipe {problem}.{result.tail}")
