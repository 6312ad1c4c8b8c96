"""Stops a dev machine that nobody and nothing uses. See docs/customers/access.md."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import psutil
import structlog

from gardu.protocol.agent import Phase
from gardu_agent.access import ssh
from gardu_agent.attempts.attempt import Attempt
from gardu_agent.hardware.vendor import Reading
from gardu_agent.health import activity
from gardu_agent.health.activity import Counters
from gardu_agent.health.hangs import may_be_working
from gardu_agent.node import Node
from gardu_agent.workloads.dev_machine import DevMachine

log = structlog.get_logger()

# Each is above what an open editor does by itself: it polls, and sends heartbeats.
_BUSY_CPU_FRACTION = 0.1  # Of one processor.
_BUSY_IO_BYTES_PER_SECOND = 100_000
_BUSY_TRAFFIC_BYTES_PER_SECOND = 256
_STARVED_FRACTION = 0.5  # Of the time, a thread is ready to run and gets no processor.
_WINDOW_SECONDS = 60  # Long, so that a short burst of an editor's counts for little.
_WINDOWS_PER_TIMEOUT = 4  # At least.
_PERIOD_SECONDS = 1


class Use(NamedTuple):
    """What has been done in a machine so far."""

    at: float  # On the monotonic clock.
    processes: Mapping[psutil.Process, Counters]
    connections: int = 0
    traffic_bytes: int = 0
    typed_at_ns: int = 0
    busy_gpu_readings: int = 0


def was_used(before: Use, after: Use) -> bool:
    seconds = after.at - before.at
    cpu_seconds = io_bytes = queued_seconds = 0.0
    for process, counters in after.processes.items():
        earlier = before.processes.get(process, Counters())
        cpu_seconds += counters.cpu_seconds - earlier.cpu_seconds
        io_bytes += max(0, counters.io_bytes - earlier.io_bytes)
        queued_seconds = max(queued_seconds, counters.queued_seconds - earlier.queued_seconds)
    return (
        after.typed_at_ns != before.typed_at_ns
        or after.connections != before.connections
        or after.busy_gpu_readings != before.busy_gpu_readings
        or after.traffic_bytes - before.traffic_bytes > seconds * _BUSY_TRAFFIC_BYTES_PER_SECOND
        or cpu_seconds > seconds * _BUSY_CPU_FRACTION
        or queued_seconds > seconds * _STARVED_FRACTION
        or io_bytes > seconds * _BUSY_IO_BYTES_PER_SECOND
    )


class _Timer:
    def __init__(self) -> None:
        self.idle_seconds = 0.0
        self.busy_gpu_readings = 0
        self.last_use: Use | None = None


class IdleWatcher:
    def __init__(self, node: Node, attempts: Mapping[str, Attempt]) -> None:
        self._node, self._attempts = node, attempts
        self._timers: dict[Attempt, _Timer] = {}

    def note_gpus(self, readings: Sequence[Reading]) -> None:
        for attempt, timer in self._timers.items():
            own = [readings[device] for device in attempt.assignment.devices]
            timer.busy_gpu_readings += any(map(may_be_working, own))

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_PERIOD_SECONDS)
            machines = {
                attempt: attempt.workload
                for attempt in self._attempts.values()
                if attempt.phase == Phase.RUNNING and isinstance(attempt.workload, DevMachine)
            }
            self._timers = {attempt: self._timers.get(attempt) or _Timer() for attempt in machines}
            for attempt, machine in machines.items():
                try:
                    await self._check(attempt, machine, self._timers[attempt])
                except Exception:  # One job's trouble must not end the agent.
                    log.exception("a dev machine was not measured", attempt_id=attempt.id)

    async def _check(self, attempt: Attempt, machine: DevMachine, timer: _Timer) -> None:
        timeout_seconds, before = attempt.assignment.dev_idle_seconds or 0, timer.last_use
        window_seconds = min(_WINDOW_SECONDS, timeout_seconds / _WINDOWS_PER_TIMEOUT)
        if before and time.monotonic() < before.at + window_seconds:
            return
        processes = await asyncio.to_thread(attempt.processes)
        load = await asyncio.to_thread(activity.load, processes, self._node.runtime.job_user)
        timer.last_use = after = Use(
            at=time.monotonic(),
            processes=load,
            connections=machine.connections,
            traffic_bytes=machine.traffic_bytes,
            typed_at_ns=ssh.typed_at_ns(attempt.workspace),
            busy_gpu_readings=timer.busy_gpu_readings,
        )
        if before is None or was_used(before, after):
            timer.idle_seconds = 0
        else:  # If the whole node has stalled, so has the machine's work.
            timer.idle_seconds += min(after.at - before.at, window_seconds + _PERIOD_SECONDS)
        if timer.idle_seconds >= timeout_seconds:
            machine.stop_as_idle(timeout_seconds)
