"""Moves an attempt's code in and its outputs out. These run in threads, off the meter."""

import os
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from gardu import archive
from gardu.errors import ApiError, InputError, ServerUnreachable
from gardu.protocol import Assignment, Failure
from gardu.transport import Transport
from gardu.units import format_bytes
from gardu_agent.workspace import Workspace

_CHUNK_BYTES = 2**20
_RETRY_SECONDS = 0.5
_SERVER_ERROR_TRIES = 10


class StagingError(Exception):
    def __init__(self, code: str, message: str, *, platform_fault: bool = False) -> None:
        super().__init__(message)
        text = message.encode(errors="replace").decode()
        self.failure = Failure(
            code=code, message=text, platform_fault=platform_fault, retriable=False
        )


class Abandoned(Exception):
    """The attempt was stopped or replaced meanwhile."""


def stage_code(
    server: Transport, assignment: Assignment, workspace: Workspace, give_up: threading.Event
) -> None:
    packed = workspace.control / "code.tar.gz"

    def download() -> None:
        route = f"/v1/agent/attempts/{assignment.attempt_id}/code"
        with server.stream("GET", route) as response, packed.open("wb") as file:
            for chunk in _until(give_up, response.iter_bytes(_CHUNK_BYTES)):
                file.write(chunk)

    try:
        _persist(download, give_up)
        archive.unpack(packed, workspace.work, assignment.max_unpacked_bytes)
    except (ApiError, InputError) as error:
        raise StagingError(
            "node_error", f"the code could not be fetched: {error}", platform_fault=True
        ) from None
    packed.unlink()
    if assignment.inputs:
        _deal_inputs(assignment.inputs, assignment, workspace)


def _deal_inputs(pattern: str, assignment: Assignment, workspace: Workspace) -> None:
    try:
        files = sorted(path for path in workspace.work.glob(pattern) if path.is_file())
    except (ValueError, IndexError):
        files = []
    if not files:
        raise StagingError("no_inputs", f"no file in the code folder matches inputs: {pattern}")
    shard = files[assignment.node_rank :: assignment.nodes]
    workspace.inputs_file.write_bytes(b"".join(os.fsencode(path) + b"\n" for path in shard))


def collect_outputs(
    server: Transport,
    assignment: Assignment,
    workspace: Workspace,
    give_up: threading.Event,
    note: Callable[[str], None],
) -> None:
    """Upload every file that fits, smallest first, then fail if any did not."""

    def upload(file: Path, name: str) -> None:
        route = f"/v1/agent/attempts/{assignment.attempt_id}/output"
        with file.open("rb") as content:
            chunks = _until(give_up, iter(partial(content.read, _CHUNK_BYTES), b""))
            with server.stream("PUT", route, params={"path": name}, content=chunks, timeout=300):
                pass

    files = sorted((file.stat().st_size, file) for file in _output_files(workspace, note))
    for size_bytes, file in files:
        name = os.fsencode(file.relative_to(workspace.output)).decode(errors="backslashreplace")
        try:
            if size_bytes > assignment.max_output_bytes:
                limit = format_bytes(assignment.max_output_bytes)
                raise ApiError(413, "too_large", f"It is over the limit of {limit}.")
            _persist(partial(upload, file, name), give_up)
        except ApiError as error:
            code = "outputs_too_large" if error.status == 413 else "collect_failed"
            raise StagingError(
                code, f"{name[:200]!r} and any larger outputs were not collected. {error}"
            ) from None


def _output_files(workspace: Workspace, note: Callable[[str], None]) -> Iterator[Path]:
    # A link is followed only inside the job's own folders: the agent can read more than the job.
    own = [workspace.root.resolve() / folder.name for folder in (workspace.output, workspace.work)]
    for parent, folders, names in os.walk(workspace.output):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for file in (Path(parent, name) for name in (*names, *links)):
            if file.is_file() and any(map(file.resolve().is_relative_to, own)):
                yield file
            else:
                note(f"Not collected, as it is not a file of the job's own: {file.name}")


def _until(give_up: threading.Event, chunks: Iterator[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        if give_up.is_set():
            raise Abandoned
        yield chunk


def _persist(transfer: Callable[[], None], give_up: threading.Event) -> None:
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
