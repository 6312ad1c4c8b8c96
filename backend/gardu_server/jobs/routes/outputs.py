"""What a job leaves. Undelivered files pass from their node to the download, and are not stored."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Query, WebSocket, WebSocketDisconnect
from fastapi.responses import StreamingResponse

from gardu.messages import Message
from gardu.models import JobStorage, Output, Page, Undelivered
from gardu.protocol.agent import FETCH_SECONDS
from gardu_server.core.errors import Conflict
from gardu_server.http.downloads import BYTES_OUT, route_options, send
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity.auth import CurrentCaller, customer_router
from gardu_server.jobs import service as jobs
from gardu_server.jobs import stored_files
from gardu_server.jobs.agents.routes import NodeId
from gardu_server.jobs.ending import undelivered
from gardu_server.storage.volumes import outputs

router = customer_router("jobs")
agents = APIRouter(include_in_schema=False)

_TAR = "application/x-tar"
_PROLONG_SECONDS = 60
_STALL_SECONDS = 300


@dataclass
class _Fetch:
    node_id: str
    # Empty bytes are the end, and None is a connection that broke before it.
    pieces: asyncio.Queue[bytes | None] = field(default_factory=lambda: asyncio.Queue(4))


# By fetch id. The node reconnects until it reaches the API process that has it.
_waiting: dict[str, _Fetch] = {}


@router.get("/jobs/{job_id}/outputs")
def list_outputs(
    job_id: str, platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[Output]:
    """Those saved so far, also of a running job."""
    with platform.read() as tx:
        job = jobs.find(tx, caller, job_id)
        return page(outputs.list_outputs(tx, job.org_id, job.id, paging), Output)


@router.get("/jobs/{job_id}/outputs/{output_id}", **BYTES_OUT)
def download_output(
    job_id: str, output_id: str, platform: CurrentPlatform, caller: CurrentCaller
) -> StreamingResponse:
    with platform.read() as tx:
        job = jobs.find(tx, caller, job_id)
    return send(*outputs.read(platform, job.org_id, job.id, output_id))


@router.get("/storage/jobs")
def list_job_storage(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[JobStorage]:
    """The jobs that have outputs or checkpoints, newest first."""
    with platform.read() as tx:
        return page(stored_files.list_jobs(tx, caller, paging), JobStorage)


@router.get("/jobs/{job_id}/undelivered")
def list_undelivered(
    job_id: str, platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[Undelivered]:
    """The nodes that keep files which passed a limit or could not be stored. Newest first."""
    with platform.read() as tx:
        return page(jobs.list_undelivered(tx, caller, job_id, paging), Undelivered)


@router.get("/jobs/{job_id}/undelivered/{undelivered_id}", **route_options(_TAR))
async def download_undelivered(
    job_id: str,
    undelivered_id: str,
    platform: CurrentPlatform,
    caller: CurrentCaller,
    skip_files: Annotated[int, Query(ge=0, le=10**9, description="To resume a download.")] = 0,
) -> StreamingResponse:
    """A tar file with `outputs/`, `volumes/NAME/` and `checkpoints/`, straight from the node."""
    job = await platform.read_async(jobs.find, caller, job_id)
    row = await to_thread.run_sync(undelivered.ask_node, platform, job, undelivered_id, skip_files)
    fetch_id, node_name = str(row.fetch_id), row.node
    fetch = _waiting[fetch_id] = _Fetch(row.agent_id)
    try:
        first = await asyncio.wait_for(fetch.pieces.get(), FETCH_SECONDS)
    except TimeoutError:
        raise undelivered.NodeAway(node_name) from None
    finally:
        _waiting.pop(fetch_id, None)
    if first is None:
        raise Conflict(Message("jobs.node_cannot_read", node=node_name))

    async def stream() -> AsyncIterator[bytes]:
        piece: bytes | None = first
        prolonged_at = time.monotonic()
        while piece:
            yield piece
            if time.monotonic() - prolonged_at > _PROLONG_SECONDS:
                await to_thread.run_sync(undelivered.extend, platform, job.org_id, undelivered_id)
                prolonged_at = time.monotonic()
            piece = await asyncio.wait_for(fetch.pieces.get(), _STALL_SECONDS)
        if piece is None:  # Breaks the response off, so that it cannot pass for the whole.
            raise ConnectionError(f"the node {node_name} stopped sending")

    return send(stream(), None, f"{job.id}-{node_name}.tar", _TAR)


@agents.websocket("/v1/agent/undelivered/{fetch_id}")
async def send_undelivered(fetch_id: str, socket: WebSocket, node_id: NodeId) -> None:
    fetch = _waiting.get(fetch_id)
    if fetch is None or fetch.node_id != node_id:
        await socket.close()
        return
    del _waiting[fetch_id]
    await socket.accept()
    with suppress(TimeoutError):  # The owner has gone.
        try:
            while piece := await socket.receive_bytes():
                await asyncio.wait_for(fetch.pieces.put(piece), _STALL_SECONDS)
                await socket.send_bytes(b"")  # The node waits for this before it sends more.
            end: bytes | None = b""
        except WebSocketDisconnect:
            end = None
        await asyncio.wait_for(fetch.pieces.put(end), _STALL_SECONDS)
