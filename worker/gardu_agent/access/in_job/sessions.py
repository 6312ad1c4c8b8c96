"""Runs an SSH session's shell or command, with the job's variables."""

import asyncio
import os
import signal
import termios
from asyncio.subprocess import PIPE, Process
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

import asyncssh

from gardu_agent.access.in_job.caller import PIECE_BYTES, environment, exit_status

_Session = asyncssh.SSHServerProcess[bytes]

SCRIPT_VARIABLE = "GARDU_TASK_SCRIPT"  # The only one that a client may set.
STEP_VARIABLE = "GARDU_TASK_OF_STEP"  # By it, a client asks for `end_leftovers`.
_LEFTOVER_SECONDS = 3  # For one that is only passing on the last output, such as `tee`.
_HANG_UP_SECONDS = 1
_QUIET_SECONDS = 0.1
# Not a login shell, whose /etc/profile would replace the job's PATH. The file may set "$@".
_ENTER = """load() { . "$1"; }
load "$0"
export SHELL="${SHELL:-$(command -v bash || echo /bin/sh)}"
cd
exec "$SHELL" "$@"
"""


class Sessions:
    def __init__(self, env_file: str, on_typing: Callable[[], None]) -> None:
        self._env_file, self._on_typing = env_file, on_typing
        self._env = environment()
        self._running: dict[Process, _Session] = {}

    async def run(self, session: _Session) -> None:
        if session.subsystem:
            session.stderr.write(b"A job has no such SSH subsystem.\n")
            session.exit(1)
            return
        try:
            start = self._on_pipes if session.term_type is None else self._on_terminal
            code = await start(session)
        except (OSError, ValueError) as error:
            with suppress(OSError):
                session.stderr.write(f"[gardu] The session cannot start: {error}\n".encode())
            code = 126
        session.exit(exit_status(code))

    async def hang_up(self) -> None:
        """The job is ending. Each client still gets its command's status, if there is time."""
        closings = [asyncio.create_task(one.wait_closed()) for one in self._running.values()]
        for child in self._running:
            _signal(child, signal.SIGHUP)
        if closings:
            await asyncio.wait(closings, timeout=_HANG_UP_SECONDS)

    async def _on_pipes(self, session: _Session) -> int:
        child = await asyncio.create_subprocess_exec(
            *self._argv(session),
            env=self._env_of(session),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            limit=PIECE_BYTES,
            start_new_session=True,
        )
        stdin, stdout, stderr = child.stdin, child.stdout, child.stderr
        if not (stdin and stdout and stderr):
            raise OSError("the command has no pipes")

        async def feed(data: bytes) -> None:
            if data:
                stdin.write(data)
                await stdin.drain()
            else:
                stdin.close()

        outputs = [
            _copy(partial(stdout.read, PIECE_BYTES), session.stdout),
            _copy(partial(stderr.read, PIECE_BYTES), session.stderr),
        ]
        return await self._attend(session, child, _take_input(session, child, feed), outputs)

    async def _on_terminal(self, session: _Session) -> int:
        async def feed(data: bytes) -> None:
            self._on_typing()
            await _type(master, data)

        master, slave = os.openpty()
        try:
            try:
                _resize(master, *session.term_size[:2])
                child = await asyncio.create_subprocess_exec(
                    *self._argv(session),
                    env=self._env_of(session),
                    preexec_fn=partial(os.login_tty, slave),
                )
            finally:
                os.close(slave)
            os.set_blocking(master, False)
            feeding = _take_input(session, child, feed, partial(_resize, master))
            output = _copy(partial(_read_terminal, master, child), session.stdout)
            return await self._attend(session, child, feeding, [output])
        finally:
            os.close(master)

    async def _attend(
        self,
        session: _Session,
        child: Process,
        feeding: Awaitable[None],
        outputs: Sequence[Awaitable[None]],
    ) -> int:
        """Until the command and its output have ended. If the client leaves, so does it."""

        async def hang_up_when_closed() -> None:
            await session.wait_closed()
            _signal(child, signal.SIGHUP)

        def pass_on(name: str) -> None:
            if name == "TERM":
                is_stopping.set()
            _signal_by_name(child, name)

        is_stopping = asyncio.Event()
        self._running[child] = session
        # asyncssh would put a signal in the input, which nobody reads after its end.
        session.signal_received = pass_on  # type: ignore[method-assign, assignment]
        helpers = [asyncio.ensure_future(work) for work in (feeding, hang_up_when_closed())]
        if session.env.get(STEP_VARIABLE):
            helpers.append(asyncio.create_task(end_leftovers(child, is_stopping)))
        try:
            await asyncio.gather(*outputs)
            return await child.wait()
        finally:
            del self._running[child]
            for helper in helpers:
                helper.cancel()
            await asyncio.wait(helpers)

    def _argv(self, session: _Session) -> list[str]:
        command = [] if session.command is None else ["-c", session.command]
        return ["/bin/sh", "-c", _ENTER, self._env_file, *command]

    def _env_of(self, session: _Session) -> dict[str, str]:
        given = {"TERM": session.term_type, "SSH_AUTH_SOCK": session.channel.get_agent_path()}
        given[SCRIPT_VARIABLE] = session.env.get(SCRIPT_VARIABLE)
        return self._env | {name: value for name, value in given.items() if value}


async def end_leftovers(child: Process, is_stopping: asyncio.Event) -> None:
    """Slurm ends what a task leaves running. Holding the task's output, it would hold `srun`."""
    while child.returncode is None:  # `wait` would wait for the output too.
        await asyncio.sleep(_LEFTOVER_SECONDS)
    await asyncio.sleep(_LEFTOVER_SECONDS)
    if not is_stopping.is_set():  # A stop ends a shell at once, while its program may be saving.
        _signal(child, signal.SIGKILL)


async def _take_input(
    session: _Session,
    child: Process,
    feed: Callable[[bytes], Awaitable[None]],
    resize: Callable[[int, int], None] | None = None,
) -> None:
    """`feed` gets no bytes at the input's end."""
    with suppress(OSError, asyncssh.Error):
        data = None
        while data != b"":
            try:
                data = await session.stdin.read(PIECE_BYTES)
                await feed(data)
            except asyncssh.TerminalSizeChanged as changed:
                if resize:
                    resize(changed.width, changed.height)
            except asyncssh.SignalReceived as received:
                _signal_by_name(child, received.signal)
            except asyncssh.BreakReceived:
                _signal(child, signal.SIGINT)


async def _copy(read: Callable[[], Awaitable[bytes]], writer: asyncssh.SSHWriter[bytes]) -> None:
    """Once the client has left, what a command under `nohup` still writes is dropped."""
    while data := await read():
        with suppress(OSError, asyncssh.Error):
            writer.write(data)
            await writer.drain()


async def _read_terminal(master: int, child: Process) -> bytes:
    """A process in the background may hold the terminal, so the command's end is its end too."""
    loop = asyncio.get_running_loop()
    while True:
        had_ended = child.returncode is not None
        try:
            return os.read(master, PIECE_BYTES)
        except BlockingIOError:
            if had_ended:
                return b""
        except OSError:  # Nobody has it open any more.
            return b""
        readable = asyncio.Event()
        loop.add_reader(master, readable.set)
        timer = loop.call_later(_QUIET_SECONDS, readable.set)
        try:
            await readable.wait()
        finally:
            timer.cancel()
            loop.remove_reader(master)


async def _type(master: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(master, data) :]
        except BlockingIOError:
            await asyncio.sleep(0.005)


def _resize(master: int, columns: int, rows: int) -> None:
    termios.tcsetwinsize(master, (rows % 2**16, columns % 2**16))


def _signal_by_name(child: Process, name: str) -> None:
    _signal(child, getattr(signal, f"SIG{name}", 0))


def _signal(child: Process, number: int) -> None:
    with suppress(OSError):
        os.killpg(child.pid, number)
