"""Tells a job that works in silence from one that hangs. See docs/faults.md."""

from collections.abc import Sequence

from gardu_agent.hardware.vendor import Gpu, Reading
from gardu_agent.health.activity import Activity, Counters
from gardu_agent.network.tcp_counters import Traffic

_BUSY_CPU_FRACTION = 0.03  # Of one processor. A deadlocked rank's polling takes 0.002.
_STARVED_FRACTION = 0.5  # Of the time, a thread is ready to run and gets no processor.
_HEARTBEAT_BYTES_PER_SECOND = 256
_SLEEP_LOOP_BYTES_PER_SECOND = 64 * 1024  # Each start of `sleep` reads a few kilobytes.
_SPINNING_PERCENT = 99
_SPINNING_POWER_FRACTION = 0.5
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


def _may_be_working(reading: Reading) -> bool:
    if reading.utilisation_percent is None:  # A MIG slice, for one.
        return reading.memory_used_mib is None or reading.memory_used_mib >= _CONTEXT_MIB
    return reading.utilisation_percent > 0


class Life:
    """One attempt's on one node. Times are seconds on the monotonic clock."""

    def __init__(self, gpus: Sequence[Gpu], *, has_peers: bool) -> None:
        self.quiet_seconds = 0.0  # Only time that lies between two looks.
        self._gpus = gpus
        self._has_peers = has_peers  # Or no GPU can be waiting in a collective.
        self._gpu_is_working = self._gpu_has_worked = False
        self._spinning: set[int] = set()
        self._log_bytes = 0
        self._last_look: tuple[Activity, float] | None = None

    def note_gpus(self, readings: Sequence[Reading]) -> None:
        """A reading stands until the next."""
        self._spinning, self._gpu_is_working = set(), False
        for place, (gpu, reading) in enumerate(zip(self._gpus, readings, strict=True)):
            if self._has_peers and is_spinning(gpu, reading):
                self._spinning.add(place)
            elif _may_be_working(reading):
                self._gpu_is_working = self._gpu_has_worked = True

    def is_evident(self, log_bytes: int) -> bool:
        """Whether there has been output or work on a GPU, so that no process needs reading."""
        is_evident = log_bytes != self._log_bytes or self._gpu_has_worked
        self._log_bytes, self._gpu_has_worked = log_bytes, self._gpu_is_working
        return is_evident

    def count_as_alive(self) -> None:
        self.quiet_seconds, self._last_look = 0, None

    def note_activity(self, activity: Activity, now: float) -> None:
        last_look, self._last_look = self._last_look, (activity, now)
        if last_look is None:
            return
        before, seconds = last_look[0], now - last_look[1]
        if _has_moved_data(before, activity, seconds) or self._computes(before, activity, seconds):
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
        moved = _since(before.connections[inode], traffic)
        # A heartbeat is small, and is answered. However slow a download is, it goes one way.
        is_heartbeat = all(moved) and sum(moved) < seconds * _HEARTBEAT_BYTES_PER_SECOND
        if any(moved) and not is_heartbeat:
            return True
    # These are packets, so a transfer shows both ways, and a neighbour's broadcast only one.
    return all(_since(before.own_network, after.own_network))


def _since(before: Traffic, after: Traffic) -> Traffic:
    return Traffic(
        after.sent_bytes - before.sent_bytes, after.received_bytes - before.received_bytes
    )
