"""Reads what a job's processes have done so far, less their launcher's and shells' polling."""

import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from gardu_agent.network import tcp_counters
from gardu_agent.network.namespace import Namespace, is_the_agents
from gardu_agent.network.tcp_counters import Traffic
from gardu_agent.supervisor.process_tree import reading_as

# They poll their rendezvous and send heartbeats, whatever their ranks do.
_LAUNCHERS = {"torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate"}
_WAITERS = {"sh", "bash", "dash", "sleep"}
_NO_TRAFFIC = Traffic(0, 0)
_STORE_THREAD = b"pt_tcpstore"  # It answers the polls of every rank's NCCL watchdog.
_POLL_SECONDS = 0.01


class Counters(NamedTuple):
    cpu_seconds: float = 0
    io_bytes: int = 0
    local_rank: int | None = None
    queued_seconds: float = 0  # Ready to run, while other processes had the processors.
    shell_read_bytes: int = 0  # With those of the commands that it has run.


@dataclass
class Activity:
    processes: dict[psutil.Process, Counters] = field(default_factory=dict)
    connections: dict[int, Traffic] = field(default_factory=dict)  # By inode.
    own_network: Traffic = _NO_TRAFFIC  # All that has left or entered an engine's network.


def measure(
    processes: list[psutil.Process], user: tuple[int, int] | None, private: Namespace | None = None
) -> Activity:
    """Raise `OSError` or `psutil.AccessDenied` if the kernel does not tell."""
    activity, inodes = Activity(), set[int]()
    with reading_as(user):
        for process in processes:
            folder = Path("/proc", str(process.pid))
            try:
                is_launcher = _is_launcher(process)
                activity.processes[process] = _counters(process, folder, is_launcher)
                if not (private or is_the_agents(process.pid)):
                    activity.own_network = _interface_traffic(folder)
                elif not is_launcher:
                    inodes |= _socket_inodes(folder)
            except (OSError, psutil.Error):
                if not _has_ended(process):
                    raise
    if inodes:
        connections = tcp_counters.by_inode(private.new_socket if private else socket.socket)
        activity.connections = {inode: connections[inode] for inode in inodes & connections.keys()}
    return activity


def load(
    processes: list[psutil.Process], user: tuple[int, int] | None
) -> dict[psutil.Process, Counters]:
    """As much as each one shows. Some, such as ssh-agent, hide all but their processor time."""
    found = {}
    with reading_as(user):
        for process in processes:
            with suppress(OSError, psutil.Error):
                cpu_seconds = sum(process.cpu_times()[:4])
                queued_seconds = _queued_seconds(Path("/proc", str(process.pid)))
                found[process] = Counters(cpu_seconds, queued_seconds=queued_seconds)
                io = process.io_counters()  # Not what it reads from memory, as editors do all day.
                found[process] = found[process]._replace(io_bytes=io.write_chars + io.read_bytes)
    return found


def opens_something(
    processes: list[psutil.Process], user: tuple[int, int] | None, seconds: float
) -> bool:
    """Watch for a connection that opens or closes. A short one leaves no trace in any counter."""
    deadline = time.monotonic() + seconds
    with reading_as(user):
        try:
            workers = [p for p in processes if not (_is_launcher(p) or p.name() in _WAITERS)]
        except psutil.NoSuchProcess:
            return False
        first = _descriptors(workers)
        while workers and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            if _descriptors(workers) != first:
                return True
    return False


def _descriptors(processes: list[psutil.Process]) -> list[int]:
    counts = []
    for process in processes:
        with suppress(psutil.Error):
            counts.append(process.num_fds())
    return counts


def _is_launcher(process: psutil.Process) -> bool:
    return any(Path(word).name in _LAUNCHERS for word in process.cmdline()[:3])


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.cmdline()  # It is empty as soon as a process begins to exit.
    except psutil.NoSuchProcess:
        return True


def _counters(process: psutil.Process, folder: Path, is_launcher: bool) -> Counters:
    cpu_seconds = sum(process.cpu_times()[:4])  # Its own, and its ended children's.
    if is_launcher:
        return Counters(cpu_seconds)
    if process.name() in _WAITERS:
        io = process.io_counters()
        return Counters(cpu_seconds, io.write_chars, shell_read_bytes=io.read_chars)
    local_rank = process.environ().get("LOCAL_RANK", "")
    rank = int(local_rank) if local_rank.isdecimal() and len(local_rank) < 5 else None
    return Counters(cpu_seconds, _io_bytes(folder), rank, _queued_seconds(folder))


def _queued_seconds(folder: Path) -> float:
    """Of the thread that has waited longest, since many threads' short waits add up."""
    longest_ns = 0
    for thread in folder.glob("task/*"):
        with suppress(FileNotFoundError, ProcessLookupError):
            longest_ns = max(longest_ns, int((thread / "schedstat").read_text().split()[1]))
    return longest_ns / 1e9


def _io_bytes(folder: Path) -> int:
    threads = list(folder.glob("task/*"))
    workers = [thread for thread in threads if not _is_store(thread)]
    total_bytes = 0
    # Only the process's own figure includes its ended threads and children.
    for source in workers if len(workers) < len(threads) else [folder]:
        with suppress(FileNotFoundError, ProcessLookupError):
            figures = dict(line.split(": ") for line in (source / "io").read_text().splitlines())
            # The last two also see files that are mapped into memory.
            names = ("rchar", "wchar", "read_bytes", "write_bytes")
            total_bytes += sum(int(figures[name]) for name in names)
    return total_bytes


def _is_store(thread: Path) -> bool:
    with suppress(FileNotFoundError, ProcessLookupError):
        return (thread / "comm").read_bytes().startswith(_STORE_THREAD)
    return False


def _socket_inodes(folder: Path) -> set[int]:
    inodes = set()
    for descriptor in (folder / "fd").iterdir():
        with suppress(FileNotFoundError):
            target = os.readlink(descriptor)
            if target.startswith("socket:["):
                inodes.add(int(target.removeprefix("socket:[").removesuffix("]")))
    return inodes


def _interface_traffic(folder: Path) -> Traffic:
    sent_bytes = received_bytes = 0
    for line in (folder / "net/dev").read_text().splitlines()[2:]:
        name, _, rest = line.rpartition(":")
        if name.strip() != "lo":
            figures = rest.split()
            received_bytes += int(figures[0])
            sent_bytes += int(figures[8])
    return Traffic(sent_bytes, received_bytes)
