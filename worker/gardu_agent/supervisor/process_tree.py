"""Reads /proc. The supervisor imports this, so it uses the standard library and not psutil."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

libc = ctypes.CDLL(None)
KEEPER_NAME = "gardu-keeper"


def descendants(root: int) -> dict[int, tuple[int, int]]:
    """Every process below `root`, with its parent and its process group."""
    children: dict[int, list[tuple[int, int]]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        fields = _read(name, "stat").rpartition(b")")[2].split()
        if len(fields) > 2:
            children.setdefault(int(fields[1]), []).append((int(name), int(fields[2])))
    found, parents = {}, [root]
    for parent in parents:
        for pid, group in children.pop(parent, ()):
            found[pid] = (parent, group)
            parents.append(pid)
    return found


def inner_pid(pid: int) -> int:
    """The number by which a process knows itself, inside a container or a sandbox."""
    _, found, rest = _read(str(pid), "status").partition(b"\nNSpid:")
    return int(rest.partition(b"\n")[0].split()[-1]) if found else pid


def first_process(box: str) -> int | None:
    """Process 1 of the container or sandbox of this name, which is its shell's `$0`."""
    for name in filter(str.isdigit, os.listdir("/proc")):
        if is_shell_named(int(name), box) and inner_pid(int(name)) == 1:
            return int(name)
    return None


def is_shell_named(pid: int, name: str) -> bool:
    """As in `sh -c SCRIPT NAME`."""
    return _read(str(pid), "cmdline").split(b"\0")[3:4] == [name.encode()]


@contextmanager
def reading_as(user: tuple[int, int] | None) -> Iterator[None]:
    """Open files as the job's user, since a pod's root may not trace. Await nothing meanwhile."""
    if user is None:
        yield
        return
    own_group, own_user = libc.setfsgid(user[1]), libc.setfsuid(user[0])
    try:
        yield
    finally:
        libc.setfsuid(own_user)
        libc.setfsgid(own_group)


def _read(pid: str, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""
