"""One attempt on this node. `Attempt.run` is its whole life, step by step."""

import asyncio
import math
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import structlog

from gardu.protocol.agent import Assignment, AttemptReport, Failure, GangNetwork, Phase, Software
from gardu_agent import workloads
from gardu_agent.access import gang
from gardu_agent.access.streams import Streams
from gardu_agent.access.usage import UsageReader
from gardu_agent.attempts import checkpoints, ending, keeper, launch, preparation
from gardu_agent.attempts.delivery import Delivery
from gardu_agent.attempts.failures import diagnosis
from gardu_agent.attempts.metrics import collector
from gardu_agent.attempts.progress import ProgressFile
from gardu_agent.attempts.saving import Saver
from gardu_agent.attempts.software import cached_layer, versions
from gardu_agent.attempts.step_rate import StepRate
from gardu_agent.attempts.stopping import Stopper
from gardu_agent.caches import keeping
from gardu_agent.context import AttemptContext
from gardu_agent.errors import Abandoned, AttemptError, agent_failure
from gardu_agent.limits import scratch
from gardu_agent.network.namespace import Namespace

log = structlog.get_logger()

_WATCH_SECONDS = 0.1
_CHECKPOINT_POLL_SECONDS = 1
_PAUSE_AFTER_ERROR_SECONDS = 1
_SAVING_DELAY_SECONDS = 1  # A shorter job's outputs are saved only at its end.
_SIGNAL_EXIT_CODES = 128  # A shell adds the signal's number to this.


class Attempt:
    def __init__(self, context: AttemptContext, hardware: ending.HardwareChecks) -> None:
        self._context, self._hardware = context, hardware
        self.id = context.assignment.attempt_id
        self.workspace, self.processes = context.workspace, context.supervisor.processes
        self.workload = workloads.of(context)
        self.phase = Phase.PREPARING
        self.processes_gone = asyncio.Event()
        self.is_replaced = False
        # The node's health checks set these.
        self.hogs_memory = self.disk_is_full_of_others = False
        self.quiet_ms = 0
        self._progress = ProgressFile(self.workspace.progress_file)
        self.metrics = collector.Collector(self.id, self.workspace, self.assignment.outputs)
        self._stopper = Stopper(context, self.stop)
        self._uploader = checkpoints.Uploader(context, self._progress.milestones)
        self._saver = Saver(context, self._stop_from_thread)
        self._delivery = Delivery(context)
        self._ssh_listener = gang.Listener(context)
        self._background: list[asyncio.Task[None]] = []
        self._has_checkpoints = self._is_running = self._is_linked = self._is_kept = False
        self._failure: Failure | None = None
        self._doubted_failure: Failure | None = None  # Its own, unless a GPU proves broken.
        self._master_port: int | None = None
        self._software: Software | None = None
        self._updated = asyncio.Event()
        self._has_exited = threading.Event()
        # Take over whatever an earlier agent has started for this attempt.
        is_alive, self._status = context.supervisor.attach(), context.supervisor.status()
        self.was_launched = is_alive or self._status.started_ns is not None
        self._progress.refresh(self._elapsed_ms() or 0, is_backlog=True)
        self._step_rate = StepRate(self._progress.latest)

    @property
    def namespace(self) -> Namespace | None:
        return self._context.network.namespace

    @property
    def image(self) -> str | None:
        return self._context.image

    @property
    def assignment(self) -> Assignment:
        return self._context.assignment

    async def run(self, others: Sequence["Attempt"]) -> None:
        """Until the server has no more use for it."""
        self._loop = asyncio.get_running_loop()
        if self.assignment.phase >= Phase.RUNNING:
            self.was_launched = True  # Never twice, even if this node has lost all trace of it.
        is_adopted = self.was_launched
        if not is_adopted:
            await self._prepare_and_launch(others)
        try:
            if is_adopted:
                await self._adopt()
            if self.was_launched:
                await self._run_until_exit()
            else:
                await self._context.supervisor.abort()
                await ending.clean_runtime(self._context)
        except Exception as error:
            log.exception("an attempt's end was not read", attempt_id=self.id)
            self.stop(0)
            self._fail(agent_failure(error))
        await self._context.network.close()
        self._context.ports.close()
        self._release()
        await self._read_last_metrics()
        await self._deliver()
        keeping_caches = await keeping.start_keeping(self._context)
        self._enter(Phase.DONE)
        await keeping_caches
        await self._wait_until(lambda: self.is_replaced)
        await asyncio.to_thread(self.workspace.remove)

    async def _prepare_and_launch(self, others: Sequence["Attempt"]) -> None:
        context, stopping = self._context, self._context.stopping
        try:
            for other in others:
                if other.is_replaced:  # The server takes it for gone, and may be wrong.
                    await other.processes_gone.wait()
            command, program = await preparation.prepare(context, self.workload)
            if self.assignment.volumes:
                await asyncio.to_thread(self._saver.announce)
            await command.create(self.assignment)
            for other in others:
                if set(other.assignment.devices) & set(self.assignment.devices):
                    await other.processes_gone.wait()
            failure = await self._hardware.await_free_gpus(self.assignment.devices, stopping)
            failure = failure or await self._hardware.probe_gpus(self.assignment.devices)
            if failure:
                self._fail(failure)
                return
            if self.assignment.node_rank == 0:
                self._master_port = context.reserve_port()
            self._ssh_listener.reserve(command.spec.network)
            if not self.assignment.may_start:  # A gang starts together.
                self._enter(Phase.READY)
                await self._wait_until(lambda: self.assignment.may_start or stopping.is_set())
            if not stopping.is_set():
                await command.confine(self.assignment, stopping)
            if context.network.has_joined_gang:
                await self._await_peers()
            if not stopping.is_set():
                master_port = self.assignment.master_port or self._master_port or 0
                launch.start(context, command, program, master_port)
                self.was_launched = True
        except Abandoned:
            pass
        except AttemptError as error:
            self._fail(error.failure)
        except Exception as error:
            log.warning("an attempt could not be prepared", attempt_id=self.id, error=repr(error))
            self._fail(diagnosis.unprepared(error))

    async def _await_peers(self) -> None:
        context = self._context
        context.on_change()
        await context.network.await_peers(
            self.assignment.node_rank, lambda: self.assignment.gang_network, context.stopping.is_set
        )

    async def _adopt(self) -> None:
        """The earlier agent may have died between creating the command and starting it."""
        supervisor, workspace = self._context.supervisor, self.workspace
        cached_layer.mark_as_used(workspace)  # Even if the server is away.
        if workspace.assignment_file.exists():
            supervisor.release()
        else:
            supervisor.stop(0)
        if workspace.network_file.exists() and (init := supervisor.root()):
            saved, rank = workspace.network_file.read_text(), self.assignment.node_rank
            gang = GangNetwork.model_validate_json(saved) if saved else None
            await self._context.network.adopt(init.pid, rank, gang, workspace.start_fifo)

    async def _run_until_exit(self) -> None:
        helpers = [
            self._in_background(self._watch),
            self._in_background(self.metrics.follow),
            self._in_background(self._start_saving),
            self._in_background(self._ssh_listener.serve),
            self._in_background(partial(self.workload.run_beside, partial(self.stop, 0))),
        ]
        if self.assignment.stores_checkpoints:  # It ends by itself, between two transfers.
            self._in_background(partial(self._uploader.upload_while_running, self._has_exited))
        elif self.workload.saves_checkpoints:
            helpers.append(self._in_background(self._watch_for_checkpoints))
        if self.assignment.keep_seconds:
            helpers.append(self._in_background(self._keep_after_failure))
        self._is_running = True
        self._link_if_needed()
        was_watched = self._context.supervisor.is_attached
        try:
            self._status = await self._context.supervisor.ended()
            self._has_exited.set()
            self._saver.abandon()  # A kill has closed files that are not whole.
            await self._record_exit(was_watched)
        finally:
            for helper in helpers:
                helper.cancel()

    def _link_if_needed(self) -> None:
        is_needed = self.assignment.needs_links or self.workload.needs_links
        if is_needed and self._is_running and not self._is_linked:
            self._is_linked = True
            usage = UsageReader(
                self._context,
                partial(self._hardware.latest_reading, self.id),
                lambda: self._step_rate.at(self._elapsed_ms() or 0),
            )
            streams = Streams(self._context, self.workload, usage)
            self._in_background(partial(streams.serve, self.processes_gone))

    async def _watch(self) -> None:
        supervisor = self._context.supervisor
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if not supervisor.is_attached:
                return
            if self.phase < Phase.RUNNING:
                self._status = supervisor.status()
            elapsed_ms = self._elapsed_ms()
            if elapsed_ms is not None:
                if self.phase < Phase.RUNNING:
                    self._record_software()
                    self._enter(Phase.RUNNING)
                self._progress.refresh(elapsed_ms)
                self._step_rate.note(self._progress.latest, elapsed_ms)
            if not self._context.stopping.is_set():
                self._stopper.kill_orphaned_ranks()

    async def _keep_after_failure(self) -> None:
        """The server hears of the failure now, and says when to stop."""
        context = self._context
        failure = await keeper.await_failure(context, self.workload)
        if failure is None:
            return
        failure = await ending.check_node(context, self._hardware, failure, was_running=True)
        failure = self._whose_full_disk(failure)
        if failure.platform_fault:
            self.stop(0, failure)
        elif await self._hardware.doubts_gpus(self.assignment.devices):
            self._doubted_failure = failure
            self.stop(0)  # The probe that decides needs all of the job gone.
        else:
            self._is_kept = not context.stopping.is_set()
            self._fail(failure)

    def _whose_full_disk(self, failure: Failure) -> Failure:
        is_others = failure.code == diagnosis.DISK_FULL.code and self.disk_is_full_of_others
        return diagnosis.DISK_FULL_OF_OTHERS if is_others else failure

    async def _start_saving(self) -> None:
        await asyncio.sleep(_SAVING_DELAY_SECONDS)
        await asyncio.to_thread(self._saver.start_volumes)  # If another agent has begun it.
        await asyncio.to_thread(self._saver.start_outputs)

    async def _watch_for_checkpoints(self) -> None:
        while not self._has_checkpoints:
            await asyncio.sleep(_CHECKPOINT_POLL_SECONDS)
            self._has_checkpoints = await asyncio.to_thread(checkpoints.are_on_mount, self._context)
        await asyncio.to_thread(self._saver.start_checkpoints)

    async def _record_exit(self, was_watched: bool) -> None:
        context, status = self._context, self._status
        if not (self._has_checkpoints or self.assignment.stores_checkpoints):
            self._has_checkpoints = await asyncio.to_thread(checkpoints.are_on_mount, context)
        self._progress.refresh(self._elapsed_ms() or 0)
        self._record_software()
        failure = await ending.read_failure(context, self.workload, status, was_watched=was_watched)
        failure = self._doubted_failure or failure
        if failure and not failure.platform_fault:
            running = self.phase == Phase.RUNNING
            failure = await ending.check_node(context, self._hardware, failure, was_running=running)
        self._fail(failure and self._whose_full_disk(failure))

    def _record_software(self) -> None:
        # An agent that has taken over knows no mounts, and leaves the record as it is.
        if self.assignment.node_rank == 0 and self._context.mounts:
            self._software = versions.of_attempt(self._context)

    def _release(self) -> None:
        """The meter stops here, and the next attempt may have the GPUs."""
        self._has_exited.set()
        self._saver.abandon()
        self.workspace.forget_secrets()
        self._context.held_ports.close()
        self.processes_gone.set()
        is_needed = self._delivery.is_needed(self._has_checkpoints) or self._saver.is_running
        self._delivery.has_undelivered = self.was_launched and is_needed
        self._enter(Phase.EXITED)

    async def _read_last_metrics(self) -> None:
        if not self.was_launched or self.is_replaced:
            return
        try:
            await self.metrics.finish()
        except Exception:  # The outputs must still be delivered.
            log.exception("an attempt's metrics were not read", attempt_id=self.id)
        for remark in self.metrics.remarks():
            self._context.note(remark)

    async def _deliver(self) -> None:
        if self._background:
            await asyncio.wait(self._background)
        open_paths = await asyncio.to_thread(self._saver.stop) if self._saver.is_running else {}
        if self._delivery.has_undelivered:
            await asyncio.to_thread(
                self._delivery.run, self._uploader, open_paths, self._killed_at()
            )
            self._fail(self._delivery.failure)

    def _killed_at(self) -> float | None:
        """On the wall clock, which files go by. 0 if its processes vanished unseen."""
        code, ended_ns = self._status.exit_code, self._status.ended_ns
        if code is None or ended_ns is None:
            return 0
        is_by_signal = code < 0 or code > _SIGNAL_EXIT_CODES
        return time.time() - (time.monotonic_ns() - ended_ns) / 1e9 if is_by_signal else None

    def _stop_from_thread(self, failure: Failure) -> None:
        self._loop.call_soon_threadsafe(self.stop, self.assignment.grace_seconds, failure)

    def update(self, assignment: Assignment) -> None:
        self._context.assignment = assignment
        self._context.supervisor.keep_alive()
        self._context.network.set_policy(assignment.outbound)
        if assignment.requirements or assignment.python or assignment.setup:
            cached_layer.mark_as_used(self.workspace)
        self.workload.follow_assignment()
        self._link_if_needed()
        self._saver.follow()
        self._stopper.follow_assignment()
        self._updated.set()

    def stop(self, grace_seconds: float, failure: Failure | None = None) -> None:
        if failure and self.phase < Phase.EXITED and not self._context.stopping.is_set():
            self._fail(failure)
        self._context.stopping.set()
        self.workload.stop(grace_seconds)
        self._updated.set()

    def discard(self) -> None:
        """The server has no more use for this attempt: end it at once, and remove its folder."""
        self.is_replaced = True
        self._context.unwanted.set()
        self._saver.abandon()
        self.stop(0)

    def stop_transfers(self) -> None:
        """Let the agent exit. The next one finds the attempt as it is."""
        self._context.stopping.set()
        self._context.unwanted.set()
        self._saver.abandon()

    def report(self) -> AttemptReport:
        status, has_ended = self._status, self.phase >= Phase.EXITED
        needs_pins = self.assignment.pinned_packages is None
        # Never negative, though after a reboot the clock has begun again.
        ended_ago_ns = max(0, time.monotonic_ns() - status.ended_ns) if status.ended_ns else 0
        return AttemptReport(
            attempt_id=self.id,
            phase=self.phase,
            master_port=self._master_port,
            ssh_port=self._ssh_listener.port,
            elapsed_ms=self._elapsed_ms(),
            ended_ago_ms=ended_ago_ns // 10**6,
            end_unknown=self.was_launched and has_ended and status.ended_ns is None,
            succeeded=has_ended and status.exit_code == 0 and not status.interrupted,
            is_kept=self._is_kept,
            hogs_memory=self.hogs_memory,
            quiet_ms=self.quiet_ms,
            is_serving=self.workload.is_serving and not has_ended,
            has_checkpoints=self._has_checkpoints,
            has_uncopied_checkpoints=self._delivery.has_uncopied_checkpoints,
            has_undelivered=self._delivery.has_undelivered,
            delivered_bytes=self._delivery.delivered_bytes,
            delivery=self._delivery.progress,
            has_joined_gang=self._context.network.has_joined_gang,
            outbound_bytes=self._context.network.outbound_bytes,
            milestones=self._progress.milestones.model_copy(),
            failure=self._failure,
            progress=self._progress.latest,
            software=self._software,
            pinned_packages=self._context.pinned_packages if needs_pins else None,
        )

    def _elapsed_ms(self) -> int | None:
        started_ns, ended_ns = self._status.started_ns, self._status.ended_ns
        if started_ns is None or (ended_ns is None and not self._context.supervisor.is_attached):
            return None
        return max(0, math.ceil(((ended_ns or time.monotonic_ns()) - started_ns) / 1e6))

    def _in_background(self, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        """The work starts again after an error, which must not end the job."""

        async def keep_trying() -> None:
            while not self._has_exited.is_set():
                try:
                    await work()
                    return
                except Exception:
                    log.exception("work for an attempt failed", attempt_id=self.id)
                await asyncio.sleep(_PAUSE_AFTER_ERROR_SECONDS)

        self._background.append(asyncio.create_task(keep_trying()))
        return self._background[-1]

    def _fail(self, failure: Failure | None) -> None:
        if failure and not self._failure:
            self._failure = scratch.explain(self.workspace.disk, failure)
        self._context.on_change()

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        self._context.on_change()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._updated.clear()
            await self._updated.wait()
