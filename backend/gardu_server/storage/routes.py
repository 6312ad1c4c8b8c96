from collections.abc import Iterator
from typing import Annotated

from anyio import to_thread
from fastapi import Query, Request
from fastapi.responses import StreamingResponse

from gardu import models as answers
from gardu.files.chunks import CHUNK_BYTES, MAX_FILE_BYTES
from gardu.messages import Message
from gardu.models import Page
from gardu.spec.fields import Gigabytes, Input, Name, Slug, VolumePath
from gardu_server.core.errors import Invalid
from gardu_server.http.bodies import limited
from gardu_server.http.downloads import BYTES_IN, BYTES_OUT, send
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity.auth import CurrentCaller, IdempotencyKey, admin_router, customer_router
from gardu_server.identity.permissions import Permission, org_for_admin
from gardu_server.storage import allowances, blobs, code
from gardu_server.storage.volumes import billing, chunks, files, service
from gardu_server.storage.volumes.files import ChangesIn, FileIn, Sha256

router = customer_router("jobs")
_MAX_LISTING_BYTES = 32 * 2**20  # A folder's list of paths is larger than other bodies may be.
_LISTING = {"application/json": {"schema": code.Listing.model_json_schema()}}
_LISTING_IN = {"requestBody": {"required": True, "content": _LISTING}}
volumes = customer_router("volumes")
admin = admin_router()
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
    volume: str,
    platform: CurrentPlatform,
    caller: CurrentCaller,
    paging: Paging,
    path: VolumePath = "",
    snapshot: _AsOf = None,
) -> Page[answers.VolumeFile]:
    """The file at `path`, or all those below it."""
    with platform.read() as tx:
        found = service.find(tx, caller, volume)
        return page(service.list_files(tx, found, path, snapshot, paging), answers.VolumeFile)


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
    space = await platform.read_async(service.space_of, caller, volume, Permission.RUN_JOBS)
    await chunks.receive(platform, space, sha256, limited(request, CHUNK_BYTES), is_jobs=False)


@volumes.get("/volumes/{volume}/chunks/{sha256}", **BYTES_OUT)
def download_chunk(
    volume: str, sha256: Sha256, platform: CurrentPlatform, caller: CurrentCaller
) -> StreamingResponse:
    with platform.read() as tx:
        blob = chunks.blob_of(tx, service.space_of(tx, caller, volume, Permission.SEE_JOBS), sha256)
    return blob.download(platform.settings)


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
    space = await platform.read_async(service.space_of, caller, volume, Permission.RUN_JOBS)
    checksums, size_bytes = [], 0

    def store_chunk(data: bytes) -> str:
        with blobs.drafting(platform.settings, space.store) as upload:
            upload.write(data)
            chunks.store(platform, space, upload, is_jobs=False)
            return upload.sha256

    async for data in blobs.in_pieces(limited(request, MAX_FILE_BYTES), CHUNK_BYTES):
        checksums.append(await to_thread.run_sync(store_chunk, data))
        size_bytes += len(data)
    file = FileIn(path=path, size_bytes=size_bytes, chunks=checksums)
    changes = ChangesIn(put=[file], overwrite=overwrite)
    changed = await to_thread.run_sync(change_files, volume, changes, platform, caller)
    if changed.missing:
        raise Invalid("body", Message("storage.upload_too_slow"))
    return answers.VolumeFile(**dict(file), updated_at=platform.clock())


@volumes.get("/volumes/{volume}/content", **BYTES_OUT)
def download_file(
    volume: str,
    path: VolumePath,
    platform: CurrentPlatform,
    caller: CurrentCaller,
    snapshot: _AsOf = None,
) -> StreamingResponse:
    with platform.read() as tx:
        file = service.file_at(tx, service.find(tx, caller, volume), path, snapshot)
        space = service.space_of(tx, caller, volume, Permission.SEE_JOBS)

    def pieces() -> Iterator[bytes]:
        for sha256 in file.chunks:
            with platform.read() as tx:
                blob = chunks.blob_of(tx, space, sha256)
            yield from blob.read(platform.settings)

    return send(pieces(), file.size_bytes, path.rpartition("/")[2])


@volumes.post("/volumes/{volume}/snapshots", status_code=201)
def take_snapshot(
    volume: str, body: SnapshotIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> answers.Snapshot:
    """With no `name`, it is named by the time."""
    return idempotency.run(
        answers.Snapshot,
        body,
        lambda tx: service.take_snapshot(tx, caller, volume, body.name),
        Permission.RUN_JOBS,
    )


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
    volume: str, snapshot: str, caller: CurrentCaller, idempotency: IdempotencyKey
) -> answers.Restored:
    """What the volume holds and no snapshot does is first kept as a new snapshot."""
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
