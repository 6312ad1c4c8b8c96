"""Keeps each run's `quiet_ms`: for how long it has shown no life on this node."""

import asyncio
import time
from collections.abc import Mapping, Sequence

import psutil
import structlog

from gardu.protocol import Phase
from gardu_agent import activity
from gardu_agent.hardware.vendor import Reading
from gardu_agent.life import Life
from gardu_agent.node import Node
from gardu_agent.run import Run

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
            await asyncio.sleep(_PERIOD_SECONDS)
            watched = [run for run in self._runs.values() if _can_hang_unseen(run)]
            self._lives = {run: self._lives.get(run) or self._new_life(run) for run in watched}
            for run, life in self._lives.items():
                await self._look(run, life)
                run.quiet_ms = round(life.quiet_seconds * 1000)

    def _new_life(self, run: Run) -> Life:
        job = run.assignment
        return Life(self._node.gpus_of(job), has_peers=job.nodes * len(job.devices) > 1)

    async def _look(self, run: Run, life: Life) -> None:
        user = self._node.runtime.job_user
        try:
            if life.is_evident(run.workspace.log_file.stat().st_size):
                life.count_as_alive()
                return
            seen = await asyncio.to_thread(lambda: activity.measure(run.processes(), user))
        except (OSError, psutil.Error) as error:
            if not self._has_warned:
                log.warning("a job cannot be watched, so it counts as alive", error=repr(error))
            self._has_warned = True
            life.count_as_alive()
            return
        if seen.processes:
            life.note_activity(seen, time.monotonic())
        else:
            life.count_as_alive()


def _can_hang_unseen(run: Run) -> bool:
    """A replica or a notebook may idle, and a job that reports steps is judged by them."""
    job = run.assignment
    if run.phase != Phase.RUNNING or job.service or job.is_notebook:
        return False
    return run.report().milestones.last_step_ms is None
