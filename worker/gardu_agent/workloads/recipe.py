"""A built-in recipe. It checks its data and fetches its model before the meter starts."""

import asyncio
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from gardu.errors import ApiError
from gardu.files.archive import safe_relative_path
from gardu.messages import Message, message_of, verbatim
from gardu.protocol import agent as protocol
from gardu.protocol.message_field import AnyMessage
from gardu.spec.recipes import result_size
from gardu_agent.context import AttemptContext, operator_variables
from gardu_agent.errors import AttemptError, NodeError
from gardu_agent.storage import transfers
from gardu_agent.storage.file_tree import read_from
from gardu_agent.workloads.base import Program, Workload
from gardu_agent.workloads.shell import variables

_NOTE_PREFIX = "[gardu] "
_MOST_REFUSAL_BYTES = 8192


class Recipe(Workload):
    @classmethod
    def of(cls, context: AttemptContext) -> Workload | None:
        return cls(context) if context.assignment.recipe else None

    async def stage(self) -> None:
        if self._context.assignment.reads_outputs:
            await asyncio.to_thread(self._download_outputs)

    async def prepare(self) -> Program:
        context, job, cache = self._context, self._context.assignment, self._context.node.cache
        context.variables[protocol.OPTIONS_VARIABLE] = job.recipe or ""
        folder = None
        if job.hub_model:
            view, user = await asyncio.to_thread(context.cache_view), context.node.runtime.job_user
            model = job.org_id, job.hub_model
            folder = await asyncio.to_thread(cache.model_folder, *model, view, user)
            context.workspace.model_link.symlink_to(folder)
            context.add_mount(folder, "model", "GARDU_MODEL_CACHE_DIR")
        try:
            if job.prepare_command:
                await self._run_preparation(job.prepare_command)
        finally:
            if folder:
                await asyncio.to_thread(cache.record_model_size, folder)
        if folder and context.workspace.disk.exists():  # What it writes from now on is its own.
            overlay = await asyncio.to_thread(context.workspace.disk.add_overlay, "model", folder)
            context.add_mount(overlay, "model", "GARDU_MODEL_CACHE_DIR")
        return Program(job.command)

    def _download_outputs(self) -> None:
        """Those of other jobs, such as the model that one has trained."""
        context, server = self._context, self._context.node.server
        route = f"/v1/agent/attempts/{context.assignment.attempt_id}/outputs"
        folder = context.workspace.home / protocol.OUTPUTS_FOLDER
        try:
            ask = partial(server.call, protocol.OutputsListing, "GET", route)
            for file in transfers.retry(ask, context.stopping).files:
                target = folder / safe_relative_path(file.path)
                target.parent.mkdir(parents=True, exist_ok=True)
                source = f"{route}/{file.id}"
                transfers.download(server, source, target, context.stopping, file.sha256)
        except ApiError as error:
            raise NodeError(Message("agent.model_not_fetched", cause=message_of(error))) from None

    async def _run_preparation(self, command: list[str]) -> None:
        context, limit = self._context, self._context.assignment.prepare_timeout_seconds
        result = await context.run_setup(command, self._preparation_variables(), limit)
        for line in result.lines:
            if line.startswith(_NOTE_PREFIX) and context.assignment.node_rank == 0:
                context.note(line.removeprefix(_NOTE_PREFIX))
        if result.exit_code == protocol.BAD_INPUT_EXIT_CODE:
            problem = "\n".join(result.lines).rpartition("error: ")[2]
            raise AttemptError("bad_input", refusal(context.workspace.home, problem))
        if result.exit_code != 0:
            message = Message("agent.recipe_failed", output=result.tail)
            if result.exit_code is None:
                message = Message("agent.recipe_timed_out", limit=limit, output=result.tail)
            raise AttemptError("prepare_failed", message)

    def _preparation_variables(self) -> dict[str, str]:
        context, job = self._context, self._context.assignment
        known = context.default_variables() | context.variables | context.folder_variables()
        # What such a value extends is known only once the job starts.
        given = {n: v for n, v in job.env.items() if not variables.extends_itself(n, v)}
        given = variables.expand_env(given, known, {}) | job.secrets
        if not context.node.runtime.hides_gpus:  # So nothing of the customer's may run yet.
            given = {name: value for name, value in given.items() if name == "HF_TOKEN"}
        return {
            **operator_variables("HF_ENDPOINT$|HF_HUB_"),
            "OMP_NUM_THREADS": "1",
            **given,
            **context.variables,
            result_size.LIMIT_VARIABLE: str(job.max_output_bytes),
            result_size.HAS_GPUS_VARIABLE: "1" if context.node.inventory.vendor else "",
        }


def refusal(home: Path, logged: str) -> Message:
    """The recipe's own message, if it says exactly what the log does, where secrets are masked."""
    saved = read_from(home / protocol.REFUSAL_FILE, 0, _MOST_REFUSAL_BYTES)
    with suppress(ValueError):  # The job can write anything in this file.
        message: Message = TypeAdapter(AnyMessage).validate_json(saved)
        if str(message) == logged:
            return message
    return verbatim(logged)
