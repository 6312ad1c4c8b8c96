"""Measures what an attempt is using of this node just now."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from gardu.protocol.inspection import GpuUsage, Steps, Usage
from gardu_agent.context import AttemptContext
from gardu_agent.hardware.vendor import Gpu, Reading
from gardu_agent.limits import cgroup, resources
from gardu_agent.limits.in_effect import limiting_folders
from gardu_agent.limits.resources import Limits

_INTERVAL_SECONDS = 1


@dataclass
class UsageReader:
    context: AttemptContext
    latest_reading: Callable[[int], Reading | None]  # Of the GPU with this number.
    steps: Callable[[], Steps | None]

    async def read(self) -> Usage:
        node, job = self.context.node, self.context.assignment
        # A pod has the job alone, and Kubernetes holds the two to their limits together.
        limits = resources.of_this_process() if node.runtime.is_single_use else node.limits_of(job)
        began, before = await asyncio.to_thread(self._consumption)
        await asyncio.sleep(_INTERVAL_SECONDS)
        ended, after = await asyncio.to_thread(self._consumption)
        charged_bytes = await asyncio.to_thread(self._charged_bytes, limits)
        gpus = zip(job.devices, node.gpus_of(job), strict=False)  # A `cpu` slot has no GPU.
        return Usage(
            cpus_used=round(max(0, after.cpu_seconds - before.cpu_seconds) / (ended - began), 2),
            cpus=limits.cpus,
            memory_used_bytes=charged_bytes or after.resident_bytes,
            memory_bytes=limits.memory_bytes,
            gpus=[self._usage_of(device, gpu) for device, gpu in gpus],
            progress=self.steps(),
        )

    def _consumption(self) -> tuple[float, resources.Consumption]:
        used = resources.consumption_of(self.context.supervisor.processes())
        return time.monotonic(), used

    def _charged_bytes(self, limits: Limits) -> int | None:
        """A cgroup counts shared memory once, and `/dev/shm` too, as the limit does."""
        root = self.context.supervisor.root()
        folder = root and limiting_folders(root.pid, limits).get("memory")
        return cgroup.working_set_bytes(folder) if folder else None

    def _usage_of(self, device: int, gpu: Gpu) -> GpuUsage:
        reading = self.latest_reading(device) or Reading()
        return GpuUsage(
            model=gpu.model,
            utilisation_percent=reading.utilisation_percent,
            memory_used_mib=reading.memory_used_mib,
            memory_mib=gpu.memory_mib,
            power_watts=reading.power_watts,
            power_limit_watts=gpu.power_limit_watts,
        )
