"""Transfers to and from the server, which outlast its absence. They run in threads."""

import fcntl
import hashlib
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from gardu.client.transport import Transport
from gardu.errors import ApiError, ServerUnreachable
from gardu_agent.errors import Abandoned

_CHUNK_BYTES = 2**20
_RETRY_SECONDS = 0.5
_LOCK_POLL_SECONDS = 0.05
_SERVER_ERROR_TRIES = 10
_T = TypeVar("_T")


def retry(transfer: Callable[[], _T], give_up: threading.Event) -> _T:
    """Try for as long as the server is away."""
    server_errors = 0
    while not give_up.is_set():
        try:
            return transfer()
        except ServerUnreachable:
            pass
        except ApiError as error:
            server_errors += 1
            if error.status < 500 or server_errors == _SERVER_ERROR_TRIES:
                raise
        give_up.wait(_RETRY_SECONDS)
    raise Abandoned


def download(
    server: Transport, route: str, target: Path, give_up: threading.Event, sha256: str | None = None
) -> None:
    def try_once() -> None:
        digest = hashlib.sha256()
        with server.stream("GET", route) as response, target.open("wb") as file:
            for chunk in response.iter_bytes(_CHUNK_BYTES):
                if give_up.is_set():
                    raise Abandoned
                digest.update(chunk)
                file.write(chunk)
        if sha256 and digest.hexdigest() != sha256:
            raise ApiError(500, "checksum_mismatch", f"{target.name} arrived damaged")

    retry(try_once, give_up)


def wait_for_lock(descriptor: int, give_up: threading.Event) -> None:
    while not give_up.is_set():
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        give_up.wait(_LOCK_POLL_SECONDS)
    raise Abandoned
