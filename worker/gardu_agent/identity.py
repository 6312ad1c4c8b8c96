"""The node's data folder and its credential."""

import fcntl
import os
import secrets
import time
from pathlib import Path

import structlog

from gardu.errors import GarduError, ServerUnreachable
from gardu.private_files import write_private
from gardu.transport import Transport

log = structlog.get_logger()

_LOCK_FILE = "agent.pid"
_JOIN_PATIENCE_SECONDS = 120


def claim_data_dir(data_dir: Path) -> None:
    """Hold the folder until this process ends, however it ends."""
    data_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
    descriptor = os.open(data_dir / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise GarduError(
            f"another agent is using {data_dir}; give each its own --data-dir"
        ) from None
    os.ftruncate(descriptor, 0)
    os.write(descriptor, str(os.getpid()).encode())


def credential_in(data_dir: Path) -> str:
    file = data_dir / "credential"
    if not file.exists():
        write_private(file, f"node_{secrets.token_hex(24)}")
    return file.read_text().strip()


def join(server: Transport, data_dir: Path, name: str, token: str, credential: str) -> None:
    """Trade the token. A node that has joined before starts even while the server is away."""
    joined = data_dir / "joined"
    deadline = time.monotonic() + _JOIN_PATIENCE_SECONDS
    body = {"token": token, "name": name, "credential": credential}
    has_warned = False
    while True:
        try:
            with server.stream("POST", "/v1/agent/join", json=body):
                joined.touch()
                return
        except ServerUnreachable as error:
            if joined.exists():
                return
            if time.monotonic() > deadline:
                raise
            if not has_warned:
                log.warning("waiting for the server", error=str(error))
            has_warned = True
            time.sleep(0.5)
