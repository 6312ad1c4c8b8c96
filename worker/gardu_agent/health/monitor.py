"""Watches the GPUs: measures them, and keeps the node's condition."""

import asyncio
import threading
import time
from collections.abc import Callable, Mapping, Sequence

import structlog

from gardu.messages import Message
from gardu.protocol.agent import Condition, Failure, GpuSample, Phase, SelfTest
from gardu_agent.attempts.attempt import Attempt
from gardu_agent.hardware import faults, infiniband
from gardu_agent.hardware.faults import Baseline
from gardu_agent.hardware.sampler import Sampler
from gardu_agent.hardware.vendor import Fault, Reading, Vendor
from gardu_agent.health import occupancy, pressure, self_test
from gardu_agent.health.hangs import HangWatcher
from gardu_agent.health.idleness import IdleWatcher
from gardu_agent.limits import resources
from gardu_agent.node import Node

log = structlog.get_logger()

_TICK_SECONDS = 0.5
_SLOT_POLL_SECONDS = 5
_RETRAIN_SECONDS = 2  # A link may be down for a moment while it retrains.
_DRIVER_TIMEOUT_SECONDS = 60
_FABRIC_WAIT_SECONDS = 180
_FREEING_SECONDS = 20
_DRIVER_HANGS = Fault(Message("agent.driver_hangs"))
_DriverAnswer = tuple[list[Fault], list[Reading] | None]


class Monitor:
    def __init__(
        self, node: Node, attempts: Mapping[str, Attempt], on_change: Callable[[], None]
    ) -> None:
        self.sampler = Sampler()
        self.wanted_test_id: str | None = None
        self._node, self._attempts, self._on_change = node, attempts, on_change
        self._baseline = Baseline(node.data_dir)
        self._faults: list[Fault] = []  # They stand until a self-test has passed.
        self._down_since: dict[Fault, float] = {}
        self._polling: asyncio.Future[_DriverAnswer] | None = None
        self._self_test: SelfTest | None = None
        self._processor_seconds: dict[str, tuple[float, float]] = {}  # By attempt, with its time.
        self._lock = asyncio.Lock()
        self.hangs = HangWatcher(node, attempts)
        self.idleness = IdleWatcher(node, attempts)

    @property
    def condition(self) -> Condition:
        fault = self._faults[0].what if self._faults else None
        return Condition(
            fault=fault, self_test=self._self_test, cached_volume_ids=self._node.cache.volume_ids
        )

    def is_disk_crowded(self) -> bool:
        return pressure.is_crowded_by_deliveries(self._node, self._attempts.values())

    def take_samples(self, ended_attempt_ids: list[str]) -> list[GpuSample]:
        for attempt_id in ended_attempt_ids:
            self.sampler.close(attempt_id, keep_open=self._node.inventory.vendor is not None)
        return self.sampler.take(time.monotonic())

    def latest_reading(self, attempt_id: str, device: int) -> Reading | None:
        return self.sampler.latest(attempt_id, device)

    async def check_at_start(self) -> None:
        """Before any GPU is offered. CUDA has started for any job that was adopted.

        Those jobs must not wait on a probe for their node to be heard, nor share a GPU with one.
        """
        node = self._node
        if node.inventory.vendor is None:
            return
        idle = range(0 if self._attempts else node.inventory.count)
        await self.check()
        deadline = time.monotonic() + _FABRIC_WAIT_SECONDS
        while True:
            found = await asyncio.to_thread(
                self_test.faults_at_start, node.runtime, node.inventory, idle
            )
            is_early = any(fault.awaits_fabric for fault in found)
            if not is_early or time.monotonic() > deadline:
                break
            # After a boot, CUDA does not start until the NVSwitches have been set up.
            log.info("waiting for the fabric manager", fault=str(found[0].what))
        self._add_faults(found)

    async def await_free_gpus(
        self, devices: Sequence[int], give_up: threading.Event
    ) -> Failure | None:
        """Before a job starts on them. The driver may still be freeing what the last job held."""
        node, deadline = self._node, time.monotonic() + _FREEING_SECONDS
        while node.inventory.vendor and devices and not give_up.is_set():
            looking = asyncio.to_thread(occupancy.faults, node.runtime, node.inventory, devices)
            try:
                found = await asyncio.wait_for(looking, _DRIVER_TIMEOUT_SECONDS)
            except TimeoutError:
                return _failure(_DRIVER_HANGS)
            if not found:
                break
            if time.monotonic() > deadline:
                self._add_faults(found)
                message = Message("agent.gpu_not_free", fault=found[0].what)
                return Failure(code="gpu_error", message=message, platform_fault=True)
            await asyncio.sleep(_TICK_SECONDS)
        return None

    async def probe_gpus(self, devices: Sequence[int]) -> Failure | None:
        """Start CUDA on those that no job holds. Raise `OSError` if that cannot be tried."""
        node = self._node
        if node.inventory.vendor is None:
            return None
        # A new agent reads an old attempt's failure again, when its GPUs may have a new job.
        idle = set(devices)
        for attempt in self._attempts.values():
            if idle.intersection(attempt.assignment.devices) and attempt.processes():
                idle -= set(attempt.assignment.devices)
        found = await asyncio.to_thread(
            self_test.probe_faults, node.runtime, node.inventory, sorted(idle)
        )
        self._add_faults(found)
        return _failure(found[0]) if found else None

    async def doubts_gpus(self, devices: Sequence[int]) -> bool:
        """Probe a kept job's unused GPUs. It could sway the result, so this is no verdict."""
        runtime, inventory = self._node.runtime, self._node.inventory
        unused = await asyncio.to_thread(occupancy.unused, inventory, devices)
        try:
            return bool(await asyncio.to_thread(self_test.probe_faults, runtime, inventory, unused))
        except OSError:
            return False

    async def watch(self) -> None:
        vendor, read_at = self._node.inventory.vendor, 0.0
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            poll_seconds = vendor.poll_seconds if vendor else _SLOT_POLL_SECONDS
            is_due = time.monotonic() - read_at >= min(poll_seconds, self.sampler.period_seconds)
            read_at = time.monotonic() if is_due else read_at
            await self.check(reads=is_due)
            if is_due and not vendor:
                self._measure_slots()
            await self._test_if_asked()

    async def recheck(self) -> None:
        """After a job's crash, which a link that has only just gone down may explain."""
        await self.check()
        if any(fault not in self._faults for fault in self._down_since):
            await asyncio.sleep(_RETRAIN_SECONDS)
            await self.check()

    async def check(self, *, reads: bool = True) -> None:
        """Stop the jobs on hardware that has failed."""
        vendor = self._node.inventory.vendor
        if vendor is None:
            return
        async with self._lock:
            found = await self._poll_driver(vendor, reads)
        self._add_faults(found)
        for fault in self._faults:
            for attempt in self._attempts.values():
                if attempt.phase < Phase.EXITED and _affects(fault, attempt):
                    attempt.stop(0, _failure(fault))

    def _add_faults(self, found: list[Fault]) -> None:
        new = [fault for fault in dict.fromkeys(found) if fault not in self._faults]
        if new:
            log.warning("the node leaves service", fault=str(new[0].what))
            self._faults += new
            self._on_change()

    async def _poll_driver(self, vendor: Vendor, reads: bool) -> list[Fault]:
        gpus = self._node.inventory.gpus
        if self._polling and not self._polling.done():
            return [_DRIVER_HANGS]
        self._polling = asyncio.get_running_loop().run_in_executor(
            None, lambda: (vendor.errors(gpus), vendor.read(gpus) if reads else None)
        )
        await asyncio.wait([self._polling], timeout=_DRIVER_TIMEOUT_SECONDS)
        if not self._polling.done():
            return [_DRIVER_HANGS]
        errors, readings = self._polling.result()
        return errors + (self._take_readings(readings) if readings else [])

    def _take_readings(self, readings: list[Reading]) -> list[Fault]:
        now, ports = time.monotonic(), infiniband.ports()
        running = [one for one in self._attempts.values() if one.phase == Phase.RUNNING]
        owners = {device: one.id for one in running for device in one.assignment.devices}
        for device, reading in enumerate(readings):
            self.sampler.add(device, owners.get(device), reading, now)
        self.hangs.note_gpus(readings)
        self.idleness.note_gpus(readings)
        self._baseline.learn(readings, ports)
        seen = list(faults.find(readings, ports, self._baseline))
        self._down_since = {f: self._down_since.get(f, now) for f in seen if f.is_link}
        return [f for f in seen if not f.is_link or now - self._down_since[f] >= _RETRAIN_SECONDS]

    def _measure_slots(self) -> None:
        """A slot stands for one processor, and a job's work fills its slots in order."""
        before, self._processor_seconds = self._processor_seconds, {}
        for attempt_id, attempt in self._attempts.items():
            if attempt.phase != Phase.RUNNING or not attempt.assignment.devices:
                continue
            now = time.monotonic()
            seconds, resident_bytes = resources.consumption_of(attempt.processes())
            self._processor_seconds[attempt_id] = seconds, now
            earlier_seconds, then = before.get(attempt_id, (seconds, now - 1))
            # Less than before means that a process has gone, which is no idleness.
            busy = abs(seconds - earlier_seconds) / (now - then)
            memory_mib = resident_bytes // 2**20 // len(attempt.assignment.devices)
            for place, device in enumerate(attempt.assignment.devices):
                reading = Reading(100 * max(0, min(1, busy - place)), memory_mib)
                self.sampler.add(device, attempt_id, reading, now)
        for attempt_id in before.keys() - self._processor_seconds.keys():
            self.sampler.close(attempt_id, keep_open=False)

    async def _test_if_asked(self) -> None:
        test_id = self.wanted_test_id
        # A job with no GPU outlives the fault, and would keep every GPU here out of service.
        with_gpus = [attempt for attempt in self._attempts.values() if attempt.assignment.devices]
        is_busy = any(attempt.phase < Phase.EXITED for attempt in with_gpus)
        is_busy = is_busy or bool(self._polling and not self._polling.done())
        if test_id is None or is_busy or (self._self_test and self._self_test.id == test_id):
            return
        async with self._lock:
            problem = await asyncio.to_thread(self_test.first_problem, self._node, self._baseline)
        self._faults = [Fault(problem)] if problem else []
        self._self_test = SelfTest(id=test_id, problem=self.condition.fault)
        self._on_change()


def _affects(fault: Fault, attempt: Attempt) -> bool:
    job = attempt.assignment
    if not (fault.stops_jobs and job.devices):
        return False
    if not fault.is_link:
        return fault.device is None or fault.device in job.devices
    if fault.device is None:
        return job.nodes > 1
    return fault.device in job.devices and job.nodes * len(job.devices) > 1


def _failure(fault: Fault) -> Failure:
    message = Message("agent.hardware_failed", fault=fault.what)
    return Failure(code="gpu_error", message=message, platform_fault=True)
