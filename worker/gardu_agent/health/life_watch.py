"""Keeps each run's `quiet_ms`: for how long it has shown no life on this node."""

import asyncio
import time
from collections.abc import Mapping, Sequence

import structlog

from gardu.protocol.agent import Phase
from gardu_agent.attempts.attempt import Run
from gardu_agent.hardware.vendor import Reading
from gardu_agent.health import activity
from gardu_agent.health.hangs import Life
from gardu_agent.node import Node

log = structlog.get_logger()

_PERIOD_SECONDS = 2


class LifeWatch:
    def __init__(self, node: Node, runs: Mapping[str, Run]) -> None:
        self._node, self._runs = node, runs
        self._lives: dict[Run, Life] = {}
        self._has_warned = False

    def note_gpus(self, readings: Sequence[Reading]) -> None:
        for run, life in self._lives.items():
            life.note_gpus([readings[device] for device in run.assignment.devices])

    async def watch(self) -> None:
        while True:
            watched = [run for run in self._runs.values() if _can_hang_unseen(run)]
            self._lives = {run: self._lives.get(run) or self._new_life(run) for run in watched}
            await asyncio.gather(asyncio.sleep(_PERIOD_SECONDS), *map(self._look, watched))

    def _new_life(self, run: Run) -> Life:
        job = run.assignment
        return Life(self._node.gpus_of(job), has_peers=job.nodes * len(job.devices) > 1)

    async def _look(self, run: Run) -> None:
        life = self._lives[run]
        try:
            if await self._shows_life(run, life):
                life.count_as_alive()
        except Exception as error:  # One job's trouble must not end the agent.
            if not self._has_warned:
                log.warning("a job cannot be watched, so it counts as alive", error=repr(error))
            self._has_warned = True
            life.count_as_alive()
        run.quiet_ms = round(life.quiet_seconds * 1000)

    async def _shows_life(self, run: Run, life: Life) -> bool:
        """Other than in its counters, which `life` weighs."""
        if run.report().milestones.last_step_ms is not None:
            return True  # The server judges it by its steps.
        if life.is_evident(run.workspace.log_file.stat().st_size):
            return True
        processes, user = await asyncio.to_thread(run.processes), self._node.runtime.job_user
        seen = await asyncio.to_thread(activity.measure, processes, user)
        if not seen.processes:
            return True
        life.note_activity(seen, time.monotonic())
        if life.quiet_seconds:
            watch = activity.opens_something
            return await asyncio.to_thread(watch, processes, user, _PERIOD_SECONDS)
        return False


def _can_hang_unseen(run: Run) -> bool:
    """A replica or a notebook may idle."""
    job = run.assignment
    return run.phase == Phase.RUNNING and not (job.service or job.is_notebook)
