"""Runs shell lines on several of the job's nodes at once, over one connection to each."""

import asyncio
import os
import signal
from asyncio.subprocess import PIPE, Process
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

import asyncssh

from gardu_agent.access.in_job import caller, client
from gardu_agent.access.in_job.gang import Gang
from gardu_agent.access.in_job.sessions import SCRIPT_VARIABLE, STEP_VARIABLE, end_leftovers

_Running = Process | asyncssh.SSHClientProcess[bytes]

# In a variable, since any user of a machine can read a command line.
_RUN_SCRIPT = f'set -- "${SCRIPT_VARIABLE}"; unset {SCRIPT_VARIABLE}; eval "$1"'
_ENTER = 'exec "$(command -v bash || echo /bin/sh)" -c "$0"'
_PASSED_ON = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_KILL_SECONDS = 10  # From the SIGTERM that follows another task's failure.


class Task(NamedTuple):
    rank: int  # Of its node.
    script: str
    label: str = ""  # Before each line of its output.
    is_of_step: bool = False  # What it leaves running ends with it.


class Tasks:
    def __init__(self, gang: Gang, tasks: Sequence[Task]) -> None:
        self._gang, self._tasks = gang, tasks
        self._running: list[_Running] = []
        self._is_stopping = asyncio.Event()

    async def run(self, *, sends_input: bool, stops_at_failure: bool) -> int:
        """The status of the failure that stopped the others, or else the highest."""
        ranks = list({task.rank for task in self._tasks} - {self._gang.rank})
        made = await asyncio.gather(*(client.connect(self._gang, rank) for rank in ranks))
        connections = dict(zip(ranks, made, strict=True))
        starts = [_start(task, connections.get(task.rank)) for task in self._tasks]
        processes = await asyncio.gather(*starts)
        self._running, loop = list(processes), asyncio.get_running_loop()
        for number in _PASSED_ON:
            loop.add_signal_handler(number, self._signal, number)
        for number in signal.SIGTERM, signal.SIGINT:
            loop.add_signal_handler(number, self._stop)
        feeding = asyncio.create_task(_feed(processes, sends_input))
        codes, cause = [], None
        try:
            for ending in asyncio.as_completed(map(self._attend, self._tasks, processes)):
                codes.append(await ending)
                if codes[-1] and stops_at_failure and not self._is_stopping.is_set():
                    cause = codes[-1]
                    self._stop()
                    loop.call_later(_KILL_SECONDS, self._signal, signal.SIGKILL)
        finally:
            feeding.cancel()
            self._stop()
        return cause or max(codes)

    async def _attend(self, task: Task, process: _Running) -> int:
        label = task.label.encode()
        with ExitStack() as exits:
            if task.is_of_step and isinstance(process, Process):
                ending = asyncio.create_task(end_leftovers(process, self._is_stopping))
                exits.callback(ending.cancel)
            await asyncio.gather(_show(process.stdout, 1, label), _show(process.stderr, 2, label))
        if isinstance(process, Process):
            code = await process.wait()
        else:
            code = await client.exit_code(process, self._gang.members[task.rank].host)
        self._running.remove(process)
        return caller.exit_status(code)

    def _stop(self) -> None:
        """Once, since DeepSpeed sends SIGINT and SIGTERM, and a second would cut a save short."""
        if not self._is_stopping.is_set():
            self._is_stopping.set()
            self._signal(signal.SIGTERM)

    def _signal(self, number: int) -> None:
        for process in self._running:
            with suppress(OSError):
                if isinstance(process, Process):
                    os.killpg(process.pid, number)
                else:
                    process.send_signal(signal.Signals(number).name.removeprefix("SIG"))


async def _start(task: Task, connection: asyncssh.SSHClientConnection | None) -> _Running:
    env = {SCRIPT_VARIABLE: task.script}
    if connection:
        env |= {STEP_VARIABLE: "1"} if task.is_of_step else {}
        return await connection.create_process(_RUN_SCRIPT, env=env, encoding=None)
    return await asyncio.create_subprocess_exec(
        *("/bin/sh", "-c", _ENTER, _RUN_SCRIPT),
        env=caller.environment() | env,
        stdin=PIPE,
        stdout=PIPE,
        stderr=PIPE,
        start_new_session=True,
    )


async def _feed(processes: Sequence[_Running], sends_input: bool) -> None:
    writers = [process.stdin for process in processes if process.stdin]
    while sends_input and (data := await caller.read_input()):
        for writer in writers:
            with suppress(OSError, asyncssh.Error):
                writer.write(data)
                await writer.drain()
    for writer in writers:
        with suppress(OSError):
            writer.write_eof()


async def _show(
    reader: asyncio.StreamReader | asyncssh.SSHReader[bytes] | None, descriptor: int, label: bytes
) -> None:
    """In whole lines, so that two tasks' do not mix."""
    rest = b""
    with suppress(asyncssh.Error):  # The exit code then says that the connection was lost.
        while reader and (data := await reader.read(caller.PIECE_BYTES)):
            lines = (rest + data).splitlines(keepends=True)
            is_whole = lines[-1].endswith((b"\n", b"\r")) or len(lines[-1]) > caller.PIECE_BYTES
            rest = b"" if is_whole else lines.pop()
            caller.write(descriptor, b"".join(label + line for line in lines))
    caller.write(descriptor, rest and label + rest)
