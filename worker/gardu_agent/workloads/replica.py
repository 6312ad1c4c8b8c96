"""A replica of an endpoint: a command or a recipe, to which its first node relays requests."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

import structlog

from gardu.protocol.agent import Failure, Service
from gardu_agent.context import AttemptContext
from gardu_agent.errors import agent_failure
from gardu_agent.workloads.base import Program, Workload
from gardu_agent.workloads.command import Command
from gardu_agent.workloads.recipe import Recipe

if TYPE_CHECKING:  # It imports aiohttp, which is large and which only a replica needs.
    from gardu_agent.network.relay import Relay

log = structlog.get_logger()

_DRAINING_SHARE = 0.8  # Of a grace period. The rest is for the engine to exit.


class Replica(Workload):
    may_idle = is_service = True
    saves_checkpoints = False

    def __init__(self, context: AttemptContext, service: Service) -> None:
        super().__init__(context)
        self._service = service
        self._engine = Recipe.of(context) or Command(context)
        self.brings_engine = isinstance(self._engine, Recipe)
        self.downloads = self._engine.downloads
        self._relay: Relay | None = None
        self._draining: asyncio.Task[None] | None = None

    @classmethod
    def of(cls, context: AttemptContext) -> Workload | None:
        service = context.assignment.service
        return cls(context, service) if service else None

    async def stage(self) -> None:
        await asyncio.to_thread(import_module, "gardu_agent.network.relay")  # Not on the meter.

    async def prepare(self) -> Program:
        context, service = self._context, self._service
        program = await self._engine.prepare()
        context.variables["GARDU_ENDPOINT"] = service.endpoint
        if service.has_port:
            context.variables["PORT"] = str(service.port or context.reserve_port())
            context.workspace.port_file.write_text(context.variables["PORT"])
        return program

    async def run_beside(self, fail: Callable[[Failure], None]) -> None:
        job = self._context.assignment
        if job.node_rank or self._context.stopping.is_set():
            return
        try:
            self._relay = self._new_relay()
        except Exception as error:  # It could never take a request.
            log.exception("a replica could not be set up", attempt_id=job.attempt_id)
            fail(agent_failure(error))
            return
        await self._relay.serve(fail)

    @property
    def is_serving(self) -> bool:
        return bool(self._relay and self._relay.is_serving)

    def follow_assignment(self) -> None:
        if self._relay and self._context.assignment.is_retiring:
            self._relay.leave()

    def stop(self, grace_seconds: float) -> None:
        if not (self._relay and grace_seconds):
            super().stop(grace_seconds)
        elif self._draining is None:
            self._draining = asyncio.create_task(self._drain_then_stop(self._relay, grace_seconds))

    def failed_lines(self) -> list[tuple[int, str]]:
        return self._engine.failed_lines()

    def _new_relay(self) -> "Relay":
        from gardu_agent.network.engine_client import EngineClient
        from gardu_agent.network.relay import Relay

        context, job, server = self._context, self._context.assignment, self._context.node.server
        is_alone = context.node.runtime.is_single_use
        engine = EngineClient(context.workspace, context.supervisor.processes, is_alone=is_alone)
        url = f"{server.websocket_url}/v1/agent/attempts/{job.attempt_id}/tunnel"
        return Relay(self._service, engine, url, server.api_key, context.on_change)

    async def _drain_then_stop(self, relay: "Relay", grace_seconds: float) -> None:
        """The wait comes out of the grace period, so the attempt ends no later for it."""
        deadline = time.monotonic() + grace_seconds
        with suppress(TimeoutError):
            await asyncio.wait_for(relay.drain(), grace_seconds * _DRAINING_SHARE)
        super().stop(deadline - time.monotonic())
