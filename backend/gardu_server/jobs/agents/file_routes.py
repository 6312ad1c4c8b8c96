"""The routes by which a node fetches and delivers an attempt's files."""

from functools import partial

from anyio import to_thread
from fastapi import APIRouter, Request
from fastapi.responses import StreamingResponse

from gardu.files.chunks import CHUNK_BYTES
from gardu.messages import Message
from gardu.models import Changed, Output
from gardu.protocol.agent import Listing, OutputsListing, Round
from gardu_server.core.errors import NotFound
from gardu_server.core.platform import Tx
from gardu_server.http.bodies import JsonRoute, limited
from gardu_server.http.routing import CurrentPlatform
from gardu_server.jobs import attempts, volumes
from gardu_server.jobs.agents.routes import NodeId
from gardu_server.storage import blobs, code, outputs, stores
from gardu_server.storage.volumes import access, billing, chunks
from gardu_server.storage.volumes.files import ChangesIn, Sha256

router = APIRouter(
    prefix="/v1/agent/attempts/{attempt_id}", include_in_schema=False, route_class=JsonRoute
)


@router.get("/code")
def download_code(attempt_id: str, platform: CurrentPlatform, node_id: NodeId) -> StreamingResponse:
    with platform.read() as tx:
        attempt, _ = attempts.require_active(tx, node_id, attempt_id)
        blob = code.blob_of(tx, attempt.org_id, attempt.job.spec.code or "")
    return blob.download(platform.settings)


def _outputs_to_read(tx: Tx, node_id: str, attempt_id: str) -> tuple[str, list[Output]]:
    """The organisation, and the other jobs' outputs that this one reads."""
    attempt, _ = attempts.require_active(tx, node_id, attempt_id)
    return attempt.org_id, [
        Output.model_validate(row).model_copy(update={"path": f"{row.job_id}/{row.path}"})
        for place in attempt.job.workload.input_job_folders()
        for row in outputs.under(tx, attempt.org_id, place)
    ]


@router.get("/outputs")
def list_outputs_to_read(
    attempt_id: str, platform: CurrentPlatform, node_id: NodeId
) -> OutputsListing:
    with platform.read() as tx:
        return OutputsListing(files=_outputs_to_read(tx, node_id, attempt_id)[1])


@router.get("/outputs/{output_id}")
def download_output_to_read(
    attempt_id: str, output_id: str, platform: CurrentPlatform, node_id: NodeId
) -> StreamingResponse:
    with platform.read() as tx:
        org_id, files = _outputs_to_read(tx, node_id, attempt_id)
        job_id = next((f.path.partition("/")[0] for f in files if f.id == output_id), None)
        if job_id is None:
            raise NotFound(Message("jobs.noun_output"))
        blob, _ = outputs.blob_of(tx, org_id, job_id, output_id)
    return blob.download(platform.settings)


@router.put("/output", status_code=204)
async def upload_output(
    attempt_id: str,
    path: str,
    request: Request,
    platform: CurrentPlatform,
    node_id: NodeId,
    is_from_job_folder: bool = False,
) -> None:
    attempt, node = await platform.read_async(attempts.require_active, node_id, attempt_id)
    number = attempt.number

    def keep(upload: blobs.Upload) -> None:
        origin = attempt.org_id, attempt.job_id, node.node_rank
        with platform.write() as tx:
            outputs.expect(tx, *origin, path, upload)
        blobs.store(platform.settings, attempt.org_id, upload)
        with platform.write() as tx:
            billing.lock(tx, attempt.org_id)
            attempts.require_active(tx, node_id, attempt_id)
            outputs.add(
                tx, *origin, path, upload, attempt=number, is_from_job_folder=is_from_job_folder
            )

    store = stores.name_for(platform.settings, attempt.job.spec.region)
    body = limited(request, platform.settings.max_output_bytes)
    async with blobs.receive(platform.settings, body, store) as upload:
        await to_thread.run_sync(keep, upload)


@router.get("/volumes/{which}/files")
def list_attempts_files(
    attempt_id: str, which: str, platform: CurrentPlatform, node_id: NodeId
) -> Listing:
    with platform.write() as tx:
        pinned = access.pin(tx, volumes.locked_grant(tx, node_id, attempt_id), which)
    with platform.read() as tx:
        return access.listing(tx, pinned)


@router.post("/volumes/{which}/changes")
def change_attempts_files(
    attempt_id: str, which: str, body: ChangesIn, platform: CurrentPlatform, node_id: NodeId
) -> Changed:
    with platform.write() as tx:
        return access.change(tx, volumes.locked_grant(tx, node_id, attempt_id), which, body)


@router.get("/volumes/{which}/chunks/{sha256}")
def download_attempts_chunk(
    attempt_id: str, which: str, sha256: Sha256, platform: CurrentPlatform, node_id: NodeId
) -> StreamingResponse:
    with platform.read() as tx:
        space = access.space_of(tx, volumes.grant(tx, node_id, attempt_id), which, to_write=False)
        blob = chunks.blob_of(tx, space, sha256)
    return blob.download(platform.settings)


@router.put("/volumes/{which}/chunks/{sha256}", status_code=204)
async def upload_attempts_chunk(
    attempt_id: str,
    which: str,
    sha256: Sha256,
    request: Request,
    platform: CurrentPlatform,
    node_id: NodeId,
) -> None:
    grant = await platform.read_async(volumes.grant, node_id, attempt_id)
    space = await platform.read_async(partial(access.space_of, to_write=True), grant, which)
    await chunks.receive(platform, space, sha256, limited(request, CHUNK_BYTES), is_jobs=True)


@router.put("/round", status_code=204)
def note_round(attempt_id: str, body: Round, platform: CurrentPlatform, node_id: NodeId) -> None:
    with platform.write() as tx:
        volumes.record_round(tx, node_id, attempt_id, body)
