"""A process's network namespace, which stays usable after the process has ended."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
import threading
from contextlib import ExitStack

from gardu_agent.network import socket_server
from gardu_agent.runtimes.base import SYSTEM_PATH

_NS_GET_USERNS, _NS_GET_OWNER_UID = 0xB701, 0xB704
_TIMEOUT_SECONDS = 30


class NetworkError(OSError):
    def __init__(self, text: str) -> None:
        super().__init__(0, " ".join(text.split())[:300])

    def __str__(self) -> str:
        return str(self.strerror)


def find_program(name: str) -> str:
    found = shutil.which(name) or shutil.which(name, path=SYSTEM_PATH)
    if found is None:
        raise NetworkError(f"{name} is not installed")
    return found


def run(argv: list[str], given: str = "", descriptors: tuple[int, ...] = ()) -> None:
    try:
        done = subprocess.run(
            argv,
            input=given,
            capture_output=True,
            errors="replace",
            env={"PATH": SYSTEM_PATH},
            pass_fds=descriptors,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise NetworkError(f"{argv[0]} gave no answer within {_TIMEOUT_SECONDS} s") from None
    if done.returncode:
        raise NetworkError(done.stderr or done.stdout)


def is_the_agents(pid: int) -> bool:
    return os.readlink(f"/proc/{pid}/ns/net") == os.readlink("/proc/self/ns/net")


class Namespace:
    """The methods block, so the agent calls them in a thread."""

    def __init__(self, pid: int) -> None:
        if is_the_agents(pid):  # A rule that is meant for a job must never land on the node.
            raise NetworkError("the job has no network namespace of its own")
        with ExitStack() as exits:
            network = _closing(exits, os.open(f"/proc/{pid}/ns/net", os.O_RDONLY))
            self._devices = _closing(exits, os.open(f"/proc/{pid}/net/dev", os.O_RDONLY))
            # A child that is given `descriptors` finds the namespace at `path`.
            self.descriptors: tuple[int, ...] = (network,)
            self.path = f"/proc/self/fd/{network}"
            self.as_owner: list[str] = []  # Goes before a program that needs rights over it.
            owner = _closing(exits, fcntl.ioctl(network, _NS_GET_USERNS))
            [maker] = struct.unpack("I", fcntl.ioctl(owner, _NS_GET_OWNER_UID, bytes(4)))
            if os.geteuid() == 0 and maker != 0:  # Whoever has made it can remove its rules.
                raise NetworkError("the job's network namespace does not belong to root")
            if os.geteuid():  # It has rights only inside the user namespace that owns the network.
                self.descriptors += (owner,)
                user = f"--user=/proc/self/fd/{owner}"
                self.as_owner = [find_program("nsenter"), user, "--preserve-credentials", "--"]
            self._exits = exits.pop_all()
        self._socket_server: socket.socket | None = None
        self._lock = threading.Lock()
        self._is_closed = False

    def run(self, program: str, *arguments: str, given: str = "") -> None:
        run([*self._nsenter(), find_program(program), *arguments], given, self.descriptors)

    def new_socket(
        self, family: int = socket.AF_INET, kind: int = socket.SOCK_STREAM, protocol: int = 0
    ) -> socket.socket:
        with self._lock:
            if self._is_closed:
                raise NetworkError("the job's network is gone")
            self._socket_server = self._socket_server or self._start_socket_server()
            self._socket_server.send(bytes([family, kind, protocol]))
            _, made, *_ = socket.recv_fds(self._socket_server, 1, 1)
        if not made:
            raise NetworkError("the job's network cannot be entered")
        os.set_inheritable(made[0], False)
        return socket.socket(fileno=made[0])

    def sent_bytes(self, interface: str) -> int:
        for line in os.pread(self._devices, 2**16, 0).decode().splitlines():
            name, _, figures = line.partition(":")
            if name.strip() == interface:
                return int(figures.split()[8])
        return 0

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._exits.close()

    def _nsenter(self) -> list[str]:
        return [*self.as_owner, find_program("nsenter"), f"--net={self.path}", "--"]

    def _start_socket_server(self) -> socket.socket:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        argv = [*self._nsenter(), sys.executable, "-I", "-S", socket_server.__file__]
        with theirs:
            child = subprocess.Popen(
                argv, stdin=theirs.fileno(), stderr=subprocess.DEVNULL, pass_fds=self.descriptors
            )
        self._exits.callback(child.wait)
        return self._exits.enter_context(ours)


def _closing(exits: ExitStack, descriptor: int) -> int:
    exits.callback(os.close, descriptor)
    return descriptor
