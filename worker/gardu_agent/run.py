"""One attempt on this node, from preparing its folder to delivering its outputs."""

import asyncio
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import structlog

from gardu.protocol import LOG_TAIL_BYTES, Assignment, AttemptReport, Failure, Phase
from gardu_agent import diagnosis, ports, staging
from gardu_agent.environment import checkpoint_dir, job_environment
from gardu_agent.node import Node
from gardu_agent.supervision import Status, Supervision
from gardu_agent.tails import ProgressFile
from gardu_agent.workspace import Workspace

log = structlog.get_logger()


class Run:
    def __init__(self, node: Node, assignment: Assignment, on_change: Callable[[], None]) -> None:
        self.assignment = assignment
        self.workspace = Workspace(node.data_dir / "attempts" / assignment.attempt_id)
        self.phase = Phase.PREPARING
        self.processes_gone = asyncio.Event()
        self.is_replaced = False
        self._node = node
        self._on_change = on_change
        self._supervision = Supervision(self.workspace)
        self._progress = ProgressFile(self.workspace.progress_file)
        self._status = Status()
        self._failure: Failure | None = None
        self._port: int | None = None
        self._port_token: socket.socket | None = None
        self._was_launched = False
        self._news = asyncio.Event()
        self._stopping = threading.Event()
        self._unwanted = threading.Event()

    def adopt(self) -> bool:
        """Take over from an earlier agent. False if the command was never started."""
        self._was_launched = self._supervision.attach() or bool(
            self._supervision.status().started_ns
        )
        return self._was_launched

    def update(self, assignment: Assignment) -> None:
        self.assignment = assignment
        if assignment.stop_grace_seconds is not None:
            self.stop(assignment.stop_grace_seconds)
        self._news.set()

    def stop(self, grace_seconds: int, failure: Failure | None = None) -> None:
        if failure and self.phase < Phase.EXITED and not self._stopping.is_set():
            self._fail(failure)
        self._stopping.set()
        self._supervision.send(f"stop {grace_seconds}")
        self._news.set()

    def discard(self) -> None:
        """The server has no more use for this attempt: end it at once, and remove its folder."""
        self.is_replaced = True
        self._unwanted.set()
        self.stop(0)

    def stop_transfers(self) -> None:
        """Let the agent exit. The next one finds the attempt as it is."""
        self._stopping.set()
        self._unwanted.set()

    def report(self, *, read_progress: bool) -> AttemptReport:
        if self._was_launched and self.phase < Phase.RUNNING:
            self._status = self._supervision.status()
            if self._status.started_ns:
                self.phase = Phase.RUNNING
        status, elapsed_ms = self._status, None
        end_unknown = self._was_launched and self.phase >= Phase.EXITED and status.ended_ns is None
        if status.started_ns and not end_unknown:
            elapsed_ms = math.ceil(
                ((status.ended_ns or time.monotonic_ns()) - status.started_ns) / 1e6
            )
        if read_progress and self.phase == Phase.RUNNING:
            self._progress.refresh()
        return AttemptReport(
            attempt_id=self.assignment.attempt_id,
            phase=self.phase,
            master_port=self._port,
            elapsed_ms=elapsed_ms,
            end_unknown=end_unknown,
            interrupted=status.interrupted
            or (self.phase >= Phase.EXITED and not self._was_launched),
            exit_code=None if status.interrupted else status.exit_code,
            failure=self._failure,
            progress=self._progress.latest,
        )

    async def live(self, others: Sequence["Run"]) -> None:
        if self.assignment.phase >= Phase.RUNNING:
            self._was_launched = True  # Never twice, even if this node has lost all trace of it.
        if not self._was_launched:
            await self._launch(others)
        if self._was_launched:
            self._status = await self._supervision.ended()
            self._progress.refresh()
            self._fail(diagnosis.diagnose(self._status))
        if self._port_token:
            self._port_token.close()
        self.processes_gone.set()
        self._enter(Phase.EXITED)
        await self._collect()
        self._enter(Phase.DONE)
        await self._until(lambda: self.is_replaced)
        await asyncio.to_thread(self.workspace.remove)

    async def _launch(self, others: Sequence["Run"]) -> None:
        try:
            self.workspace.create()
            checkpoint_dir(self._node, self.assignment).mkdir(parents=True, exist_ok=True)
            if self.assignment.code_id:
                await asyncio.to_thread(
                    staging.stage_code,
                    self._node.server,
                    self.assignment,
                    self.workspace,
                    self._stopping,
                )
            for other in others:
                if set(other.assignment.devices) & set(self.assignment.devices):
                    await other.processes_gone.wait()
            if self.assignment.node_rank == 0:
                self._port, self._port_token = ports.reserve()
            if not self.assignment.may_start:
                self._enter(Phase.READY)
                await self._until(lambda: self.assignment.may_start or self._stopping.is_set())
            if not self._stopping.is_set():
                self._start()
        except staging.Abandoned:
            pass
        except staging.StagingError as error:
            self._fail(error.failure)
        except Exception as error:
            log.exception("an attempt could not be prepared", attempt_id=self.assignment.attempt_id)
            cause = error.strerror if isinstance(error, OSError) else type(error).__name__
            message = f"the job could not be prepared: {cause}."
            self._fail(Failure(code="node_error", message=message, platform_fault=True))

    def _start(self) -> None:
        assignment = self.assignment
        port = assignment.master_port or self._port or 0
        env = job_environment(self._node, assignment, self.workspace, port)
        argv, env = self._node.runtime.wrap(assignment.command, env)
        self.workspace.assignment_file.write_text(assignment.model_dump_json())
        self._supervision.start(
            {
                "argv": argv,
                "env": env,
                "cwd": str(self.workspace.work),
                "prefix": f"[node {assignment.node_rank}] " if assignment.nodes > 1 else "",
                "grace_seconds": assignment.grace_seconds,
                "log_limit_bytes": assignment.log_limit_bytes,
                "tail_bytes": LOG_TAIL_BYTES,
            }
        )
        self._was_launched = True

    async def _collect(self) -> None:
        try:
            if self.workspace.output.is_dir() and os.listdir(self.workspace.output):
                await asyncio.to_thread(
                    staging.collect_outputs,
                    self._node.server,
                    self.assignment,
                    self.workspace,
                    self._unwanted,
                    self._note,
                )
        except staging.Abandoned:
            pass
        except staging.StagingError as error:
            self._note(str(error))
            self._fail(error.failure)
        except OSError as error:
            message = f"the outputs could not be read: {error.strerror}."
            self._fail(Failure(code="collect_failed", message=message, retriable=False))

    def _note(self, text: str) -> None:
        with suppress(OSError), self.workspace.log_file.open("ab") as file:
            file.write(f"[gardu] {text}\n".encode(errors="replace"))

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
