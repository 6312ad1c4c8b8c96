"""Uploaded code."""

from collections.abc import AsyncIterator, Iterator

from anyio import to_thread
from sqlalchemy import select

from gardu import archive
from gardu import models as answers
from gardu.errors import InputError
from gardu_server.accounts.access import Caller, May, get_scoped, scoped
from gardu_server.core.errors import Invalid
from gardu_server.core.ids import new_id
from gardu_server.core.platform import Platform, Tx
from gardu_server.storage import blobs
from gardu_server.storage.models import Code


async def upload(platform: Platform, caller: Caller, body: AsyncIterator[bytes]) -> answers.Code:
    org_id = caller.require(May.RUN_JOBS)
    async with blobs.receive(platform.settings, body) as received:
        return await to_thread.run_sync(_accept, platform, org_id, received)


def _accept(platform: Platform, org_id: str, received: blobs.Upload) -> answers.Code:
    try:
        archive.check(received.draft, platform.settings.max_unpacked_bytes)
    except InputError as error:
        raise Invalid("code", str(error).encode(errors="replace").decode()) from None
    blobs.keep(platform.settings, org_id, received)
    with platform.write() as tx:
        tx.insert_if_absent(
            Code,
            id=new_id("code"),
            org_id=org_id,
            sha256=received.sha256,
            size_bytes=received.size_bytes,
            created_at=tx.now,
        )
        stored = get_scoped(tx, Code, org_id, "code", sha256=received.sha256)
        return answers.Code.model_validate(stored)


def require(tx: Tx, org_id: str, code_id: str) -> None:
    if tx.scalar(scoped(Code, org_id).filter_by(id=code_id)) is None:
        raise Invalid("code", "is not the id of your uploaded code; get one from POST /v1/code")


def blob_of(tx: Tx, org_id: str, code_id: str) -> blobs.Blob:
    found = get_scoped(tx, Code, org_id, "code", id=code_id)
    return blobs.named(org_id, found.sha256, found.size_bytes)


def every_blob(tx: Tx) -> Iterator[tuple[str, blobs.Blob]]:
    for found in tx.scalars(select(Code).execution_options(yield_per=1000)):
        yield found.sha256, blobs.named(found.org_id, found.sha256, found.size_bytes)
