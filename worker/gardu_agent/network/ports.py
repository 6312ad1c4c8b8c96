"""Rendezvous ports that stay free until the job binds them, seconds later."""

import random
import socket
from contextlib import suppress
from typing import NamedTuple

# Below the ports that the kernel hands to outgoing connections, and torchrun's default 29500.
_PORTS = range(20000, 29500)


class Reservation(NamedTuple):
    port: int
    token: socket.socket


def reserve() -> Reservation:
    for _ in range(200):
        port = random.choice(_PORTS)
        if token := hold(port):
            if _is_free(port):
                return Reservation(port, token)
            token.close()
    raise OSError(f"no free port between {_PORTS.start} and {_PORTS.stop}")


def hold(port: int) -> socket.socket | None:
    """Keep other agents on this machine off the port without binding it, which the job must do."""
    token = socket.socket(socket.AF_UNIX)
    try:
        token.bind(f"\0gardu-port-{port}")
    except OSError:
        token.close()
        return None
    return token


def _is_free(port: int) -> bool:
    with suppress(OSError), socket.socket() as probe:
        probe.bind(("", port))
        return True
    return False
