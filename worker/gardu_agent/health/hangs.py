"""Tells a job that works in silence from one that hangs. See docs/customers/faults.md."""

import asyncio
import time
from collections.abc import Mapping, Sequence

import structlog

from gardu.protocol.agent import Phase
from gardu_agent.attempts.attempt import Attempt
from gardu_agent.hardware.vendor import Gpu, Reading
from gardu_agent.health import activity
from gardu_agent.health.activity import Activity, Counters
from gardu_agent.node import Node

log = structlog.get_logger()

_BUSY_CPU_FRACTION = 0.03  # Of one processor. A deadlocked rank's polling takes 0.002.
_STARVED_FRACTION = 0.5  # Of the time, a thread is ready to run and gets no processor.
_HEARTBEAT_BYTES_PER_SECOND = 256
_SLEEP_LOOP_BYTES_PER_SECOND = 64 * 1024  # Each start of `sleep` reads a few kilobytes.
_SPINNING_PERCENT = 99
_SPINNING_POWER_FRACTION = 0.5
_PERIOD_SECONDS = 2
_CONTEXT_MIB = 64  # With less in use, no process has started CUDA on a GPU.


def is_spinning(gpu: Gpu, reading: Reading) -> bool:
    """A kernel that waits for a peer is always running, moves no memory and draws little power."""
    if reading.power_watts is None or gpu.power_limit_watts is None:
        return False
    return (
        (reading.utilisation_percent or 0) >= _SPINNING_PERCENT
        and reading.memory_busy_percent == 0
        and reading.power_watts < gpu.power_limit_watts * _SPINNING_POWER_FRACTION
    )


def may_be_working(reading: Reading) -> bool:
    if reading.utilisation_percent is None:  # A MIG slice, for one.
        return reading.memory_used_mib is None or reading.memory_used_mib >= _CONTEXT_MIB
    return reading.utilisation_percent > 0


class QuietTimer:
    """For how long an attempt has done nothing on this node, on the monotonic clock."""

    def __init__(self, gpus: Sequence[Gpu], *, has_peers: bool) -> None:
        self.quiet_seconds = 0.0  # Only time that lies between two samples.
        self._gpus = gpus
        self._has_peers = has_peers  # Or no GPU can be waiting in a collective.
        self._gpu_is_working = self._gpu_has_worked = False
        self._spinning: set[int] = set()
        self._log_bytes = 0
        self._last_sample: tuple[Activity, float] | None = None

    def note_gpus(self, readings: Sequence[Reading]) -> None:
        """A reading stands until the next."""
        self._spinning, self._gpu_is_working = set(), False
        for place, (gpu, reading) in enumerate(zip(self._gpus, readings, strict=True)):
            if self._has_peers and is_spinning(gpu, reading):
                self._spinning.add(place)
            elif may_be_working(reading):
                self._gpu_is_working = self._gpu_has_worked = True

    def has_visible_work(self, log_bytes: int) -> bool:
        """Whether there has been output or work on a GPU, so that no process needs reading."""
        has_visible_work = log_bytes != self._log_bytes or self._gpu_has_worked
        self._log_bytes, self._gpu_has_worked = log_bytes, self._gpu_is_working
        return has_visible_work

    def reset(self) -> None:
        self.quiet_seconds, self._last_sample = 0, None

    def note_activity(self, after: Activity, now: float) -> None:
        last_sample, self._last_sample = self._last_sample, (after, now)
        if last_sample is None:
            return
        before, seconds = last_sample[0], now - last_sample[1]
        if _has_moved_data(before, after, seconds) or self._computes(before, after, seconds):
            self.quiet_seconds = 0
        else:
            self.quiet_seconds += seconds

    def _computes(self, before: Activity, after: Activity, seconds: float) -> bool:
        """Each spinning GPU explains one busy process: the rank that waits for it."""
        busy = []
        for process, counters in after.processes.items():
            earlier = before.processes.get(process, Counters())
            used = (counters.cpu_seconds - earlier.cpu_seconds) / seconds
            queued = (counters.queued_seconds - earlier.queued_seconds) / seconds
            if used > _BUSY_CPU_FRACTION or queued > _STARVED_FRACTION:
                busy.append(counters)
        local_ranks = {counters.local_rank for counters in busy if counters.local_rank is not None}
        return len(busy) > len(self._spinning) or not local_ranks <= self._spinning


def _has_moved_data(before: Activity, after: Activity, seconds: float) -> bool:
    for process, counters in after.processes.items():
        earlier = before.processes.get(process, Counters())
        if counters.io_bytes != earlier.io_bytes:
            return True
        read_bytes = counters.shell_read_bytes - earlier.shell_read_bytes
        if read_bytes > seconds * _SLEEP_LOOP_BYTES_PER_SECOND:
            return True
    if before.connections.keys() != after.connections.keys():
        return True
    for inode, traffic in after.connections.items():
        moved = traffic.since(before.connections[inode])
        # A heartbeat is small, and is answered. However slow a download is, it goes one way.
        is_heartbeat = all(moved) and sum(moved) < seconds * _HEARTBEAT_BYTES_PER_SECOND
        if any(moved) and not is_heartbeat:
            return True
    # These are packets, so a transfer shows both ways, and a neighbour's broadcast only one.
    return all(after.own_network.since(before.own_network))


class HangWatcher:
    """Keeps each attempt's `quiet_ms`, by which the server decides that it hangs."""

    def __init__(self, node: Node, attempts: Mapping[str, Attempt]) -> None:
        self._node, self._attempts = node, attempts
        self._timers: dict[Attempt, QuietTimer] = {}
        self._has_warned = False

    def note_gpus(self, readings: Sequence[Reading]) -> None:
        for attempt, timer in self._timers.items():
            timer.note_gpus([readings[device] for device in attempt.assignment.devices])

    async def watch(self) -> None:
        while True:
            running = [one for one in self._attempts.values() if one.phase == Phase.RUNNING]
            watched = [attempt for attempt in running if not attempt.workload.may_idle]
            self._timers = {one: self._timers.get(one) or self._new_timer(one) for one in watched}
            await asyncio.gather(asyncio.sleep(_PERIOD_SECONDS), *map(self._check, watched))

    def _new_timer(self, attempt: Attempt) -> QuietTimer:
        job = attempt.assignment
        return QuietTimer(self._node.gpus_of(job), has_peers=job.nodes * len(job.devices) > 1)

    async def _check(self, attempt: Attempt) -> None:
        timer = self._timers[attempt]
        try:
            if await self._is_active(attempt, timer):
                timer.reset()
        except Exception as error:  # One job's trouble must not end the agent.
            if not self._has_warned:
                log.warning("a job cannot be watched, so it counts as alive", error=repr(error))
            self._has_warned = True
            timer.reset()
        attempt.quiet_ms = round(timer.quiet_seconds * 1000)

    async def _is_active(self, attempt: Attempt, timer: QuietTimer) -> bool:
        """Other than in its counters, which `timer` weighs."""
        if attempt.report().milestones.last_step_ms is not None:
            return True  # The server judges it by its steps.
        if timer.has_visible_work(attempt.workspace.log_file.stat().st_size):
            return True
        processes, user = await asyncio.to_thread(attempt.processes), self._node.runtime.job_user
        seen = await asyncio.to_thread(activity.measure, processes, user, attempt.namespace)
        if not seen.processes:
            return True
        timer.note_activity(seen, time.monotonic())
        if timer.quiet_seconds:
            watch = activity.opens_something
            return await asyncio.to_thread(watch, processes, user, _PERIOD_SECONDS)
        return False
