"""A `python` command that a fork server runs. Jobs import this, so it needs no other package."""

import json
import os
import select
import signal
import socket
import subprocess
from contextlib import suppress


class ForkedProcess:
    """What tests use of `subprocess.Popen`. It is a real process, but no child of this one."""

    def __init__(self, address, arguments, streams, env, cwd=None):
        self.arguments, self.returncode = arguments, None
        request = {"arguments": arguments, "env": env, "cwd": os.path.abspath(cwd or ".")}
        self._connection = socket.socket(socket.AF_UNIX)
        self._connection.connect(address)
        socket.send_fds(self._connection, [b"."], streams)
        self._connection.sendall(json.dumps(request).encode() + b"\n")
        self.pid = self._read_number()

    def _read_number(self):
        with self._connection.makefile("rb", buffering=0) as lines:
            if not (line := lines.readline()):
                raise ChildProcessError(f"the fork server ended before {self.arguments} did")
        return int(line)

    def wait(self, timeout=None):
        if self.returncode is None:
            with select.epoll() as events:
                events.register(self._connection, select.EPOLLIN)
                if not events.poll(timeout):
                    raise subprocess.TimeoutExpired(self.arguments, timeout)
            self.returncode = self._read_number()
            self._connection.close()
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
