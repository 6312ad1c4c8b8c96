"""A replica of an endpoint: a command or a recipe, whose first node takes the requests."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from gardu.protocol.access import REPLICA, SERVICE
from gardu.protocol.agent import Failure, Service
from gardu.protocol.streams import Stream
from gardu_agent.context import AttemptContext
from gardu_agent.workloads.base import Program, Workload
from gardu_agent.workloads.command import Command
from gardu_agent.workloads.engine import Engine
from gardu_agent.workloads.recipe import Recipe

_DRAINING_SHARE = 0.8  # Of a grace period. The rest is for the engine to exit.


class Replica(Workload):
    may_idle = is_service = True
    saves_checkpoints = False

    def __init__(self, context: AttemptContext, service: Service) -> None:
        super().__init__(context)
        self._service = service
        self._program = Recipe.of(context) or Command(context)
        self.brings_engine = isinstance(self._program, Recipe)
        self.downloads = self._program.downloads
        self._engine = Engine(context, service)
        self._draining: asyncio.Task[None] | None = None

    @classmethod
    def of(cls, context: AttemptContext) -> Workload | None:
        service = context.assignment.service
        return cls(context, service) if service else None

    async def prepare(self) -> Program:
        context, service = self._context, self._service
        program = await self._program.prepare()
        context.variables["GARDU_ENDPOINT"] = service.endpoint
        if service.has_port:
            context.variables["PORT"] = str(service.port or context.reserve_port())
            context.workspace.port_file.write_text(context.variables["PORT"])
        return program

    async def run_beside(self, fail: Callable[[Failure], None]) -> None:
        if self.needs_links and not self._context.stopping.is_set():
            fail(await self._engine.watch_health())

    @property
    def needs_links(self) -> bool:
        return self._context.assignment.node_rank == 0

    async def serve_stream(self, stream: Stream) -> None:
        if stream.target == SERVICE:
            await self._engine.carry(stream)
        elif stream.target == REPLICA:
            await self._engine.report_to(stream)
        else:
            await super().serve_stream(stream)

    @property
    def is_serving(self) -> bool:
        return self._engine.is_serving

    def follow_assignment(self) -> None:
        if self._context.assignment.is_retiring:
            self._engine.leave()

    def stop(self, grace_seconds: float) -> None:
        if not grace_seconds:
            super().stop(grace_seconds)
        elif self._draining is None:
            self._draining = asyncio.create_task(self._drain_then_stop(grace_seconds))

    def failed_lines(self) -> list[tuple[int, str]]:
        return self._program.failed_lines()

    async def _drain_then_stop(self, grace_seconds: float) -> None:
        """The wait comes out of the grace period, so the attempt ends no later for it."""
        deadline = time.monotonic() + grace_seconds
        with suppress(TimeoutError):
            await asyncio.wait_for(self._engine.drain(), grace_seconds * _DRAINING_SHARE)
        super().stop(deadline - time.monotonic())
