"""Imports, exports and copies of volumes' files. They are here since they obey jobs' rules."""

from typing import Annotated

from fastapi import Query

from gardu.models import Page, VolumeTransfer
from gardu.spec.fields import Name
from gardu_server.core.platform import Tx
from gardu_server.fleet import outbound
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity.auth import CurrentCaller, IdempotencyKey, customer_router
from gardu_server.identity.permissions import Permission
from gardu_server.storage.transfers import service
from gardu_server.storage.transfers.requests import ExportIn, ImportIn

router = customer_router("volumes")


@router.post("/volumes/{volume}/imports", status_code=201)
def start_import(
    volume: str, body: ImportIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> VolumeTransfer:
    """From the web, S3, Hugging Face, a volume or a job. Only what differs is moved."""

    def start(tx: Tx) -> VolumeTransfer:
        network = outbound.settings_of(tx, caller.require(Permission.RUN_JOBS))
        return service.start_import(tx, caller, volume, body, network)

    return idempotency.run(VolumeTransfer, body, start, Permission.RUN_JOBS)


@router.post("/volumes/{volume}/exports", status_code=201)
def start_export(
    volume: str, body: ExportIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> VolumeTransfer:
    """To S3. Only what differs is moved."""

    def start(tx: Tx) -> VolumeTransfer:
        network = outbound.settings_of(tx, caller.require(Permission.RUN_JOBS))
        return service.start_export(tx, caller, volume, body, network)

    return idempotency.run(VolumeTransfer, body, start, Permission.RUN_JOBS)


@router.get("/transfers")
def list_transfers(
    platform: CurrentPlatform,
    caller: CurrentCaller,
    paging: Paging,
    volume: Annotated[Name | None, Query(description="Only those into or out of it.")] = None,
) -> Page[VolumeTransfer]:
    """Newest first. One that has ended is kept for 30 days."""
    with platform.read() as tx:
        return page(service.list_transfers(tx, caller, volume, paging), VolumeTransfer)


@router.get("/transfers/{transfer_id}")
def get_transfer(
    transfer_id: str, platform: CurrentPlatform, caller: CurrentCaller
) -> VolumeTransfer:
    with platform.read() as tx:
        return service.get(tx, caller, transfer_id)


@router.post("/transfers/{transfer_id}/cancel")
def cancel_transfer(
    transfer_id: str, platform: CurrentPlatform, caller: CurrentCaller
) -> VolumeTransfer:
    """The files that have arrived stay. Safe to repeat, in every state."""
    with platform.write() as tx:
        return service.cancel(tx, caller, transfer_id)
