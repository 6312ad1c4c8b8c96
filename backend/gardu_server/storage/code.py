"""Uploaded code."""

import json
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack
from typing import Annotated

import anyio
from anyio import to_thread
from pydantic import AfterValidator, Field, ValidationError
from sqlalchemy import select

from gardu import models as answers
from gardu.errors import InputError
from gardu.files import archive, archive_formats, code_listing
from gardu.messages import Message, message_of
from gardu.spec.fields import Input, Text, first_problem
from gardu_server.core.errors import Conflict, Invalid
from gardu_server.core.ids import new_id
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Platform, Tx
from gardu_server.identity.permissions import Caller, Permission, get_scoped, scoped
from gardu_server.storage import blobs, unused_blobs
from gardu_server.storage.models import Code
from gardu_server.storage.volumes import billing

_CHOOSING_SECONDS = 60


class Listing(Input):
    paths: list[Annotated[Text, AfterValidator(archive.safe_relative_path)]] = Field(
        description="Of every file in the folder."
    )
    contents: dict[str, Annotated[str, Field(pattern="^[A-Za-z0-9+/]*={0,2}$")]] = Field(
        {}, description="In base64, of the files that an earlier answer `needs`."
    )


async def choose(caller: Caller, body: AsyncIterator[bytes]) -> answers.CodeChoice:
    caller.require(Permission.RUN_JOBS)
    data = b"".join([piece async for piece in body])
    try:
        listing = await to_thread.run_sync(Listing.model_validate_json, data)
    except ValidationError as error:
        problem = first_problem(error)
        raise Invalid(problem.field or "body", problem.problem) from None
    rule_files = code_listing.rule_files(listing.paths)
    if needs := [path for path in rule_files if path not in listing.contents]:
        return answers.CodeChoice(needs=needs, chosen=[], left_out=[])
    # In a process that can be ended, since the patterns are the customer's.
    with anyio.move_on_after(_CHOOSING_SECONDS):
        command = [sys.executable, "-P", "-m", code_listing.__name__]
        done = await anyio.run_process(command, input=listing.model_dump_json().encode())
        answer = json.loads(done.stdout)
        if "problem" in answer:
            raise Invalid("code", Message.from_json(answer["problem"]))
        return answers.CodeChoice(needs=[], **answer)
    raise Invalid("code", Message("storage.too_many_to_choose"))


async def upload(
    platform: Platform,
    caller: Caller,
    body: AsyncIterator[bytes],
    add_to: str | None = None,
    overwrite: bool = False,
) -> answers.Code:
    org_id = caller.require(Permission.RUN_JOBS)
    earlier = await platform.read_async(blob_of, org_id, add_to) if add_to else None
    async with blobs.receive(platform.settings, body) as received:
        return await to_thread.run_sync(
            _validate_and_save, platform, org_id, received, earlier, overwrite
        )


def _validate_and_save(
    platform: Platform,
    org_id: str,
    received: blobs.Upload,
    earlier: blobs.Blob | None,
    overwrite: bool,
) -> answers.Code:
    settings = platform.settings
    limit_bytes = settings.max_unpacked_bytes
    with ExitStack() as drafts:

        def new_draft() -> blobs.Upload:
            return drafts.enter_context(blobs.drafting(settings, None))

        try:
            converted = new_draft()
            if archive_formats.convert(received.draft, converted, limit_bytes):
                received = converted
            archive.check(received.draft, limit_bytes)
            if earlier:
                base, merged = new_draft(), new_draft()
                for piece in earlier.read(settings):
                    base.write(piece)
                archive_formats.merge(
                    base.draft, received.draft, merged, limit_bytes, overwrite=overwrite
                )
                archive.check(merged.draft, limit_bytes)
                received = merged
        except archive_formats.NameTaken as error:
            raise Conflict(
                Message("storage.file_exists", path=error.name[:200]), code="file_exists"
            ) from None
        except InputError as error:
            raise Invalid("code", message_of(error)) from None
        return _save(platform, org_id, received)


def _save(platform: Platform, org_id: str, received: blobs.Upload) -> answers.Code:
    with platform.write() as tx:
        _require_room(tx, org_id, received)
        unused_blobs.expect(tx, org_id, received)
    blobs.store(platform.settings, org_id, received)
    content = {"sha256": received.sha256, "size_bytes": received.size_bytes}
    with platform.write() as tx:
        _require_room(tx, org_id, received)  # Again, since other uploads may have taken it.
        unused_blobs.use(tx, org_id, received)
        if tx.insert_if_absent(
            Code, id=new_id("code"), org_id=org_id, created_at=tx.now, **content
        ):
            billing.add_bytes(tx, org_id, received.size_bytes, "code")
        stored = get_scoped(tx, Code, org_id, Message("storage.noun_code"), sha256=received.sha256)
        return answers.Code.model_validate(stored)


def _require_room(tx: Tx, org_id: str, received: blobs.Upload) -> None:
    """It takes the lock of the organisation's storage. The same bytes again need no room."""
    billing.lock(tx, org_id)
    if tx.scalar(scoped(Code, org_id).filter_by(sha256=received.sha256)) is None:
        billing.require_room(tx, org_id, {"code": received.size_bytes})


def list_code(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[Code]:
    query = scoped(Code, caller.require(Permission.SEE_JOBS))
    return paginate(tx, query, Code.id, paging, newest_first=True)


def delete(tx: Tx, org_id: str, code_id: str) -> answers.Code:
    """The caller holds `billing.lock`, and sees to it that no job or endpoint needs it."""
    found = get_scoped(tx, Code, org_id, Message("storage.noun_code"), id=code_id)
    unused_blobs.delete_code(tx, found)
    billing.add_bytes(tx, org_id, -found.size_bytes, "code")
    return answers.Code.model_validate(found)


def require(tx: Tx, org_id: str, code_id: str) -> None:
    if tx.scalar(scoped(Code, org_id).filter_by(id=code_id)) is None:
        raise Invalid("code", Message("storage.unknown_code"))


def blob_of(tx: Tx, org_id: str, code_id: str) -> blobs.Blob:
    found = get_scoped(tx, Code, org_id, Message("storage.noun_code"), id=code_id)
    return blobs.named(org_id, found.sha256, found.size_bytes)


def every_blob(tx: Tx) -> Iterator[tuple[str, blobs.Blob]]:
    for found in tx.scalars(select(Code).execution_options(yield_per=1000)):
        yield found.sha256, blobs.named(found.org_id, found.sha256, found.size_bytes)
