"""Runs one attempt's command on one node, and does not exit until all its processes are gone.

It is a process of its own, so a job outlives its agent. It adopts every orphan of the job:
torchrun's workers lead their own sessions, so a signal to a process group would miss them.
A job on an idle node waits for its imports, so it has only a few, of the standard library.

In its folder it reads `launch`, and writes `log` and the marshalled records of `status`.
Its standard input is a FIFO of commands, whose closing tells the agent that it has ended.
"""

import marshal
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from gardu_agent.limits import cgroup
from gardu_agent.supervisor.log_writer import Log
from gardu_agent.supervisor.process_tree import (
    KEEPER_NAME,
    descendants,
    first_process,
    is_shell_named,
    libc,
)

_PR_SET_CHILD_SUBREAPER = 36
# How long leftovers get after the command itself has ended: enough for `tee` to finish.
_LINGER_SECONDS = 2.0
_POLL_SECONDS = 0.05
_LIMITS_POLL_SECONDS = 0.25
_ENGINE_SECONDS = 30  # For a container engine to kill a container.
_FIFO_FLAGS = os.O_RDWR | os.O_NONBLOCK  # The job may have killed what reads it.
_FILTERS = b"awk cat cut gawk grep gzip mawk sed tee tr ts".split()
_LIMIT_NOTES = {
    "memory": "A process was killed, because the job passed its memory limit.",
    "node": "A process was killed, because the node ran out of memory.",
    "pids": "A process or thread could not start, because the job reached its limit on them.",
}


def _is_output_filter(pid: int) -> bool:
    """Such as the `tee` in `train | tee log`: without it, the job would die at its next print."""
    with open(f"/proc/{pid}/comm", "rb") as file:
        name = file.read().strip()
    return name in _FILTERS and os.readlink(f"/proc/{pid}/fd/0").startswith("pipe:")


def _oom_kills() -> int:
    with open("/proc/vmstat", "rb") as file:
        return int(file.read().partition(b"\noom_kill ")[2].partition(b"\n")[0] or 0)


def _set_oom_score(score: int) -> None:
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write(str(score))


class Supervisor:
    def __init__(self, folder: str) -> None:
        with open(f"{folder}/launch", "rb") as file:
            self._launch = launch = marshal.load(file)
        os.unlink(f"{folder}/launch")  # It holds the secrets.
        limits = launch["log_limit_bytes"], launch["tail_bytes"]
        self._log = Log(f"{folder}/log", launch["prefix"].encode(), *limits, launch["masks"])
        self._status = os.open(f"{folder}/status", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._command_pid = 0
        # It stays open to the end: slirp4netns takes its closing as the sign to exit.
        self._start_fifo = launch["start_fifo"] and os.open(launch["start_fifo"], _FIFO_FLAGS)
        self._is_held = bool(self._start_fifo)
        self._root: int | None = None if launch["box"] else os.getpid()  # Who adopts orphans.
        self._unread = b""
        self._exit_code: int | None = None
        self._interrupted = False
        self._trouble: str | None = None
        self._watched_cgroups: dict[str, str] = {}
        self._check_limits_at = 0.0
        self._passed_limit: tuple[str, int] | None = None
        self._last_seen: tuple[int, int] | None = None  # The machine's kills, and the job's limit.
        self._kill_at: float | None = None
        self._asked_engine_at = 0.0
        self._terminated: set[int] = set()
        self._cut_off_at = time.monotonic() + launch["cut_off_seconds"]

    def run(self) -> None:
        if libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
            raise OSError("cannot become a subreaper")
        signals, signal_sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(signal_sink, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        # The write end stays open here too, so the pipe never reads as ended.
        output, self._output_sink = os.pipe()
        oom_kills_before = _oom_kills()
        started_ns = None if self._is_held else time.monotonic_ns()
        self._record(started_ns=started_ns, pid=os.getpid(), box=self._launch["box"])
        self._start_command()
        while self._reap():
            if self._kill_at is None and time.monotonic() >= self._cut_off_at:
                self._stop(self._launch["grace_seconds"], "cut_off")
            wake_at = self._cut_off_at
            if self._watched_cgroups:
                if time.monotonic() >= self._check_limits_at:
                    self._check_limits()
                wake_at = min(wake_at, self._check_limits_at)
            self._signal_if_stopping()
            timeout = wake_at - time.monotonic() if self._kill_at is None else _POLL_SECONDS
            for ready in select.select([output, signals, 0], [], [], max(0, timeout))[0]:
                data = os.read(ready, 2**16)
                if ready == output:
                    self._write(self._log.write, data)
                elif ready == 0:
                    self._read_commands(data)
                elif signal.SIGTERM in data:
                    self._stop(self._launch["grace_seconds"], "signalled")
        ended_ns = time.monotonic_ns()
        while select.select([output], [], [], 0)[0]:
            self._write(self._log.write, os.read(output, 2**16))
        self._check_limits()
        self._write(self._log.close)
        self._record(
            ended_ns=ended_ns,
            exit_code=self._exit_code,
            interrupted=self._interrupted,
            trouble=self._trouble,
            saw_oom_kill="memory" not in self._watched_cgroups and _oom_kills() > oom_kills_before,
        )
        for folder in self._launch["cgroups"]:
            cgroup.remove(folder)

    def _check_limits(self) -> None:
        """Or what is left of the job would wait for the lost process, on the meter."""
        self._check_limits_at = time.monotonic() + _LIMITS_POLL_SECONDS
        oom_kills = _oom_kills()
        passed = cgroup.passed_limit(self._watched_cgroups) or self._killed_unseen(oom_kills)
        if passed and passed != self._passed_limit:
            self._passed_limit = passed
            self._write(self._log.note, _LIMIT_NOTES[passed[0]])
        # A stop that came first keeps its reason, and its grace period.
        if self._passed_limit is None or self._interrupted:
            return
        was_killed = self._passed_limit[0] != "pids" and self._exit_code == 128 + signal.SIGKILL
        if was_killed or not self._launch["survives_limits"]:
            self._record(passed_limit=self._passed_limit)
            self._interrupted = True  # Even if the command has ended with 0.
            if not self._launch["has_keeper"]:  # Or the agent reports it, and the job is kept.
                self._stop(0)

    def _killed_unseen(self, oom_kills: int) -> tuple[str, int] | None:
        """If the kernel kills process 1, the engine may remove the cgroup before it is read."""
        folder = self._watched_cgroups.get("memory")
        if folder and (limit_bytes := cgroup.limit_of("memory", folder)):
            self._last_seen = oom_kills, int(limit_bytes)
        elif self._last_seen and not self._passed_limit and self._exit_code == 128 + signal.SIGKILL:
            oom_kills_then, limit_then = self._last_seen
            return ("memory", limit_then) if oom_kills > oom_kills_then else None
        return None

    def _record(self, **fields: object) -> None:
        os.write(self._status, marshal.dumps(fields))

    def _start_command(self) -> None:
        argv = self._launch["argv"]
        os.chdir(self._launch["cwd"])
        os.environ["PATH"] = self._launch["env"].get("PATH", os.defpath)
        try:
            self._command_pid = self._spawn(argv)
        except OSError as error:
            self._log.note(f"Cannot run {argv[0]!r}: {error.strerror}.")
            self._exit_code = 127 if isinstance(error, FileNotFoundError) else 126

    def _run_beside(self, shell_line: str) -> None:
        with suppress(OSError):
            if self._start_fifo:  # Process 1 starts it, so it is confined as the command is.
                os.write(self._start_fifo, f"{shell_line}\n".encode())
            else:
                self._spawn(["/bin/sh", "-c", shell_line])

    def _spawn(self, argv: list[str]) -> int:
        # The job inherits it, so that the kernel kills the job first when memory runs out.
        _set_oom_score(1000)
        try:
            return os.posix_spawnp(
                argv[0],
                argv,
                self._launch["env"],
                file_actions=[
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                    (os.POSIX_SPAWN_DUP2, self._output_sink, 1),
                    (os.POSIX_SPAWN_DUP2, self._output_sink, 2),
                ],
                setpgroup=0,  # Not `setsid`, which conda's builds of Python lack.
                setsigmask=(),
                setsigdef=set(range(1, 32)) - {signal.SIGKILL, signal.SIGSTOP},
            )
        finally:
            _set_oom_score(0)

    def _write(self, write: Callable[..., None], *content: bytes | str) -> None:
        try:
            write(*content)
        except OSError:
            self._trouble = self._trouble or "disk_full"
            self._stop(0)

    def _read_commands(self, commands: bytes) -> None:
        *lines, self._unread = (self._unread + commands).split(b"\n")
        for line in map(bytes.decode, lines):
            verb, _, argument = line.partition(" ")
            if verb == "stop":
                self._stop(float(argument))
            elif verb == "release" and self._is_held and self._kill_at is None:
                self._is_held = False
                self._record(started_ns=time.monotonic_ns())
                os.write(self._start_fifo, b"\n")
            elif verb == "run" and not self._is_held and self._kill_at is None:
                self._run_beside(argument)
            elif verb == "watch":
                controller, _, folder = argument.partition(" ")
                self._watched_cgroups[controller] = folder
            elif verb == "wanted":  # The server has just asked for this attempt again.
                self._cut_off_at = time.monotonic() + self._launch["cut_off_seconds"]
            elif verb == "note":
                self._write(self._log.note, argument)

    def _stop(self, grace_seconds: float, trouble: str | None = None) -> None:
        self._reap()  # A command that has just finished was not interrupted.
        if self._exit_code is None and not self._interrupted:
            self._interrupted, self._trouble = True, self._trouble or trouble
        deadline = time.monotonic() + grace_seconds
        self._kill_at = deadline if self._kill_at is None else min(self._kill_at, deadline)

    def _reap(self) -> bool:
        """Collect the processes that have ended. Return whether any are left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self._command_pid and self._exit_code is None:
                code = os.waitstatus_to_exitcode(status)
                self._exit_code = code if code >= 0 else 128 - code
                if self._kill_at is None:
                    linger_seconds = min(_LINGER_SECONDS, self._launch["grace_seconds"])
                    self._kill_at = time.monotonic() + linger_seconds

    def _signal_if_stopping(self) -> None:
        if self._kill_at is None:
            return
        if time.monotonic() >= self._kill_at:
            self._kill(self._kill_at)
            return
        self._root = self._root or first_process(self._launch["box"])
        if self._root:
            with suppress(OSError):  # The container may just have ended.
                self._terminate(self._root)

    def _terminate(self, root: int) -> None:
        """SIGTERM, once, to each process that has no parent to pass it on."""
        is_first, own_group = not self._terminated, self._command_pid
        if self._launch["box"]:
            own_group = os.getpgid(root)
            if is_first:
                os.kill(root, signal.SIGTERM)  # It then waits for the others.
        for pid, (parent, group) in descendants(root).items():
            # Only at first for the group: what a handler starts later is its way of cleaning up.
            if pid not in self._terminated and (
                parent == root or (is_first and group == own_group) or self._is_keeper(parent)
            ):
                self._terminated.add(pid)
                with suppress(OSError):
                    if not _is_output_filter(pid):
                        os.kill(pid, signal.SIGTERM)

    def _is_keeper(self, pid: int) -> bool:
        return bool(self._launch["has_keeper"]) and is_shell_named(pid, KEEPER_NAME)

    def _kill(self, due_at: float) -> None:
        argv = self._launch["kill_argv"]
        if argv and time.monotonic() < due_at + _ENGINE_SECONDS:
            # The engine's client stays, so that the attempt ends when the container does.
            if time.monotonic() > self._asked_engine_at + 1:
                quiet = [(os.POSIX_SPAWN_OPEN, n, os.devnull, os.O_RDWR, 0) for n in range(3)]
                os.posix_spawn(argv[0], argv, self._launch["env"], file_actions=quiet)
                self._asked_engine_at = time.monotonic()
            return
        for pid in descendants(os.getpid()):
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)


def serve_forks() -> None:
    """Fork a supervisor for each folder that the agent names, until it closes its socket."""
    agent = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps them.
    while True:
        folder, descriptors, *_ = socket.recv_fds(agent, 2**13, 1)
        if not descriptors:
            os._exit(0)
        [commands] = descriptors
        if os.fork() == 0:
            os.setsid()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.dup2(commands, agent.detach())
            os.close(commands)
            Supervisor(os.fsdecode(folder)).run()
            os._exit(0)
        os.close(commands)
