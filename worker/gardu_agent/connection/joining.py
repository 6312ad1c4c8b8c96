"""The node's data folder and its credential."""

import fcntl
import os
import secrets
import time
from contextlib import closing
from pathlib import Path

import structlog

from gardu.client.transport import Transport
from gardu.errors import ApiError, GarduError, ServerUnreachable
from gardu.files.private import write_private

log = structlog.get_logger()

_LOCK_FILE = "agent.pid"
_JOIN_TIMEOUT_SECONDS = 120


def claim_data_dir(data_dir: Path, *, is_passable: bool) -> None:
    """Hold the folder until this process ends, however it ends."""
    data_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
    if is_passable:  # For a job that is another user, in the same file system.
        data_dir.chmod(0o711)
    descriptor = os.open(data_dir / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise GarduError(
            f"another agent is using {data_dir}; give each its own --data-dir"
        ) from None
    os.ftruncate(descriptor, 0)
    os.write(descriptor, str(os.getpid()).encode())


def join(url: str, data_dir: Path, name: str, token: str) -> str:
    """Return the node's credential. One that has joined before starts while the server is away."""
    file = data_dir / "credential"
    if file.exists():
        credential = file.read_text().strip()
        try:
            # Without the token at first, or it would bring a revoked credential back to life.
            if _request_join(url, data_dir, name, "", credential) and token:
                _request_join(url, data_dir, name, token, credential)  # Only to use the token up.
            return credential
        except ApiError as error:
            if error.status != 401 or not token:
                raise
    credential = f"node_{secrets.token_hex(24)}"
    write_private(file, credential)
    (data_dir / "joined").unlink(missing_ok=True)
    _request_join(url, data_dir, name, token, credential)
    return credential


def _request_join(url: str, data_dir: Path, name: str, token: str, credential: str) -> bool:
    """Return whether the server answered."""
    joined = data_dir / "joined"
    deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
    body = {"token": token, "name": name, "credential": credential}
    has_warned = False
    with closing(Transport(url, credential, timeout_seconds=30)) as server:
        while True:
            try:
                with server.stream("POST", "/v1/agent/join", json=body):
                    joined.touch()
                    return True
            except ServerUnreachable as error:
                if joined.exists():
                    return False
                if time.monotonic() > deadline:
                    raise
                if not has_warned:
                    log.warning("waiting for the server", error=str(error))
                has_warned = True
                time.sleep(0.5)
