"""The agent's side of a supervisor: starts one, or finds the one that an earlier agent left."""

import asyncio
import marshal
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from gardu_agent.workspace import Workspace

# Without `site`, and imported so that its bytecode is cached: both shorten every job's start.
_SUPERVISOR = (
    *(sys.executable, "-I", "-S", "-X", "utf8", "-c"),
    "import sys; sys.path.append(sys.argv[1]); "
    "from gardu_agent import supervisor; supervisor.main(sys.argv[2])",
    str(Path(__file__).parents[1]),
)


@dataclass(frozen=True)
class Status:
    started_ns: int | None = None  # On the machine's monotonic clock, which all processes share.
    ended_ns: int | None = None
    exit_code: int | None = None
    interrupted: bool = False
    trouble: str | None = None
    saw_oom_kill: bool = False
    pid: int | None = None


class Supervision:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._fifo = workspace.control / "commands"
        self._commands: int | None = None
        self._child: subprocess.Popen[bytes] | None = None

    def start(self, launch: dict[str, Any]) -> None:
        control = self._workspace.control
        (control / "launch").write_bytes(marshal.dumps(launch))
        os.mkfifo(self._fifo, 0o600)
        supervisor_end = os.open(self._fifo, os.O_RDWR)
        try:
            self.attach()
            self._child = subprocess.Popen(
                [*_SUPERVISOR, control],
                stdin=supervisor_end,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
                start_new_session=True,
            )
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

    def send(self, command: str) -> None:
        if self._commands is not None:
            with suppress(OSError):
                os.write(self._commands, f"{command}\n".encode())

    async def note(self, text: str) -> None:
        """Have the supervisor put a remark in the log, between two of the job's lines."""
        for line in text.splitlines():
            self.send(f"note {line[:300]}")  # Short enough to pass the FIFO whole.
            await asyncio.sleep(0.001)

    def processes(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self._commands is not None and (pid := self.status().pid):
                return psutil.Process(pid).children(recursive=True)
        return []

    def status(self) -> Status:
        facts: dict[str, Any] = {}
        with (
            suppress(OSError, EOFError, ValueError),
            (self._workspace.control / "status").open("rb") as file,
        ):
            while True:
                facts |= marshal.load(file)
        return Status(**facts)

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
        if self._child:
            await asyncio.to_thread(self._child.wait)
        status = self.status()
        # One search can miss a process: in the middle of an exec, it has no environment.
        empty_searches = 0
        while status.ended_ns is None and empty_searches < 2:
            empty_searches = 0 if await asyncio.to_thread(self._kill_strays) else empty_searches + 1
            await asyncio.sleep(0.05)
        return status

    def _kill_strays(self) -> bool:
        """The supervisor was itself killed, so find the job's processes by their environment."""
        marker = str(self._workspace.progress_file)
        strays: list[psutil.Process] = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("GARDU_PROGRESS_FILE") == marker:
                    strays += [process, *process.children(recursive=True)]
        for process in strays:
            with suppress(psutil.Error):
                process.kill()
        return bool(strays)
