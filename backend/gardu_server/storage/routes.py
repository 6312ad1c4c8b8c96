from typing import Annotated, get_args

from anyio import to_thread
from fastapi import Path, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from gardu import models as answers
from gardu.files.chunks import CHUNK_BYTES, MAX_FILE_BYTES, MOST_SMALL_CHUNKS
from gardu.messages import Message
from gardu.models import Page
from gardu.spec.fields import Gigabytes, Input, Name, Slug, VolumePath
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Platform, Tx
from gardu_server.http.bodies import limited
from gardu_server.http.downloads import BYTES_IN, BYTES_OUT, send, send_model
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity.auth import CurrentCaller, IdempotencyKey, admin_router, customer_router
from gardu_server.identity.permissions import Caller, Permission, org_for_admin
from gardu_server.storage import allowances, code
from gardu_server.storage.volumes import billing, chunks, files, manifests, service, writers
from gardu_server.storage.volumes.files import ChangesIn, FileIn, Sha256

router = customer_router("jobs")
_MAX_LISTING_BYTES = 32 * 2**20  # A folder's list of paths is larger than other bodies may be.
_LISTING = {"application/json": {"schema": code.Listing.model_json_schema()}}
_LISTING_IN = {"requestBody": {"required": True, "content": _LISTING}}
volumes = customer_router("volumes")
admin = admin_router()
_Readable = Annotated[str, Path(description="Or `JOB_ID.outputs`, or `JOB_ID.checkpoints`.")]
_Follow = Annotated[bool, Query(description="Follow the links in `path`, inside the volume.")]
_AsOf = Annotated[Name | None, Query(description="As it was in this snapshot.")]


@router.get("/limits")
def get_limits(platform: CurrentPlatform) -> answers.Limits:
    return answers.Limits.model_validate(platform.settings)


@router.post("/code", status_code=201, openapi_extra=BYTES_IN)
async def upload_code(
    request: Request,
    platform: CurrentPlatform,
    caller: CurrentCaller,
    add_to: Annotated[Name | None, Query(description="Code whose files it joins.")] = None,
    overwrite: Annotated[
        bool, Query(description="With `add_to`. Else such a file is a 409.")
    ] = False,
) -> answers.Code:
    """Upload a `.tar.gz`, `.tar` or `.zip` for a job's `code`. The same bytes give the same id."""
    body = limited(request, platform.settings.max_upload_bytes)
    return await code.upload(platform, caller, body, add_to, overwrite)


@router.get("/code")
def list_code(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[answers.Code]:
    """Newest first."""
    with platform.read() as tx:
        return page(code.list_code(tx, caller, paging), answers.Code)


@router.post("/code/choices", openapi_extra=_LISTING_IN)
async def choose_code(request: Request, caller: CurrentCaller) -> answers.CodeChoice:
    """Which of a folder's files `gardu run` would upload. Nothing is stored."""
    return await code.choose(caller, limited(request, _MAX_LISTING_BYTES))


class ChunksIn(Input):
    chunks: list[Sha256] = Field(max_length=MOST_SMALL_CHUNKS)


class SnapshotIn(Input):
    name: Slug | None = None


@volumes.get("/volumes")
def list_volumes(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[answers.Volume]:
    with platform.read() as tx:
        return page(service.list_volumes(tx, caller, paging), answers.Volume)


@volumes.get("/volumes/{volume}")
def get_volume(volume: str, platform: CurrentPlatform, caller: CurrentCaller) -> answers.Volume:
    with platform.read() as tx:
        return answers.Volume.model_validate(service.find(tx, caller, volume))


@volumes.get("/volumes/{volume}/files")
def list_files(
    volume: _Readable,
    platform: CurrentPlatform,
    caller: CurrentCaller,
    paging: Paging,
    path: VolumePath = "",
    snapshot: _AsOf = None,
    with_all: Annotated[bool, Query(alias="all", description="Folders and links too.")] = False,
    follow: _Follow = False,
) -> Page[answers.VolumeFile]:
    """The file at `path`, or all those below it."""
    with platform.read() as tx:
        seen = service.view(tx, caller, volume, snapshot)
        path = service.followed(tx, seen, path) if follow else path
        kinds = get_args(answers.EntryKind) if with_all else ("file",)
        return page(service.list_files(tx, seen, path, paging, kinds), answers.VolumeFile)


@volumes.get("/volumes/{volume}/manifest", response_model=answers.Manifest)
def get_manifest(
    volume: _Readable,
    platform: CurrentPlatform,
    caller: CurrentCaller,
    path: VolumePath = "",
    snapshot: _AsOf = None,
    follow: _Follow = False,
    cursor: Annotated[str | None, Query(max_length=8000)] = None,
) -> Response:
    """Everything at or below `path`, thousands to a page, in the order of the paths' bytes."""
    with platform.read() as tx:
        seen = service.view(tx, caller, volume, snapshot)
        path = service.followed(tx, seen, path) if follow else path
        return send_model(manifests.page(tx, seen.volume, seen.version, path, cursor))


@volumes.post("/volumes/{volume}/changes")
def change_files(
    volume: str, body: ChangesIn, platform: CurrentPlatform, caller: CurrentCaller
) -> answers.Changed:
    """Remove and put files at one stroke. If chunks are `missing`, upload them and repeat it."""
    with platform.write() as tx:
        return files.change(tx, service.locked(tx, caller, volume), body, is_jobs=False)


@volumes.put("/volumes/{volume}/chunks/{sha256}", status_code=204, openapi_extra=BYTES_IN)
async def upload_chunk(
    volume: str, sha256: Sha256, request: Request, platform: CurrentPlatform, caller: CurrentCaller
) -> None:
    """Up to 16 MiB. One that no file comes to use is deleted after a day."""
    space = await platform.read_async(service.space_to_write, caller, volume)
    await chunks.receive(platform, space, sha256, limited(request, CHUNK_BYTES), is_jobs=False)


@volumes.post("/volumes/{volume}/chunks", status_code=204, openapi_extra=BYTES_IN)
async def upload_small_chunks(
    volume: str, request: Request, platform: CurrentPlatform, caller: CurrentCaller
) -> None:
    """Up to 2,000 chunks of up to 1 MiB each, and 16 MiB in all.

    Each comes after its length, in 4 big-endian bytes.
    """
    space = await platform.read_async(service.space_to_write, caller, volume)
    await chunks.receive_small(platform, space, limited(request, CHUNK_BYTES), is_jobs=False)


@volumes.get("/volumes/{volume}/chunks/{sha256}", **BYTES_OUT)
def download_chunk(
    volume: _Readable, sha256: Sha256, platform: CurrentPlatform, caller: CurrentCaller
) -> StreamingResponse:
    return download_chunks(volume, ChunksIn(chunks=[sha256]), platform, caller)


@volumes.post("/volumes/{volume}/chunks/download", **BYTES_OUT)
def download_chunks(
    volume: _Readable, body: ChunksIn, platform: CurrentPlatform, caller: CurrentCaller
) -> StreamingResponse:
    """Their bytes, one after the other."""
    with platform.read() as tx:
        space = service.view(tx, caller, volume).space
    return chunks.download(platform, space, body.chunks)


@volumes.put("/volumes/{volume}/content", openapi_extra=BYTES_IN)
async def upload_file(
    volume: str,
    path: VolumePath,
    request: Request,
    platform: CurrentPlatform,
    caller: CurrentCaller,
    overwrite: Annotated[bool, Query(description=files.OVERWRITE)] = True,
) -> answers.VolumeFile:
    """A whole file in one request. Unlike one sent in chunks, it cannot be resumed."""
    if not path:
        raise Invalid("path", Message("storage.needs_file_name"))
    space = await platform.read_async(service.space_to_write, caller, volume)
    body = limited(request, MAX_FILE_BYTES)
    checksums, size_bytes = await chunks.receive_file(platform, space, body, is_jobs=False)
    file = FileIn(path=path, size_bytes=size_bytes, chunks=checksums)
    changes = ChangesIn(put=[file], overwrite=overwrite)
    changed = await to_thread.run_sync(change_files, volume, changes, platform, caller)
    if changed.missing:
        raise Invalid("body", Message("storage.upload_too_slow"))
    return answers.VolumeFile(**file.columns(platform.clock()), is_executable=False)


@volumes.get("/volumes/{volume}/content", **BYTES_OUT)
def download_file(
    volume: _Readable,
    path: VolumePath,
    platform: CurrentPlatform,
    caller: CurrentCaller,
    snapshot: _AsOf = None,
) -> StreamingResponse:
    """Links are followed, inside the volume."""
    with platform.read() as tx:
        seen = service.view(tx, caller, volume, snapshot)
        file = service.file_at(tx, seen, path)
    pieces = chunks.read(platform, seen.space, file.chunks)
    return send(pieces, file.size_bytes, path.rpartition("/")[2])


def _flush(platform: Platform, caller: Caller, name: str) -> bool:
    caller.require(Permission.RUN_JOBS)
    with platform.read() as tx:
        volume = service.find(tx, caller, name)
    return writers.flush(platform, volume)


@volumes.post("/volumes/{volume}/snapshots", status_code=201)
def take_snapshot(
    volume: str,
    body: SnapshotIn,
    platform: CurrentPlatform,
    caller: CurrentCaller,
    idempotency: IdempotencyKey,
) -> answers.Snapshot:
    """With no `name`, it is named by the time. It waits up to 15 s for running jobs to save."""
    is_flushed = _flush(platform, caller, volume)

    def take(tx: Tx) -> answers.Snapshot:
        taken = answers.Snapshot.model_validate(
            service.take_snapshot(tx, caller, volume, body.name)
        )
        return taken.model_copy(update={"lacks_recent_writes": not is_flushed})

    return idempotency.run(answers.Snapshot, body, take, Permission.RUN_JOBS)


@volumes.get("/volumes/{volume}/snapshots")
def list_snapshots(
    volume: str, platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[answers.Snapshot]:
    with platform.read() as tx:
        found = service.find(tx, caller, volume)
        return page(service.list_snapshots(tx, found, paging), answers.Snapshot)


@volumes.delete("/volumes/{volume}/snapshots/{snapshot}")
def delete_snapshot(
    volume: str, snapshot: str, platform: CurrentPlatform, caller: CurrentCaller
) -> answers.Snapshot:
    with platform.write() as tx:
        gone = service.delete_snapshot(tx, caller, volume, snapshot)
        return answers.Snapshot.model_validate(gone)


@volumes.post("/volumes/{volume}/snapshots/{snapshot}/restore")
def restore_snapshot(
    volume: str,
    snapshot: str,
    platform: CurrentPlatform,
    caller: CurrentCaller,
    idempotency: IdempotencyKey,
) -> answers.Restored:
    """What the volume holds and no snapshot does is first kept as a new snapshot."""
    _flush(platform, caller, volume)
    return idempotency.run(
        answers.Restored,
        Input(),
        lambda tx: service.restore(tx, caller, volume, snapshot),
        Permission.RUN_JOBS,
    )


@volumes.get("/storage")
def get_storage(platform: CurrentPlatform, caller: CurrentCaller) -> answers.Storage:
    with platform.read() as tx:
        return billing.usage(tx, caller.require(Permission.SEE_ACCOUNT))


@volumes.get("/storage/charges")
def list_storage_charges(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[answers.StorageCharge]:
    """One for each day, newest first."""
    with platform.read() as tx:
        return page(billing.list_charges(tx, caller, paging), answers.StorageCharge)


class FreeStorageIn(Input):
    """Null or absent is the platform's default."""

    code_gb: Gigabytes | None = None
    outputs_gb: Gigabytes | None = None
    checkpoints_gb: Gigabytes | None = None


@admin.get("/orgs/{org_id}/storage")
def get_org_storage(
    org_id: str, platform: CurrentPlatform, caller: CurrentCaller
) -> answers.Storage:
    with platform.read() as tx:
        return billing.usage(tx, org_for_admin(tx, caller, org_id))


@admin.get("/orgs/{org_id}/storage/allowances")
def get_allowances(
    org_id: str, platform: CurrentPlatform, caller: CurrentCaller
) -> answers.FreeStorage:
    with platform.read() as tx:
        return billing.overrides(tx, caller, org_id)


@admin.put("/orgs/{org_id}/storage/allowances")
def set_allowances(
    org_id: str, body: FreeStorageIn, platform: CurrentPlatform, caller: CurrentCaller
) -> answers.FreeStorage:
    """How much this organisation stores free of charge, from this second on."""
    sizes_gb = {kind: getattr(body, f"{kind}_gb") for kind in allowances.KINDS}
    with platform.write() as tx:
        return billing.set_overrides(tx, caller, org_id, sizes_gb)
