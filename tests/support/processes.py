"""Starts real processes on loopback, and ends exactly those."""

import os
import random
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from gardu_agent.network import ports
from tests.support import warm

ROOT = Path(__file__).parents[2]
GARDU = [sys.executable, "-m", "gardu"]
# Loading the certificates takes longer than a request, and plain HTTP needs none.
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
PLAIN_HTTP = {"verify": NO_CERTIFICATES, "timeout": 60}  # httpx would wait for only 5 s.
# Gardu's own processes always get this. It is also for the `env` of a job that imports torch.
FAST_START = {"PYTHONPATH": str(ROOT / "tests/support/fast_start")}
_HELD_PORTS = []
_SERVER_COMMANDS = {"up", "api", "worker", "metering", "bootstrap", "sign-in-link", "backup"}
_SERVER_COMMANDS |= {"restore", "rotate-key", "export-org", "erase-org"}


def clean_env(**extra):
    env = {name: value for name, value in os.environ.items() if not name.startswith("GARDU_")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every process would compile Gardu anew.
    env |= FAST_START | {"XDG_CONFIG_HOME": "/nonexistent"}
    return env | {name: str(value) for name, value in extra.items()}


def _start(command, streams, is_cold, **options):
    """Gardu's own commands are forks of a warm Python, unless their start is what is tested."""
    env = options.get("env") or dict(os.environ)
    usual = clean_env()
    sets_up_python = any(env[n] != usual.get(n) for n in env if n.startswith(("PYTHON", "LC_")))
    can_fork = command[:3] == GARDU and not sets_up_python
    if is_cold or not can_fork or not warm.WarmPython.is_allowed():
        stdin, stdout, stderr = streams
        return subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=stderr, **options)
    if command[3:4] == ["agent"]:
        python = warm.AGENT
    else:
        python = warm.CLI if _SERVER_COMMANDS.isdisjoint(command[3:5]) else warm.SERVER
    return python.fork(command[1:], streams, env, options.get("cwd"))


def gardu(*arguments, cwd=None, stdin=None, is_cold=False, **env):
    command = [*GARDU, *map(str, arguments)]
    with ExitStack() as exits:
        streams = [exits.enter_context(tempfile.TemporaryFile("w+")) for _ in range(3)]
        streams[0].write(stdin or "")
        streams[0].seek(0)
        process = _start(command, streams, is_cold, env=clean_env(**env), cwd=cwd)
        exits.callback(process.kill)
        process.wait(180)
        for stream in streams:
            stream.seek(0)
        printed = [stream.read() for stream in streams[1:]]
    return subprocess.CompletedProcess(command, process.returncode, *printed)


def free_port():
    """Below the kernel's own range, so that no connection takes it before a server binds it."""
    for port in random.SystemRandom().sample(range(10000, 20000), 100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            # Nor another test process, while the server starts or is down.
            if token := ports.hold(port):
                _HELD_PORTS.append(token)
                return port
    raise RuntimeError("no free port")


def program(name, package, folders=(), installer="apt-get install"):
    found = shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ["PATH"]]))
    if found is None:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"{name} is missing; install it with '{installer} {package}'")
    return found


def eventually(check, what="the condition", timeout_seconds=180):
    """The check's first true result. The timeout only keeps a broken test from hanging."""
    began = time.monotonic()
    while not (result := check()):
        waited_seconds = time.monotonic() - began
        if waited_seconds > timeout_seconds:
            raise AssertionError(f"{what} never came")
        # Ever less often, since checks take their processor time from what they wait for.
        time.sleep(min(0.04 + waited_seconds / 10, 0.5))
    return result


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Service:
    """A process that can be killed and started again."""

    def __init__(self, command, log_file, is_cold=False, **options):
        self.command = [str(part) for part in command]
        self.log_file = Path(log_file)
        self._is_cold, self._options = is_cold, options
        self._left_behind = []
        self.start()

    def start(self):
        with open(os.devnull) as nothing, self.log_file.open("ab") as log:
            self.process = _start(self.command, [nothing, log, log], self._is_cold, **self._options)

    def descendants(self):
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def until(self, check, what):
        def ready():
            assert self.process.poll() is None, f"{what} failed:\n{self.log_file.read_text()}"
            return check()

        return eventually(ready, what)

    def kill(self, *, with_descendants=False):
        """SIGKILL. With its descendants, it is as if the machine had lost power."""
        with suppress(ProcessLookupError):
            self.process.send_signal(signal.SIGSTOP)
        descendants = self.descendants()
        self.process.kill()
        self.process.wait()
        self._left_behind += descendants
        if with_descendants:
            self._kill_left_behind()

    def stop(self, number=signal.SIGTERM):
        self._left_behind += self.descendants()
        self.process.send_signal(number)
        self.process.send_signal(signal.SIGCONT)
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()
            self._kill_left_behind()

    def _kill_left_behind(self):
        doomed = list(self._left_behind)
        for process in self._left_behind:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                doomed += process.children(recursive=True)
        for process in doomed:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        eventually(lambda: not any(p.is_running() and is_alive(p.pid) for p in doomed))
        self._left_behind = []
