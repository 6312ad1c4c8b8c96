from gardu.models import Page, QuotaRequest
from gardu_server.billing.quotas import requests
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity.auth import CurrentCaller, IdempotencyKey, admin_router, customer_router
from gardu_server.identity.permissions import Permission

router = customer_router("quotas")
admin = admin_router()


@router.post("/quota/requests", status_code=201)
def request_quota(
    body: requests.RequestIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> QuotaRequest:
    """Ask an admin to raise one limit."""
    return idempotency.run(
        QuotaRequest, body, lambda tx: requests.create(tx, caller, body), Permission.RUN_JOBS
    )


@router.get("/quota/requests")
def list_quota_requests(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[QuotaRequest]:
    with platform.read() as tx:
        return page(requests.list_own(tx, caller, paging), QuotaRequest)


@admin.get("/quota/requests")
def list_all_quota_requests(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging, pending: bool = False
) -> Page[QuotaRequest]:
    with platform.read() as tx:
        return page(requests.list_all(tx, caller, pending, paging), QuotaRequest)


@admin.post("/quota/requests/{request_id}/decision")
def decide_quota_request(
    request_id: str, body: requests.DecisionIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> QuotaRequest:
    """Approving raises the limit at once. Safe to repeat."""
    return idempotency.run(
        QuotaRequest,
        body,
        lambda tx: requests.decide(tx, caller, request_id, body.approve, body.note),
    )
