"""Turns readings into telemetry: one sample for each GPU, period and attempt."""

from collections import deque
from collections.abc import Iterable
from statistics import fmean

from gardu.protocol.agent import GpuSample
from gardu_agent.hardware.vendor import Reading

_MOST_WAITING = 4096  # While the server is away. The oldest go first.


class _Interval:
    def __init__(self, attempt_id: str | None, start: float, before: Reading | None) -> None:
        self.attempt_id, self.start, self.end = attempt_id, start, start
        self.before = before
        self.readings: list[Reading] = []

    def sample(self, device: int) -> GpuSample:
        readings, seconds = self.readings, min(self.end - self.start, 86400)
        percent = _mean(r.utilisation_percent for r in readings)
        clock = _mean(
            r.clock_mhz and r.max_clock_mhz and r.clock_mhz / r.max_clock_mhz for r in readings
        )
        hottest_c = max((r.temperature_c or 0 for r in readings), default=0)
        return GpuSample(
            device=device,
            attempt_id=self.attempt_id,
            seconds=seconds,
            utilisation_percent=percent and min(percent, 100),
            memory_used_mib=max(filter(None, (r.memory_used_mib for r in readings)), default=None),
            temperature_c=hottest_c if hottest_c > 0 else None,
            energy_joules=self._energy_joules(seconds),
            clock_fraction=clock and min(clock, 1),
            hot_fraction=fmean(r.is_hot for r in readings),
            power_capped_fraction=fmean(r.is_power_capped for r in readings),
        )

    def _energy_joules(self, seconds: float) -> float | None:
        first = self.before.energy_joules if self.before else None
        last = self.readings[-1].energy_joules
        if first is not None and last is not None and first <= last:
            return last - first
        watts = _mean(reading.power_watts for reading in self.readings)
        return watts and watts * seconds


class Sampler:
    """Times are seconds on the monotonic clock."""

    def __init__(self) -> None:
        self.period_seconds = 15.0
        self._open: dict[int, _Interval] = {}
        self._waiting: deque[tuple[float, GpuSample]] = deque(maxlen=_MOST_WAITING)

    def add(self, device: int, attempt_id: str | None, reading: Reading, now: float) -> None:
        """A reading stands for the time since the one before it."""
        interval = self._open.get(device)
        if interval is None:
            self._open[device] = _Interval(attempt_id, now, reading)
            return
        if interval.attempt_id != attempt_id:
            interval = self._renew(device, attempt_id)
        interval.readings.append(reading)
        interval.end = now
        if now - interval.start >= self.period_seconds:
            self._renew(device, attempt_id)

    def latest(self, attempt_id: str, device: int) -> Reading | None:
        interval = self._open.get(device)
        if interval is None or interval.attempt_id != attempt_id:
            return None
        return interval.readings[-1] if interval.readings else interval.before

    def close(self, attempt_id: str, *, keep_open: bool) -> None:
        """The attempt has ended. An idle GPU is still sampled, and an idle slot is not."""
        for device in [
            d for d, interval in self._open.items() if interval.attempt_id == attempt_id
        ]:
            self._renew(device, None)
            if not keep_open:
                del self._open[device]

    def take(self, now: float) -> list[GpuSample]:
        waiting = list(self._waiting)
        self._waiting.clear()
        return [s.model_copy(update={"age_ms": round((now - end) * 1000)}) for end, s in waiting]

    def _renew(self, device: int, attempt_id: str | None) -> _Interval:
        old = self._open[device]
        if old.end > old.start:
            self._waiting.append((old.end, old.sample(device)))
        before = old.readings[-1] if old.readings else old.before
        self._open[device] = _Interval(attempt_id, old.end, before)
        return self._open[device]


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return max(0, fmean(known)) if known else None
