"""One attempt on this node, from preparing its folder to delivering its outputs."""

import asyncio
import math
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

import psutil
import structlog

from gardu.protocol.agent import Assignment, AttemptReport, Failure, Phase
from gardu_agent.attempts import checkpoints, preparation, staging
from gardu_agent.attempts.delivery import Delivery
from gardu_agent.attempts.failures import diagnosis, stacks
from gardu_agent.attempts.failures.teardown import Teardown
from gardu_agent.attempts.progress import ProgressFile
from gardu_agent.network import ports
from gardu_agent.node import Node
from gardu_agent.storage.log_reader import read_from
from gardu_agent.storage.workspace import Workspace
from gardu_agent.supervisor.client import Status, Supervision, masks_of
from gardu_agent.workloads import command, notebook

if TYPE_CHECKING:
    from gardu_agent.workloads.replica import Replica

log = structlog.get_logger()

_WATCH_SECONDS = 0.1
_SECOND_THOUGHTS_SECONDS = 1
_CHECKPOINT_LOOK_SECONDS = 1
_PAUSE_AFTER_ERROR_SECONDS = 1
_TAIL_BYTES = 256 * 1024


def _agents_error(error: Exception) -> Failure:
    message = f"the agent failed to follow the job: {type(error).__name__}."
    return Failure(code="node_error", message=message, platform_fault=True)


class Run:
    def __init__(
        self,
        node: Node,
        assignment: Assignment,
        on_change: Callable[[], None],
        look_at_hardware: Callable[[], Awaitable[None]],
        try_gpus: Callable[[Sequence[int]], Awaitable[Failure | None]],
    ) -> None:
        self.assignment = assignment
        self.workspace = Workspace(node.data_dir / "attempts" / assignment.attempt_id)
        self.phase = Phase.PREPARING
        self.processes_gone = asyncio.Event()
        self.is_replaced = False
        self.hogs_memory = self.disk_is_full_of_others = False
        self.quiet_ms = 0
        self._node, self._try_gpus = node, try_gpus
        self._on_change, self._look_at_hardware = on_change, look_at_hardware
        self._supervision = Supervision(self.workspace.control, self.workspace.progress_file)
        self._progress = ProgressFile(self.workspace.progress_file)
        self._teardown = Teardown(self.workspace.log_file, self.processes)
        self._uploader = checkpoints.Uploader(
            node,
            self.workspace,
            lambda: self.assignment,
            lambda: self._progress.milestones.snapshot_ms,
            self._note,
        )
        self._status = Status()
        self._has_checkpoints = False
        self._failure: Failure | None = None
        self._port: int | None = None
        self._held_ports = ExitStack()
        self._replica: Replica | None = None
        self._late_stop: asyncio.Task[None] | asyncio.TimerHandle | None = None
        self._news = asyncio.Event()
        self._stopping = threading.Event()
        self._unwanted = threading.Event()
        self._delivery = Delivery(node, assignment, self.workspace, self._unwanted, self._note)
        self._adopt()

    def _adopt(self) -> None:
        """Every run begins by taking over what an earlier one, of any agent, has started."""
        is_alive, self._status = self._supervision.attach(), self._supervision.status()
        self.was_launched = is_alive or self._status.started_ns is not None
        self._progress.refresh(self._elapsed_ms() or 0, is_backlog=True)

    def update(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self._supervision.send("wanted")
        if assignment.requirements:
            preparation.keep_packages(self.workspace)
        if assignment.is_retiring and self._replica:
            self._replica.relay.leave()
        if assignment.wants_stacks and not self._stopping.is_set():
            self._late_stop = self._late_stop or asyncio.create_task(self._log_stacks_then_stop())
        elif assignment.stop_grace_seconds and not self._stopping.is_set():
            self._teardown.look(at_once=True)
            self._late_stop = self._late_stop or self._stop_once_torchrun_has_reported(
                assignment.stop_grace_seconds
            )
        elif assignment.stop_grace_seconds is not None:
            self.stop(assignment.stop_grace_seconds)
        self._news.set()

    def stop(self, grace_seconds: float, failure: Failure | None = None) -> None:
        if failure and self.phase < Phase.EXITED and not self._stopping.is_set():
            self._fail(failure)
        self._stopping.set()
        if self._replica and grace_seconds:
            self._replica.stop_when_drained(grace_seconds, self._signal_stop)
        else:
            self._signal_stop(grace_seconds)
        self._news.set()

    def _signal_stop(self, grace_seconds: float) -> None:
        self._supervision.send(f"stop {grace_seconds}")

    def discard(self) -> None:
        """The server has no more use for this attempt: end it at once, and remove its folder."""
        self.is_replaced = True
        self._unwanted.set()
        self.stop(0)

    def stop_transfers(self) -> None:
        """Let the agent exit. The next one finds the attempt as it is."""
        self._stopping.set()
        self._unwanted.set()

    def processes(self) -> list[psutil.Process]:
        return self._supervision.processes()

    def report(self) -> AttemptReport:
        status, has_ended = self._status, self.phase >= Phase.EXITED
        end_unknown = self.was_launched and has_ended and status.ended_ns is None
        # Never negative, though after a reboot the clock has begun again.
        ended_ago_ns = max(0, time.monotonic_ns() - status.ended_ns) if status.ended_ns else 0
        return AttemptReport(
            attempt_id=self.assignment.attempt_id,
            phase=self.phase,
            master_port=self._port,
            elapsed_ms=self._elapsed_ms(),
            ended_ago_ms=ended_ago_ns // 10**6,
            end_unknown=end_unknown,
            succeeded=has_ended and status.exit_code == 0 and not status.interrupted,
            hogs_memory=self.hogs_memory,
            quiet_ms=self.quiet_ms,
            is_serving=bool(self._replica and self._replica.relay.is_serving),
            has_checkpoints=self._has_checkpoints,
            has_undelivered=self._delivery.has_undelivered,
            delivered_bytes=self._delivery.delivered_bytes,
            milestones=self._progress.milestones.model_copy(),
            failure=self._failure,
            progress=self._progress.latest,
            curve=self._progress.curve,
        )

    async def live(self, others: Sequence["Run"]) -> None:
        """Until the server has no more use for it. An error of the agent's own ends no process."""
        if self.assignment.phase >= Phase.RUNNING:
            self.was_launched = True  # Never twice, even if this node has lost all trace of it.
        if not self.was_launched:
            await self._launch(others)
        has_ended = threading.Event()
        uploading = None
        if self.was_launched and self.assignment.stores_checkpoints:
            keep_up = partial(self._uploader.keep_up, has_ended)
            uploading = asyncio.create_task(self._keep_doing(keep_up, has_ended))
        try:
            await (self._run_to_its_end(has_ended) if self.was_launched else self._clean())
        except Exception as error:
            log.exception("an attempt's end was not read", attempt_id=self.assignment.attempt_id)
            self.stop(0)
            self._fail(_agents_error(error))
        has_ended.set()
        self.workspace.forget_secrets()
        self._held_ports.close()
        self.processes_gone.set()
        self._delivery.has_undelivered = self.was_launched and self._delivery.is_needed()
        self._enter(Phase.EXITED)
        if uploading:
            await uploading
        if self._delivery.has_undelivered:
            await asyncio.to_thread(self._delivery.run, self._uploader)
            self._fail(self._delivery.failure)
        self._enter(Phase.DONE)
        await self._until(lambda: self.is_replaced)
        await asyncio.to_thread(self.workspace.remove)

    def give_up(self, error: Exception) -> AttemptReport:
        """For an attempt of which no report can be made. It is refunded and restarts elsewhere."""
        self.stop(0)
        attempt_id, failure = self.assignment.attempt_id, _agents_error(error)
        return AttemptReport(attempt_id=attempt_id, phase=self.phase, failure=failure)

    async def _run_to_its_end(self, has_ended: threading.Event) -> None:
        helpers = [self._watch]
        if self.assignment.is_notebook:
            helpers.append(partial(notebook.serve, self._node, self.assignment, self.workspace))
        if not (self.assignment.stores_checkpoints or self.assignment.service):
            helpers.append(self._look_for_checkpoints)
        try:
            self._replica = self._as_replica()
        except Exception as error:  # It could never take a request.
            log.exception("a replica could not be set up", attempt_id=self.assignment.attempt_id)
            self.stop(0, _agents_error(error))
        was_watched = self._supervision.is_attached
        tasks = [asyncio.create_task(self._keep_doing(work, has_ended)) for work in helpers]
        try:
            self._status = await self._supervision.ended()
            has_ended.set()
            await self._explain_the_end(was_watched)
        finally:
            for task in tasks:
                task.cancel()
            if self._replica:
                await self._replica.close()

    async def _keep_doing(
        self, work: Callable[[], Awaitable[None]], has_ended: threading.Event
    ) -> None:
        while not has_ended.is_set():
            try:
                await work()
                return
            except Exception:
                log.exception("work for an attempt failed", attempt_id=self.assignment.attempt_id)
            await asyncio.sleep(_PAUSE_AFTER_ERROR_SECONDS)

    async def _look_at_mount(self) -> None:
        are_on_mount = partial(checkpoints.are_on_mount, self._node, self.assignment)
        self._has_checkpoints = await asyncio.to_thread(are_on_mount)

    async def _look_for_checkpoints(self) -> None:
        while not self._has_checkpoints:
            await asyncio.sleep(_CHECKPOINT_LOOK_SECONDS)
            await self._look_at_mount()

    def _as_replica(self) -> "Replica | None":
        job = self.assignment
        if job.service is None or job.node_rank or self._stopping.is_set():
            return None
        from gardu_agent.workloads.replica import Replica

        hooks = self.processes, self._on_change, partial(self.stop, 0)
        return Replica(self._node, job, job.service, self.workspace, *hooks)

    def _reserve_port(self) -> int:
        port, token = ports.reserve()
        self._held_ports.enter_context(token)
        return port

    def _elapsed_ms(self) -> int | None:
        started_ns, ended_ns = self._status.started_ns, self._status.ended_ns
        if started_ns is None or (ended_ns is None and not self._supervision.is_attached):
            return None
        return max(0, math.ceil(((ended_ns or time.monotonic_ns()) - started_ns) / 1e6))

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if not self._supervision.is_attached:
                return
            if self.phase < Phase.RUNNING:
                self._status = self._supervision.status()
            elapsed_ms = self._elapsed_ms()
            if elapsed_ms is not None:
                if self.phase < Phase.RUNNING:
                    self._enter(Phase.RUNNING)
                self._progress.refresh(elapsed_ms)
            if not self._stopping.is_set():
                self._teardown.look()

    async def _explain_the_end(self, was_watched: bool) -> None:
        status = self._status
        if not (self._has_checkpoints or self.assignment.stores_checkpoints):
            await self._look_at_mount()
        self._progress.refresh(self._elapsed_ms() or 0)
        log_tail = self._log_tail() if status.exit_code else ""
        failure = diagnosis.diagnose(
            status,
            log_tail,
            was_watched=was_watched,
            is_isolated=self._node.runtime.is_isolated,
            failed_lines=command.failed_lines(self.workspace) if status.exit_code else (),
        )
        runtimes_failure = await self._clean(log_tail)
        if failure and not failure.platform_fault:
            failure = runtimes_failure or failure
        if failure and not failure.platform_fault and self._may_be_the_nodes_doing(failure):
            await asyncio.sleep(_SECOND_THOUGHTS_SECONDS)
            await self._look_at_hardware()
            with suppress(OSError):  # With no verdict, the job's own failure stands.
                failure = await self._try_gpus(self.assignment.devices) or failure
        if failure and failure.code == diagnosis.DISK_FULL.code and self.disk_is_full_of_others:
            failure = diagnosis.DISK_FULL_OF_OTHERS
        self._fail(failure)

    async def _clean(self, log_tail: str = "") -> Failure | None:
        runtime, name = self._node.runtime, self._node.box_name(self.assignment.attempt_id)
        if not runtime.has_own_files:
            return None
        return await asyncio.to_thread(runtime.clean, name, log_tail)

    def _may_be_the_nodes_doing(self, failure: Failure) -> bool:
        """A dying machine kills jobs first, and a crash can come before its Xid is seen."""
        is_suspicious = (
            failure.exit_code in diagnosis.KILLED_EXIT_CODES
            or failure.code == diagnosis.DISK_FULL.code
        )
        return bool(self._node.inventory.gpus) or (self.phase == Phase.RUNNING and is_suspicious)

    def _log_tail(self) -> str:
        text = read_from(self.workspace.log_file, -_TAIL_BYTES, _TAIL_BYTES).decode(
            errors="replace"
        )
        return "\n".join(line.removeprefix(self._log_prefix) for line in text.splitlines())

    @property
    def _log_prefix(self) -> str:
        return f"[node {self.assignment.node_rank}] " if self.assignment.nodes > 1 else ""

    async def _log_stacks_then_stop(self) -> None:
        try:
            found = await stacks.describe(self.processes(), self._node.runtime.job_user)
            await self._supervision.note(found)
            # The other nodes are reading theirs, and a rank that loses its peer would move on.
            await asyncio.sleep(_SECOND_THOUGHTS_SECONDS)
        finally:
            self.stop(self.assignment.stop_grace_seconds or 0)

    def _stop_once_torchrun_has_reported(self, grace_seconds: int) -> asyncio.TimerHandle | None:
        """The wait comes out of the grace period, so the attempt ends no later for it."""
        if wait_seconds := min(self._teardown.seconds_to_report(), grace_seconds):
            loop = asyncio.get_running_loop()
            return loop.call_later(wait_seconds, self.stop, grace_seconds - wait_seconds)
        self.stop(grace_seconds)
        return None

    async def _launch(self, others: Sequence["Run"]) -> None:
        try:
            if self.assignment.service:  # Its HTTP library takes long to load, so not on the meter.
                await asyncio.to_thread(import_module, "gardu_agent.workloads.replica")
            prepared = await preparation.prepare(
                self._node, self.assignment, self.workspace, self._stopping, self._note
            )
            for other in others:
                if set(other.assignment.devices) & set(self.assignment.devices):
                    await other.processes_gone.wait()
            if failure := await self._try_gpus(self.assignment.devices):
                self._fail(failure)
                return
            if self.assignment.node_rank == 0:
                self._port = self._reserve_port()
            if not self.assignment.may_start:
                self._enter(Phase.READY)
                await self._until(lambda: self.assignment.may_start or self._stopping.is_set())
            if not self._stopping.is_set():
                self._start(prepared)
        except staging.Abandoned:
            pass
        except staging.StagingError as error:
            self._fail(error.failure)
        except Exception as error:
            log.warning(
                "an attempt could not be prepared",
                folder=str(self.workspace.root),
                error=repr(error),
            )
            self._fail(diagnosis.unprepared(error))

    def _start(self, prepared: preparation.Prepared) -> None:
        assignment, engine_port = self.assignment, None
        if assignment.is_notebook:  # As a secret, so that the log does not show it.
            token = {"JUPYTER_TOKEN": notebook.token_of(self._node, assignment)}
            assignment = assignment.model_copy(update={"secrets": assignment.secrets | token})
        if assignment.service and assignment.service.has_port:
            engine_port = assignment.service.port or self._reserve_port()
            self.workspace.port_file.write_text(str(engine_port))
        launch = prepared.launch(assignment, assignment.master_port or self._port or 0, engine_port)
        saved = assignment.model_dump_json(exclude={"secrets", "registry_login"})
        self.workspace.assignment_file.write_text(saved)
        self._supervision.start(
            launch,
            self.workspace.work,
            cut_off_seconds=assignment.cut_off_seconds,
            grace_seconds=assignment.grace_seconds,
            log_limit_bytes=assignment.log_limit_bytes,
            masks=masks_of(assignment),
            prefix=self._log_prefix,
        )
        self.was_launched = True

    def _note(self, text: str) -> None:
        with suppress(OSError), self.workspace.log_file.open("ab") as file:
            file.write(f"{self._log_prefix}[gardu] {text}\n".encode(errors="replace"))

    def _fail(self, failure: Failure | None) -> None:
        self._failure = self._failure or failure
        self._on_change()

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        self._on_change()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._news.clear()
            await self._news.wait()
