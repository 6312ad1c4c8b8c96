"""A command in its runtime: created and confined off the meter, and only then started."""

import asyncio
import threading
import time
from functools import partial

from gardu.messages import Message
from gardu.protocol.agent import Assignment, Failure
from gardu_agent.errors import Abandoned, AttemptError, NodeError
from gardu_agent.limits.in_effect import limiting_folders
from gardu_agent.network import addresses
from gardu_agent.network.attempt_network import AttemptNetwork
from gardu_agent.runtimes.base import CommandSpec, NetworkMode, Runtime
from gardu_agent.runtimes.isolation import IsolatingRuntime, cannot_run_a_job
from gardu_agent.runtimes.pod import PodRuntime
from gardu_agent.supervisor.client import Launch, Options, SupervisorClient, make_start_fifo
from gardu_agent.supervisor.process_tree import first_process

_CREATE_SECONDS = 120
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.005, 0.05


class RuntimeCommand:
    def __init__(
        self,
        runtime: Runtime,
        spec: CommandSpec,
        supervisor: SupervisorClient,
        options: Options,
        network: AttemptNetwork,
    ) -> None:
        self.spec, self._network = spec, network
        self._runtime, self._supervisor, self._options = runtime, supervisor, options

    async def create(self, job: Assignment) -> None:
        """Make the container or sandbox. Nothing runs in it."""
        runtime, spec = self._runtime, self.spec
        if isinstance(runtime, PodRuntime):
            runtime.name_nodes(job)
            runtime.name_user(spec)
        if not isinstance(runtime, IsolatingRuntime):
            return
        if spec.network == NetworkMode.PRIVATE:
            spec.write_etc_file("hosts", addresses.hosts_file(job.nodes))
            spec.write_etc_file("resolv.conf", addresses.resolver_file())
        make_start_fifo(spec.start_fifo)
        await asyncio.to_thread(runtime.create, spec)

    async def confine(self, job: Assignment, give_up: threading.Event) -> None:
        """Start process 1, which then waits, and give it its limits and its network.

        That is the image's own shell, which need not wait. So call this only once the GPUs are
        the job's, and just before its meter starts.
        """
        runtime, spec = self._runtime, self.spec
        if not isinstance(runtime, IsolatingRuntime):
            return
        self._supervisor.start(runtime.launch_init(spec), spec.cwd, self._options, spec.start_fifo)
        try:
            pid = await self._first_process(job, give_up)
            await self._watch_limits(runtime, pid)
            if spec.network == NetworkMode.PRIVATE:
                gang = job.gang_network if spec.spans_nodes else None
                charge = partial(runtime.charge_to, spec.name)
                await self._network.connect(pid, job.node_rank, gang, spec.start_fifo, charge)
        except (AttemptError, OSError):
            if give_up.is_set():  # The stop has taken process 1 away, which is nobody's fault.
                raise Abandoned from None
            raise

    def start(self, launch: Launch) -> None:
        """`launch` is from `Runtime.launch`, which has given the command its variables."""
        if self._supervisor.is_attached:
            self._supervisor.release()
        else:
            self._supervisor.start(launch, self.spec.cwd, self._options)

    async def _watch_limits(self, runtime: IsolatingRuntime, pid: int) -> None:
        cgroups = await asyncio.to_thread(limiting_folders, pid, self.spec.limits)
        if dropped := runtime.controllers - cgroups.keys():
            raise NodeError(Message("agent.limits_dropped", controllers=sorted(dropped)))
        self._supervisor.watch_limits({name: cgroups[name] for name in runtime.controllers})

    async def _first_process(self, job: Assignment, give_up: threading.Event) -> int:
        deadline, pause_seconds = time.monotonic() + _CREATE_SECONDS, _FIRST_PAUSE_SECONDS
        while not self._supervisor.status().ended_ns and time.monotonic() < deadline:
            await asyncio.sleep(pause_seconds)
            if give_up.is_set():
                raise Abandoned
            if pid := await asyncio.to_thread(first_process, self.spec.name):
                return pid
            pause_seconds = min(pause_seconds * 1.3, _LONGEST_PAUSE_SECONDS)
        await self._supervisor.abort()
        output = self._supervisor.last_output()
        failure = await asyncio.to_thread(self._runtime.clean, self.spec.name, output)
        if failure:
            raise error_of(failure)
        if job.image:  # The engine has started it. It may be for another kind of processor.
            raise AttemptError("image_error", cannot_run_a_job(job.image, output))
        raise NodeError(cannot_run_a_job(self._runtime.name, output))


def error_of(failure: Failure) -> AttemptError:
    return AttemptError(failure.code, failure.message, platform_fault=failure.platform_fault)
