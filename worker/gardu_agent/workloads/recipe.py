"""A built-in recipe. It checks its data and fetches its model before the meter starts."""

import asyncio
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from gardu.messages import Message, verbatim
from gardu.protocol import agent as protocol
from gardu.protocol.message_field import AnyMessage
from gardu.spec.recipes import result_size
from gardu_agent.caches import keeping, lending
from gardu_agent.context import AttemptContext, operator_variables
from gardu_agent.errors import AttemptError
from gardu_agent.storage.file_tree import read_from
from gardu_agent.workloads.base import Program, Workload
from gardu_agent.workloads.shell import variables

_NOTE_PREFIX = "[gardu] "
_MOST_REFUSAL_BYTES = 8192


class Recipe(Workload):
    downloads = False

    @classmethod
    def of(cls, context: AttemptContext) -> Workload | None:
        return cls(context) if context.assignment.recipe else None

    async def prepare(self) -> Program:
        context, job = self._context, self._context.assignment
        context.variables[protocol.OPTIONS_VARIABLE] = job.recipe or ""
        if job.prepare_command:
            await asyncio.to_thread(self._lend_folders)
            await self._run_preparation(job.prepare_command)
            await asyncio.to_thread(self._take_folders_back)
        return Program(job.command)

    def _lend_folders(self) -> None:
        """The preparation writes straight to them, since a model may be larger than its disk."""
        context, job, node = self._context, self._context.assignment, self._context.node
        if job.hub_model:  # On the node's own disk, since it is loaded on the meter.
            lending.lend(context, node.cache, lending.MODEL, job.hub_model)
            folder = context.mounts[lending.mount_name(lending.MODEL)].target
            context.variables["GARDU_MODEL_CACHE_DIR"] = str(folder)
        if node.warm_cache.limit_bytes and not job.service:
            try:
                lending.lend(context, node.warm_cache, lending.TOKENS)
            except OSError as error:
                lending.give_back(context, lending.TOKENS)
                context.note(f"The tokens are not cached: {error.strerror}.")

    def _take_folders_back(self) -> None:
        context = self._context
        leases = keeping.leases_of(context.workspace)
        for kind in leases.keys() & {lending.MODEL, lending.TOKENS}:
            with suppress(OSError):  # The next job to use the folder measures it again.
                keeping.settle(context.node, leases[kind])
        lending.give_back(context, lending.TOKENS)
        if context.assignment.hub_model:
            lending.confine(context, lending.MODEL)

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
            is_own_python = context.assignment.python or context.has_uv_lock
            if is_own_python and "No module named 'gardu'" in result.tail:
                message = Message("agent.recipe_on_another_python")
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
        if tokens := context.mounts.get(lending.mount_name(lending.TOKENS)):
            given[protocol.TOKEN_CACHE_VARIABLE] = str(tokens.target)
            given[protocol.TOKEN_CACHE_BYTES_VARIABLE] = str(context.node.warm_cache.limit_bytes)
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
