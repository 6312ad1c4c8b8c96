"""Finds the waste in a job's telemetry. Pure arithmetic."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from gardu.messages import Language, Message, sentences
from gardu.models import Advice
from gardu.protocol.agent import GpuSample

_IDLE_PERCENT = 5
_STARVED_PERCENT = 70
_FEWEST_SAMPLES = 6  # Any job idles while it starts.
_LEAST_SHARE = {"gpus_idle": 0.1, "starved_for_data": 0.1, "throttled": 0.02, "straggler": 0.05}


@dataclass
class Tally:
    """One GPU through one attempt."""

    samples: int = 0
    seconds: float = 0
    energy_joules: float | None = None
    idle_seconds: float = 0
    idle_streak_seconds: float = 0  # Up to now.
    working_seconds: float = 0  # Measured, and not idle. The rest are shares of it.
    busy_seconds: float = 0
    clock_seconds: float = 0  # Weighted by its clock's fraction of the top speed.
    starved_seconds: float = 0
    throttled_seconds: float = 0

    def add(self, sample: GpuSample) -> None:
        seconds, percent = sample.seconds, sample.utilisation_percent
        self.samples += 1
        self.seconds += seconds
        if sample.energy_joules is not None:
            self.energy_joules = (self.energy_joules or 0) + sample.energy_joules
        is_idle = percent is not None and percent < _IDLE_PERCENT
        self.idle_streak_seconds = self.idle_streak_seconds + seconds if is_idle else 0
        if is_idle:
            self.idle_seconds += seconds
        elif percent is not None:
            busy_seconds, clock = seconds * percent / 100, sample.clock_fraction or 1
            self.working_seconds += seconds
            self.busy_seconds += busy_seconds
            self.clock_seconds += seconds * clock
            self.starved_seconds += seconds - busy_seconds if percent < _STARVED_PERCENT else 0
            self.throttled_seconds += busy_seconds * sample.hot_fraction * (1 - clock)


Gpu = tuple[str, int]  # Its node's name, and its number there.


class Run(NamedTuple):
    """One attempt."""

    tallies: Mapping[Gpu, Tally]
    paid_idr: int
    is_gang: bool  # Its GPUs wait for each other.
    has_gpus: bool  # Of `cpu` slots, only idleness means anything.


def advise(runs: Sequence[Run], language: Language) -> list[Advice]:
    tallies = [tally for run in runs for tally in run.tallies.values()]
    if max((tally.samples for tally in tallies), default=0) < _FEWEST_SAMPLES:
        return []
    lost_ms, lost_idr = Counter[str](), Counter[str]()
    gpu_at_fault: dict[str, Gpu] = {}
    for run in runs:
        run_seconds = sum(tally.seconds for tally in run.tallies.values())
        for code, seconds, gpu in _losses(run) if run.tallies else ():
            lost_ms[code] += round(seconds * 1000)
            lost_idr[code] += int(run.paid_idr * seconds / run_seconds)
            if gpu and seconds:
                gpu_at_fault[code] = gpu
    found = []
    for code, milliseconds in lost_ms.most_common():
        share = milliseconds / 1000 / sum(tally.seconds for tally in tallies)
        if share >= _LEAST_SHARE[code]:
            node, device = gpu_at_fault.get(code, (None, None))
            problem = Message(f"fleet.advice_{code}", share=share, node=node, device=device)
            cost = Message("fleet.wasted", amount_idr=lost_idr[code])
            text = sentences(problem, cost).render(language)
            found.append(Advice(code=code, message=text, wasted_idr=lost_idr[code]))
    return found


def _losses(run: Run) -> Iterator[tuple[str, float, Gpu | None]]:
    """Each kind of loss in GPU-seconds, with the GPU at fault. No second is counted twice."""
    tallies = run.tallies
    yield "gpus_idle", sum(tally.idle_seconds for tally in tallies.values()), None
    if not run.has_gpus:
        return
    yield "starved_for_data", sum(tally.starved_seconds for tally in tallies.values()), None
    hottest = max(tallies, key=lambda gpu: tallies[gpu].throttled_seconds)
    yield "throttled", sum(tally.throttled_seconds for tally in tallies.values()), hottest
    if run.is_gang:
        yield from _straggler(tallies)


def _straggler(tallies: Mapping[Gpu, Tally]) -> Iterator[tuple[str, float, Gpu]]:
    """A GPU that waits in a collective spins and looks busy, so the slow one is the least busy."""
    working = {gpu: t for gpu, t in tallies.items() if t.working_seconds > t.seconds / 2}
    paces = {
        gpu: t.busy_seconds * t.clock_seconds / t.working_seconds**2 for gpu, t in working.items()
    }
    if len(paces) < 2:
        return
    slowest = min(paces, key=paces.__getitem__)
    peers = [tally for gpu, tally in working.items() if gpu != slowest]
    lag = 1 - paces[slowest] / median(pace for gpu, pace in paces.items() if gpu != slowest)
    if lag < 0.15 or median(t.busy_seconds / t.working_seconds for t in peers) < 0.9:
        return
    yield "straggler", lag * sum(t.busy_seconds - t.throttled_seconds for t in peers), slowest
