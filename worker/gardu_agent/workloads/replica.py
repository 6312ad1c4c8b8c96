"""What an attempt does besides, when it is the first node of an endpoint's replica."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from gardu.protocol.agent import Assignment, Failure, Service
from gardu_agent.network.engine_client import Engine
from gardu_agent.network.relay import Relay
from gardu_agent.node import Node
from gardu_agent.storage.workspace import Workspace

_DRAINING_SHARE = 0.8  # Of a grace period. The rest is for the engine to exit.


class Replica:
    def __init__(
        self,
        node: Node,
        job: Assignment,
        service: Service,
        workspace: Workspace,
        processes: Callable[[], list[psutil.Process]],
        on_change: Callable[[], None],
        on_failure: Callable[[Failure], None],
    ) -> None:
        url = f"{node.server.websocket_url}/v1/agent/attempts/{job.attempt_id}/tunnel"
        engine = Engine(job, workspace, node.runtime, processes)
        self.relay = Relay(service, engine, url, node.server.api_key, on_change)
        self._serving = asyncio.create_task(self.relay.serve(on_failure))
        self._draining: asyncio.Task[None] | None = None

    def stop_when_drained(self, grace_seconds: float, stop: Callable[[float], None]) -> None:
        """The wait comes out of the grace period, so the attempt ends no later for it."""

        async def drain_then_stop() -> None:
            deadline = time.monotonic() + grace_seconds
            with suppress(TimeoutError):
                await asyncio.wait_for(self.relay.drain(), grace_seconds * _DRAINING_SHARE)
            stop(deadline - time.monotonic())

        self._draining = self._draining or asyncio.create_task(drain_then_stop())

    async def close(self) -> None:
        tasks = [task for task in (self._serving, self._draining) if task]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
