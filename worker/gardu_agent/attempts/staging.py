"""Fetches an attempt's code, and the outputs that it reads. These run in threads, off the meter."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from gardu.client.transport import Transport
from gardu.errors import ApiError, InputError, ServerUnreachable
from gardu.files import archive
from gardu.models import Output
from gardu.protocol.agent import OUTPUTS_FOLDER, Assignment, Failure, OutputsListing
from gardu_agent.storage import code as code_names
from gardu_agent.storage import file_tree
from gardu_agent.storage.workspace import Workspace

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
    server: Transport,
    assignment: Assignment,
    workspace: Workspace,
    seen_as: Path,
    give_up: threading.Event,
) -> None:
    """`seen_as` is the code folder's path for the job."""
    packed = workspace.control / "code.tar.gz"

    def download() -> None:
        route = f"/v1/agent/attempts/{assignment.attempt_id}/code"
        with server.stream("GET", route) as response, packed.open("wb") as file:
            for chunk in _until(give_up, response.iter_bytes(_CHUNK_BYTES)):
                file.write(chunk)

    try:
        persist(download, give_up)
        archive.unpack(packed, workspace.work, assignment.max_unpacked_bytes)
    except (ApiError, InputError) as error:
        raise StagingError(
            "node_error", f"the code could not be fetched: {error}", platform_fault=True
        ) from None
    packed.unlink()
    code_names.tidy(workspace.work, assignment.model_dump_json())
    if assignment.inputs:
        _deal_inputs(assignment.inputs, assignment, workspace, seen_as)


def stage_outputs(
    server: Transport, assignment: Assignment, workspace: Workspace, give_up: threading.Event
) -> None:
    """Those of other jobs, which its recipe reads."""
    route, files = f"/v1/agent/attempts/{assignment.attempt_id}/outputs", list[Output]()

    def download(output: Output) -> None:
        target = workspace.home / OUTPUTS_FOLDER / archive.safe_relative_path(output.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        digest = hashlib.sha256()
        with server.stream("GET", f"{route}/{output.id}") as response, target.open("wb") as file:
            for chunk in _until(give_up, response.iter_bytes(_CHUNK_BYTES)):
                digest.update(chunk)
                file.write(chunk)
        if digest.hexdigest() != output.sha256:
            raise ApiError(500, "checksum_mismatch", f"{output.path} arrived damaged")

    try:
        persist(lambda: files.extend(server.call(OutputsListing, "GET", route).files), give_up)
        for output in files:
            persist(partial(download, output), give_up)
    except ApiError as error:
        message = f"the trained model could not be fetched: {error}"
        raise StagingError("node_error", message, platform_fault=True) from None


def _deal_inputs(pattern: str, assignment: Assignment, workspace: Workspace, seen_as: Path) -> None:
    found = (
        Path(e).relative_to(workspace.work) for e in file_tree.walk(workspace.work) if e.is_file()
    )
    parts = Path(pattern).parts
    files = sorted(seen_as / path for path in found if file_tree.matches(path.parts, parts))
    if not files:
        raise StagingError("no_inputs", f"no file in the code folder matches inputs: {pattern}")
    shard = files[assignment.node_rank :: assignment.nodes]
    workspace.inputs_file.write_bytes(b"".join(os.fsencode(path) + b"\n" for path in shard))


def _until(give_up: threading.Event, chunks: Iterator[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        if give_up.is_set():
            raise Abandoned
        yield chunk


def persist(transfer: Callable[[], object], give_up: threading.Event) -> None:
    """Try for as long as the server is away."""
    server_errors = 0
    while not give_up.is_set():
        try:
            transfer()
            return
        except ServerUnreachable:
            pass
        except ApiError as error:
            server_errors += 1
            if error.status < 500 or server_errors == _SERVER_ERROR_TRIES:
                raise
        give_up.wait(_RETRY_SECONDS)
    raise Abandoned
