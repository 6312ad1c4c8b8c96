"""The agent's side of a supervisor: starts one, or finds the one that an earlier agent left."""

import asyncio
import atexit
import marshal
import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from gardu.protocol.agent import LOG_TAIL_BYTES, SHORTEST_MASKED_BYTES
from gardu_agent.supervisor.process_tree import first_process

# Without `site`, and imported so that its bytecode is cached: both shorten every job's start.
_FORK_SERVER_ARGV = (
    *(sys.executable, "-I", "-S", "-X", "utf8", "-c"),
    "import sys; sys.path.append(sys.argv[1]); "
    "from gardu_agent.supervisor.main import serve_forks; serve_forks()",
    str(Path(__file__).parents[2]),
)
_FORK_SERVER_IDLE_SECONDS = 30
_LAST_OUTPUT_BYTES = 4096


class _ForkServer:
    """Forks supervisors, since starting Python would be most of a short job's cost."""

    def __init__(self) -> None:
        self._running: tuple[socket.socket, subprocess.Popen[bytes]] | None = None
        self._used_at = 0.0
        atexit.register(self._close)

    def fork(self, control: Path, commands: int) -> None:
        self._used_at = time.monotonic()
        if self._running and self._running[1].poll() is not None:
            self._close()
        self._running = self._running or self._start()
        socket.send_fds(self._running[0], [os.fsencode(control)], [commands])

    def stop_if_idle(self) -> None:
        if self._running and time.monotonic() > self._used_at + _FORK_SERVER_IDLE_SECONDS:
            self._used_at = time.monotonic()
            with suppress(psutil.Error):
                if not psutil.Process(self._running[1].pid).children():
                    self._close()

    def _start(self) -> tuple[socket.socket, subprocess.Popen[bytes]]:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            return ours, subprocess.Popen(
                _FORK_SERVER_ARGV,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
                start_new_session=True,
            )

    def _close(self) -> None:
        if self._running:
            (link, process), self._running = self._running, None
            link.close()
            process.wait()


fork_server = _ForkServer()


@dataclass(frozen=True)
class Launch:
    """What the supervisor is to start."""

    argv: list[str]
    env: dict[str, str] = field(repr=False)
    box: str | None = None  # The name of the container or sandbox that holds the job.
    kill_argv: list[str] | None = None  # Where its processes are not the supervisor's descendants.
    cgroups: list[str] = field(default_factory=list)  # Folders to remove when it has ended.


@dataclass(frozen=True)
class Options:
    cut_off_seconds: int  # It stops the command when it has not been kept alive for this long.
    grace_seconds: int
    log_limit_bytes: int
    masks: list[bytes] = field(repr=False)
    prefix: str = ""  # For each line of the log.
    survives_limits: bool = False  # It goes on when a limit has cost it one of its processes.
    has_keeper: bool = False  # The command runs under `attempts/keeper.py`.


@dataclass(frozen=True)
class Status:
    """What a supervisor records. It may be an older release's, so these names stay."""

    started_ns: int | None = None  # On the machine's monotonic clock, which all processes share.
    ended_ns: int | None = None
    exit_code: int | None = None
    interrupted: bool = False
    trouble: str | None = None
    saw_oom_kill: bool = False  # On the whole machine, for a command with no memory limit.
    passed_limit: tuple[str, int] | None = None  # As `cgroup.passed_limit` returns it.
    pid: int | None = None
    box: str | None = None  # As in `Launch`.


def masks_of(secrets: Mapping[str, str]) -> list[bytes]:
    """Line by line, since a log is marked with its node line by line."""
    lines = {line.strip() for secret in secrets.values() for line in secret.encode().splitlines()}
    return sorted(line for line in lines if len(line) >= SHORTEST_MASKED_BYTES)


def make_start_fifo(path: Path) -> None:
    path.unlink(missing_ok=True)
    os.mkfifo(path)
    path.chmod(0o644)


class SupervisorClient:
    def __init__(self, control: Path, progress_file: Path | None = None) -> None:
        self._control, self._progress_file = control, progress_file
        self._fifo = control / "commands"
        self._root: psutil.Process | None = None
        self._commands: int | None = None

    def start(
        self, launch: Launch, cwd: Path, options: Options, start_fifo: Path | None = None
    ) -> None:
        """With a FIFO, the command waits at it, and its time counts only from `release`."""
        settings = vars(launch) | vars(options) | {"cwd": str(cwd), "tail_bytes": LOG_TAIL_BYTES}
        settings["start_fifo"] = start_fifo and str(start_fifo)
        (self._control / "launch").write_bytes(marshal.dumps(settings))
        os.mkfifo(self._fifo, 0o600)
        supervisor_end = os.open(self._fifo, os.O_RDWR)
        try:
            self.attach()
            fork_server.fork(self._control, supervisor_end)
        finally:
            os.close(supervisor_end)

    def attach(self) -> bool:
        """Whether a supervisor is alive: a FIFO with no reader cannot be opened for writing."""
        with suppress(OSError):
            self._commands = os.open(self._fifo, os.O_WRONLY | os.O_NONBLOCK)
        return self.is_attached

    @property
    def is_attached(self) -> bool:
        return self._commands is not None

    def watch_limits(self, folders: Mapping[str, str]) -> None:
        """Have it stop the command when one of these cgroups kills or refuses a process."""
        for controller, folder in folders.items():
            self._send(f"watch {controller} {folder}")

    def release(self) -> None:
        """Safe to repeat."""
        self._send("release")

    def run_beside(self, shell_line: str) -> None:
        """Have it run beside the command, confined as that is. Its output goes to the log."""
        self._send(f"run {shell_line}")

    def stop(self, grace_seconds: float) -> None:
        """SIGTERM now, and SIGKILL after the grace period."""
        self._send(f"stop {grace_seconds}")

    async def abort(self) -> None:
        """Kill whatever it has started, and wait until that is gone."""
        if self.is_attached:
            self.stop(0)
            await self.ended()

    def keep_alive(self) -> None:
        """The server still wants the attempt, which puts off the supervisor's cut-off."""
        self._send("wanted")

    def _send(self, command: str) -> None:
        if self._commands is not None:
            with suppress(OSError):
                os.write(self._commands, f"{command}\n".encode())

    async def note(self, text: str) -> None:
        """Have the supervisor put a remark in the log, between two of the job's lines."""
        for line in text.splitlines():
            self._send(f"note {line[:300]}")  # Short enough to pass the FIFO whole.
            await asyncio.sleep(0.001)

    def root(self) -> psutil.Process | None:
        """Process 1 of the container or sandbox, or else the supervisor."""
        if self._commands is None:
            return None
        if self._root is None:
            status = self.status()
            pid = first_process(status.box) if status.box else status.pid
            with suppress(psutil.Error):
                self._root = psutil.Process(pid) if pid else None
        return self._root

    def processes(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if root := self.root():
                return root.children(recursive=True)
        return []

    def last_output(self) -> str:
        with suppress(OSError), (self._control / "log").open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _LAST_OUTPUT_BYTES))
            return file.read().decode(errors="replace")
        return ""

    def status(self) -> Status:
        fields: dict[str, Any] = {}
        with suppress(OSError, EOFError, ValueError), (self._control / "status").open("rb") as file:
            while True:
                fields |= marshal.load(file)
        return Status(**fields)

    async def ended(self) -> Status:
        """Wait until the attempt has no process left."""
        if self._commands is not None:
            loop, closed = asyncio.get_running_loop(), asyncio.Event()
            # The write end of a FIFO turns readable only when its last reader has gone.
            loop.add_reader(self._commands, closed.set)
            try:
                await closed.wait()
            finally:
                loop.remove_reader(self._commands)
            os.close(self._commands)
            self._commands = None
        status = self.status()
        # One search can miss a process: in the middle of an exec, it has no environment.
        empty_searches = 0
        while status.ended_ns is None and empty_searches < 2:
            empty_searches = 0 if await asyncio.to_thread(self._kill_strays) else empty_searches + 1
            await asyncio.sleep(0.05)
        return status

    def _kill_strays(self) -> bool:
        """The supervisor was itself killed, so find the job's processes by their environment."""
        marker = str(self._progress_file)
        strays: list[psutil.Process] = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("GARDU_PROGRESS_FILE") == marker:
                    strays += [process, *process.children(recursive=True)]
        for process in strays:
            with suppress(psutil.Error):
                process.kill()
        return bool(strays)
