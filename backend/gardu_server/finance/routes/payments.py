from typing import Annotated

from fastapi import Body, Response

from gardu.models import Page, TopUp
from gardu_server.core.platform import Tx
from gardu_server.finance.invoicing.sales import TransferIn
from gardu_server.finance.payments import checkout, top_ups
from gardu_server.finance.routes.invoicing import PDF, DocumentLanguage, pdf_response
from gardu_server.http.routing import CurrentPlatform, Paging, new_router, page
from gardu_server.identity.auth import CurrentCaller, IdempotencyKey, admin_router, customer_router
from gardu_server.identity.permissions import Permission, org_for_admin

router = customer_router("billing")
admin = admin_router()
public = new_router("/v1", "billing")  # It takes no key.


@router.post("/top-ups", status_code=201)
def create_top_up(
    body: top_ups.TopUpIn,
    platform: CurrentPlatform,
    caller: CurrentCaller,
    idempotency: IdempotencyKey,
) -> TopUp:
    """Pay it on the page at `payment_url`, or by a transfer to `bank_account`."""
    org_id = caller.require(Permission.PAY)
    made = idempotency.run(
        TopUp,
        body,
        lambda tx: top_ups.create(tx, caller.actor, org_id, body.amount_idr, body.method),
        Permission.PAY,
    )
    if made.method == top_ups.BANK_TRANSFER:
        return made
    return checkout.with_payment_url(platform, made.id)


@router.get("/top-ups")
def list_top_ups(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging, pending: bool = False
) -> Page[TopUp]:
    org_id = caller.require(Permission.PAY)
    with platform.read() as tx:
        return page(top_ups.list_top_ups(tx, org_id, pending, paging), TopUp)


@router.get("/top-ups/{top_up_id}")
def get_top_up(top_up_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> TopUp:
    with platform.read() as tx:
        return top_ups.get(tx, caller, top_up_id)


@router.get("/top-ups/{top_up_id}/pdf", **PDF)
def get_proforma(
    top_up_id: str,
    platform: CurrentPlatform,
    caller: CurrentCaller,
    language: DocumentLanguage = None,
) -> Response:
    """A proforma invoice, for a finance team that pays only against paper."""
    with platform.read() as tx:
        pdf = top_ups.proforma(tx, caller, top_up_id, language)
    return pdf_response(pdf)


@router.post("/top-ups/{top_up_id}/cancel")
def cancel_top_up(top_up_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> TopUp:
    """Safe to repeat. Money that arrives for it all the same is still credited."""
    with platform.write() as tx:
        return top_ups.cancel(tx, caller, top_up_id)


@admin.get("/top-ups")
def list_all_top_ups(
    platform: CurrentPlatform, paging: Paging, org_id: str | None = None, pending: bool = False
) -> Page[TopUp]:
    with platform.read() as tx:
        return page(top_ups.list_top_ups(tx, org_id, pending, paging), TopUp)


@admin.post("/orgs/{org_id}/top-ups", status_code=201)
def create_org_top_up(
    org_id: str, body: top_ups.AmountIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> TopUp:
    """For a transfer that matches no top-up of the customer's own. Confirm it next."""

    def create(tx: Tx) -> TopUp:
        org_for_admin(tx, caller, org_id)
        return top_ups.create(tx, caller.actor, org_id, body.amount_idr, top_ups.BANK_TRANSFER)

    return idempotency.run(TopUp, body, create)


@admin.post("/top-ups/{top_up_id}/confirm")
def confirm_top_up(
    top_up_id: str,
    caller: CurrentCaller,
    idempotency: IdempotencyKey,
    body: TransferIn | None = None,
) -> TopUp:
    """Mark a bank transfer as received: credit the wallet and issue the invoice. Safe to repeat."""
    transfer = body or TransferIn()
    return idempotency.run(
        TopUp, transfer, lambda tx: top_ups.confirm(tx, caller, top_up_id, transfer)
    )


@public.post("/gateways/midtrans/notifications")
def take_midtrans_notification(
    body: Annotated[dict[str, object], Body()], platform: CurrentPlatform
) -> dict[str, str]:
    """For Midtrans alone, which signs it. After a 503 it sends it again."""
    checkout.take_notification(platform, body)
    return {"status": "ok"}
