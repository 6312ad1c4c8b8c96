"""Keeps the node's attempts as the server wants them, over one connection that it dials itself."""

import asyncio
import random
import signal
import time
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import structlog
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from gardu.errors import ApiError
from gardu.protocol.agent import UNKNOWN_NODE_CLOSE_CODE, Assignment, Desired, Phase
from gardu.protocol.splicing import until_first_ends
from gardu_agent.attempts import ending
from gardu_agent.attempts.attempt import Attempt
from gardu_agent.attempts.failures import diagnosis
from gardu_agent.connection.reporter import Reporter
from gardu_agent.context import AttemptContext
from gardu_agent.health import cached_folders, housekeeping, pressure
from gardu_agent.health.monitor import Monitor
from gardu_agent.node import Node
from gardu_agent.storage.erasure import Eraser
from gardu_agent.storage.shared_mount import Caretaker
from gardu_agent.storage.workspace import Workspace
from gardu_agent.supervisor.client import fork_server

log = structlog.get_logger()

_BUSY_POLL_SECONDS = 0.1
_BATCHING_SECONDS = 0.03  # Several attempts' reports cost the server little more than one.
# The server repeats the desired state every few seconds, so silence means a dead connection.
_SILENCE_SECONDS = 10
_LAST_REPORT_SECONDS = 5
_TRANSFER_THREADS = 64


class Agent:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._attempts: dict[str, Attempt] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._unidentified: list[Workspace] = []
        checkpoints = [root / "checkpoints" for root in (node.shared_dir, node.data_dir) if root]
        by_org = [node.cache.root / "files", node.packages.root]
        by_org += {node.cache.folders.root, node.warm_cache.folders.root}
        by_org += [node.shared_dir / "volumes"] if node.shared_dir else []
        self._eraser = Eraser(node.server, by_org + checkpoints)
        self._caretaker = Caretaker(node.mount) if node.mount else None
        self._changed = asyncio.Event()
        self._monitor = Monitor(node, self._attempts, self._changed.set)
        self._leaving = asyncio.Event()
        self._heartbeat_seconds = 1.0
        self._is_connected = self._has_warned = False

    async def serve(self) -> None:
        """Run until SIGTERM or SIGINT, then stop the jobs gracefully. After SIGKILL they go on."""
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(_TRANSFER_THREADS))
        delay_seconds = self._node.runtime.leaving_delay_seconds
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, loop.call_later, delay_seconds, self._leaving.set)
        await self._adopt_leftovers()
        await self._monitor.check_at_start()
        monitor = self._monitor
        node, attempts = self._node, self._attempts
        watches = [pressure.watch(node, attempts), monitor.watch(), monitor.hangs.watch()]
        watches.append(monitor.idleness.watch())
        watches.append(housekeeping.keep_room(node, attempts))
        watches.append(cached_folders.keep_leases(node, attempts))
        watches.append(cached_folders.watch_growth(node, attempts))
        if node.scratch:
            watches.append(housekeeping.keep_spare_disks(node.scratch))
        try:
            await until_first_ends(self._stay_connected(), self._leave_when_asked(), *watches)
        finally:
            for attempt in self._attempts.values():
                attempt.stop_transfers()
            if self._caretaker:
                self._caretaker.give_up.set()

    async def _adopt_leftovers(self) -> None:
        ending.mount_disks(self._node)
        for root in sorted((self._node.data_dir / "attempts").glob("*")):
            workspace = Workspace(root)
            if not workspace.assignment_file.exists():  # Its command was never started.
                await ending.remove_leftover(self._node, workspace)
                continue
            try:
                assignment = Assignment.model_validate_json(workspace.assignment_file.read_bytes())
            except (OSError, ValueError):
                self._unidentified.append(workspace)
                continue
            attempt = self._new_attempt(assignment)
            if attempt.was_launched:
                log.info("adopted an attempt", attempt_id=root.name)
                self._start(attempt)
            else:
                await ending.remove_leftover(self._node, workspace)

    async def _clear_unidentified(self, wanted_ids: Container[str]) -> None:
        """Their saved assignments are unreadable, so only the server knows if they are wanted."""
        while self._unidentified:
            workspace = self._unidentified.pop()
            if workspace.root.name not in wanted_ids:
                await ending.remove_leftover(self._node, workspace)

    def _new_attempt(self, assignment: Assignment) -> Attempt:
        return Attempt(AttemptContext(self._node, assignment, self._changed.set), self._monitor)

    def _start(self, attempt: Attempt) -> None:
        async def run(others: list[Attempt]) -> None:
            try:
                await attempt.run(others)
            except Exception:  # The server asks for it again, and what is left is then adopted.
                log.exception("an attempt was dropped", attempt_id=attempt.id)
            finally:
                del self._attempts[attempt.id]

        task = asyncio.create_task(run(list(self._attempts.values())))
        self._attempts[attempt.id] = attempt
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _leave_when_asked(self) -> None:
        await self._leaving.wait()
        log.info("leaving", attempts=len(self._attempts))
        self._stop_all()
        for attempt in list(self._attempts.values()):
            await attempt.processes_gone.wait()
        deadline = time.monotonic() + _LAST_REPORT_SECONDS
        while self._attempts and self._is_connected:
            if any(attempt.phase == Phase.EXITED for attempt in self._attempts.values()):
                deadline = time.monotonic() + _LAST_REPORT_SECONDS  # Outputs are still going up.
            if time.monotonic() > deadline:
                return
            await asyncio.sleep(0.02)

    def _stop_all(self) -> None:
        for attempt in self._attempts.values():
            attempt.stop(attempt.assignment.grace_seconds, diagnosis.SHUTDOWN)
        self._changed.set()

    async def _stay_connected(self) -> None:
        url = f"{self._node.server.websocket_url}/v1/agent/connect"
        headers = {"Authorization": f"Bearer {self._node.server.api_key}"}
        dial = partial(connect, url, additional_headers=headers, open_timeout=5, close_timeout=1)
        while True:
            try:
                async with dial(max_size=None, ping_interval=None) as socket:
                    await self._serve_connection(socket)
            except (OSError, WebSocketException) as error:
                closed = error.rcvd if isinstance(error, ConnectionClosed) else None
                if closed and closed.code == UNKNOWN_NODE_CLOSE_CODE:
                    await self._exit_as_unknown()
                if not self._has_warned:
                    log.warning("the server is away; jobs go on", error=repr(error))
                self._has_warned = True
            await asyncio.sleep(self._heartbeat_seconds * random.uniform(0.2, 1))

    async def _exit_as_unknown(self) -> None:
        for attempt in self._attempts.values():
            attempt.discard()
        await asyncio.gather(*self._tasks)
        message = "the server does not know this node's credential; join with a new --token"
        raise ApiError(401, "unauthenticated", message)

    async def _serve_connection(self, socket: ClientConnection) -> None:
        node = self._node
        node.address = node.address or socket.local_address[0]
        hello = node.hello(self._monitor.condition.fault)
        await socket.send(hello.model_dump_json())
        reporter = Reporter(socket.send, self._monitor)
        await self._receive(socket, reporter)
        log.info("connected", node=node.name, gpu_type=hello.gpu_type, gpus=hello.gpus)

        async def listen() -> None:
            while True:
                await self._receive(socket, reporter)

        self._is_connected, self._has_warned = True, False
        try:
            await until_first_ends(listen(), self._keep_reporting(reporter))
        finally:
            self._is_connected = False

    async def _receive(self, socket: ClientConnection, reporter: Reporter) -> None:
        async with asyncio.timeout(_SILENCE_SECONDS):
            desired = Desired.model_validate_json(await socket.recv())
        self._heartbeat_seconds = desired.heartbeat_seconds
        self._monitor.sampler.period_seconds = desired.telemetry_seconds
        self._monitor.wanted_test_id = desired.self_test_id
        wanted = {assignment.attempt_id: assignment for assignment in desired.assignments}
        await self._clear_unidentified(wanted)
        for attempt_id in self._attempts.keys() - wanted.keys():
            self._attempts[attempt_id].discard()
        for attempt_id, assignment in wanted.items():
            if attempt_id not in self._attempts:
                self._start(self._new_attempt(assignment))
            try:
                self._attempts[attempt_id].update(assignment)
            except Exception:  # The next message repeats it.
                log.exception("an attempt could not be updated", attempt_id=attempt_id)
        self._node.undelivered.follow(desired.undelivered, self._attempts)
        self._eraser.follow(desired.erasures)
        if self._caretaker:
            self._caretaker.follow(desired.mount_requests)
        reporter.follow(desired.assignments)
        if not self._attempts:
            fork_server.stop_if_idle()
        if self._leaving.is_set():
            self._stop_all()
        self._changed.set()

    async def _keep_reporting(self, reporter: Reporter) -> None:
        while True:
            self._changed.clear()
            attempts = [attempt for attempt in self._attempts.values() if not attempt.is_replaced]
            has_more = await reporter.send_updates(
                attempts, self._heartbeat_seconds, leaving=self._leaving.is_set()
            )
            if len(attempts) > 1 and not has_more:
                await asyncio.sleep(_BATCHING_SECONDS)
            pause_seconds = reporter.seconds_to_heartbeat()
            if attempts:
                pause_seconds = 0 if has_more else min(pause_seconds, _BUSY_POLL_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause_seconds):
                    await self._changed.wait()
