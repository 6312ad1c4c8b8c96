"""The routes by which a node fetches and saves files: an attempt's, or its shared mount's."""

import hashlib
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import ValidationError

from gardu.files.chunks import CHUNK_BYTES
from gardu.files.output_layout import OUTPUT, WORK
from gardu.messages import Message
from gardu.models import Manifest, Output
from gardu.protocol.agent import (
    MOST_BYTES,
    OUTPUTS,
    Conflicts,
    Listing,
    MirrorChanged,
    MirrorManifest,
    OutputsListing,
    Round,
    WriterState,
)
from gardu.spec.fields import VolumePath
from gardu_server.core.errors import Invalid, NotFound
from gardu_server.core.platform import Tx
from gardu_server.http.bodies import JsonRoute, limited
from gardu_server.http.downloads import send, send_model
from gardu_server.http.routing import CurrentPlatform
from gardu_server.jobs import attempts, volumes
from gardu_server.jobs.agents.routes import NodeId
from gardu_server.storage import code
from gardu_server.storage.routes import ChunksIn
from gardu_server.storage.volumes import access, chunks, manifests, outputs
from gardu_server.storage.volumes.access import Grant
from gardu_server.storage.volumes.files import Sha256
from gardu_server.storage.volumes.mirroring import MirrorChanges, MirrorFile

_MOST_CHANGES_BYTES = 32 * 2**20  # One file of 4 TiB has 17 MB of checksums.
_attempt = APIRouter(prefix="/attempts/{attempt_id}", route_class=JsonRoute)
_volume = APIRouter(prefix="/volumes/{which}", route_class=JsonRoute)


def _grant_reader(which: str, request: Request, node_id: NodeId) -> Callable[[Tx], Grant]:
    if attempt_id := request.path_params.get("attempt_id"):
        return partial(volumes.grant, node_id=node_id, attempt_id=attempt_id)
    return partial(volumes.grant_on_mount, node_id=node_id, subject_id=which)


_GrantOf = Annotated[Callable[[Tx], Grant], Depends(_grant_reader)]


@_attempt.get("/code")
def download_code(attempt_id: str, platform: CurrentPlatform, node_id: NodeId) -> StreamingResponse:
    with platform.read() as tx:
        attempt, _ = attempts.require_active(tx, node_id, attempt_id)
        blob = code.blob_of(tx, attempt.org_id, attempt.job.spec.code or "")
    return blob.download(platform.settings)


def _outputs_to_read(tx: Tx, node_id: str, attempt_id: str) -> tuple[str, list[Output]]:
    """The organisation, and the other jobs' outputs that this one reads."""
    attempt, _ = attempts.require_active(tx, node_id, attempt_id)
    return attempt.org_id, [
        output.model_copy(update={"path": f"{folder.job_id}/{output.path}"})
        for folder in attempt.job.workload.job_folders()
        if folder.kind == "outputs"
        for output in outputs.under(tx, attempt.org_id, str(folder))
    ]


@_attempt.get("/outputs")
def list_outputs_to_read(
    attempt_id: str, platform: CurrentPlatform, node_id: NodeId
) -> OutputsListing:
    """For the agents of 0.1.0, as is the next."""
    with platform.read() as tx:
        return OutputsListing(files=_outputs_to_read(tx, node_id, attempt_id)[1])


@_attempt.get("/outputs/{output_id}")
def download_output_to_read(
    attempt_id: str, output_id: str, platform: CurrentPlatform, node_id: NodeId
) -> StreamingResponse:
    with platform.read() as tx:
        org_id, files = _outputs_to_read(tx, node_id, attempt_id)
    job_id = next((f.path.partition("/")[0] for f in files if f.id == output_id), None)
    if job_id is None:
        raise NotFound(Message("jobs.noun_output"))
    return send(*outputs.read(platform, org_id, job_id, output_id))


@_attempt.put("/output", status_code=204)
async def upload_output(
    attempt_id: str,
    path: VolumePath,
    request: Request,
    platform: CurrentPlatform,
    node_id: NodeId,
    is_from_job_folder: bool = False,
) -> None:
    """For the agents of 0.1.0."""
    grant_of, digest = (
        partial(volumes.grant, node_id=node_id, attempt_id=attempt_id),
        hashlib.sha256(),
    )

    def begin() -> tuple[Grant, chunks.Space]:
        with platform.write() as tx:
            grant = volumes.locked(tx, grant_of)
            access.to_write(tx, grant, OUTPUTS)
            return grant, access.space_of(tx, grant, OUTPUTS, to_write=True)

    async def body() -> AsyncIterator[bytes]:
        async for data in limited(request, platform.settings.max_output_bytes):
            digest.update(data)
            yield data

    grant, space = await to_thread.run_sync(begin)
    checksums, size_bytes = await chunks.receive_file(platform, space, body(), is_jobs=True)
    path = f"{grant.node_rank}/{WORK if is_from_job_folder else OUTPUT}/{path}"
    file = MirrorFile(path=path, size_bytes=size_bytes, chunks=checksums, sha256=digest.hexdigest())
    changes = MirrorChanges(put=[file])
    await to_thread.run_sync(_change, platform, grant_of, OUTPUTS, changes)


@_attempt.put("/round", status_code=204)
def note_round(attempt_id: str, body: Round, platform: CurrentPlatform, node_id: NodeId) -> None:
    with platform.write() as tx:
        volumes.record_round(tx, node_id, attempt_id, body)


@_volume.get("/files")
def list_files(which: str, platform: CurrentPlatform, grant_of: _GrantOf) -> Listing:
    """For the agents of 0.1.0."""
    with platform.write() as tx:
        pinned = access.pin(tx, volumes.locked(tx, grant_of), which)
    with platform.read() as tx:
        return access.listing(tx, pinned)


@_volume.get("/manifest")
def get_manifest(
    which: str,
    platform: CurrentPlatform,
    grant_of: _GrantOf,
    path: VolumePath = "",
    cursor: str | None = None,
    since: Annotated[int | None, Query(ge=0, le=MOST_BYTES)] = None,
    writer: str = "",
) -> Response:
    """Without `since`, the version that the whole gang starts from."""
    pinned = None
    if since is None and cursor is None:
        with platform.write() as tx:
            pinned = access.pin(tx, volumes.locked(tx, grant_of), which)
    with platform.read() as tx:
        found = Manifest(version=0, size_bytes=0, entries=[], next_cursor=None)
        if since is not None:
            volume = access.volume_of(tx, grant_of(tx), which)
            return send_model(manifests.changes(tx, volume, since, path, writer, cursor))
        if pinned or cursor:
            volume, version = pinned or (access.volume_of(tx, grant_of(tx), which), 0)
            found = manifests.page(tx, volume, version, path, cursor)
        timeline = manifests.timeline_of(tx)
    return send_model(MirrorManifest(**dict(found), timeline=timeline, is_whole=True))


@_volume.post("/changes")
async def change_files(
    which: str, request: Request, platform: CurrentPlatform, grant_of: _GrantOf
) -> MirrorChanged:
    body = b"".join([data async for data in limited(request, _MOST_CHANGES_BYTES)])
    try:
        changes = await to_thread.run_sync(MirrorChanges.model_validate_json, body)
    except ValidationError as error:
        raise Invalid("body", Message("http.not_json", error=error.errors()[0]["msg"])) from None
    return await to_thread.run_sync(_change, platform, grant_of, which, changes)


def _change(
    platform: CurrentPlatform, grant_of: _GrantOf, which: str, changes: MirrorChanges
) -> MirrorChanged:
    with platform.write() as tx:
        return access.change(tx, volumes.locked(tx, grant_of), which, changes)


@_volume.get("/chunks/{sha256}")
def download_chunk(
    which: str, sha256: Sha256, platform: CurrentPlatform, grant_of: _GrantOf
) -> StreamingResponse:
    return download_chunks(which, ChunksIn(chunks=[sha256]), platform, grant_of)


@_volume.post("/chunks/download")
def download_chunks(
    which: str, body: ChunksIn, platform: CurrentPlatform, grant_of: _GrantOf
) -> StreamingResponse:
    with platform.read() as tx:
        space = access.space_of(tx, grant_of(tx), which, to_write=False)
    return chunks.download(platform, space, body.chunks)


async def _space_to_write(
    platform: CurrentPlatform, grant_of: _GrantOf, which: str
) -> chunks.Space:
    return await platform.read_async(
        lambda tx: access.space_of(tx, grant_of(tx), which, to_write=True)
    )


@_volume.put("/chunks/{sha256}", status_code=204)
async def upload_chunk(
    which: str, sha256: Sha256, request: Request, platform: CurrentPlatform, grant_of: _GrantOf
) -> None:
    space = await _space_to_write(platform, grant_of, which)
    await chunks.receive(platform, space, sha256, limited(request, CHUNK_BYTES), is_jobs=True)


@_volume.post("/chunks", status_code=204)
async def upload_small_chunks(
    which: str, request: Request, platform: CurrentPlatform, grant_of: _GrantOf
) -> None:
    space = await _space_to_write(platform, grant_of, which)
    await chunks.receive_small(platform, space, limited(request, CHUNK_BYTES), is_jobs=True)


@_volume.put("/writer", status_code=204)
def record_writer(
    which: str, body: WriterState, platform: CurrentPlatform, grant_of: _GrantOf
) -> None:
    with platform.write() as tx:
        access.record_writer(tx, grant_of(tx), which, body)


@_volume.post("/conflicts", status_code=204)
def report_conflicts(
    which: str, body: Conflicts, platform: CurrentPlatform, grant_of: _GrantOf
) -> None:
    with platform.write() as tx:
        volumes.tell_of_conflicts(tx, grant_of(tx), which, body)


_attempt.include_router(_volume)
router = APIRouter(prefix="/v1/agent", include_in_schema=False)
router.include_router(_attempt)
router.include_router(_volume, prefix="/mount")
