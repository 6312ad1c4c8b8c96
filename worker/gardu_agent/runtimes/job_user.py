"""Lets the agent read a job's entries in /proc, also in a pod, where root may not trace."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_libc = ctypes.CDLL(None)


@contextmanager
def reading_as(user: tuple[int, int] | None) -> Iterator[None]:
    """Have this thread open files as `user`. Nothing may be awaited meanwhile."""
    if user is None:
        yield
        return
    own_group, own_user = _libc.setfsgid(user[1]), _libc.setfsuid(user[0])
    try:
        yield
    finally:
        _libc.setfsuid(own_user)
        _libc.setfsgid(own_group)
