from gardu.models import Page, Quota, QuotaRequest
from gardu.spec.fields import Count, Gigabytes, Hours, Input
from gardu_server.billing.metering.routes import DecisionIn
from gardu_server.billing.quotas import requests, service, shares
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity.auth import CurrentCaller, IdempotencyKey, admin_router, customer_router
from gardu_server.identity.permissions import Permission, org_for_admin
from gardu_server.jobs.quota_overview import overview

router = customer_router("quotas")
admin = admin_router()


class QuotaIn(Input):
    """Null or absent is no limit."""

    max_gpus: Count | None = None
    max_queued_jobs: Count | None = None
    max_gpu_hours_per_month: Hours | None = None
    max_storage_gb: Gigabytes | None = None


@router.get("/quota")
def get_quota(platform: CurrentPlatform, caller: CurrentCaller) -> Quota:
    with platform.read() as tx:
        return overview(tx, caller.require(Permission.SEE_ACCOUNT))


@admin.get("/orgs/{org_id}/quota")
def get_org_quota(org_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Quota:
    with platform.read() as tx:
        return overview(tx, org_for_admin(tx, caller, org_id))


@admin.put("/orgs/{org_id}/quota")
def set_quota(
    org_id: str, body: QuotaIn, platform: CurrentPlatform, caller: CurrentCaller
) -> Quota:
    with platform.write() as tx:
        service.set_limits(tx, caller, org_id, service.Limits(**dict(body)))
        return overview(tx, org_id)


@admin.put("/orgs/{org_id}/quota/shares")
def set_quota_share(
    org_id: str, body: shares.ShareIn, platform: CurrentPlatform, caller: CurrentCaller
) -> Quota:
    """Limit the GPUs of one type or one project. Running jobs go on."""
    with platform.write() as tx:
        shares.set_limit(tx, caller, org_id, body)
        return overview(tx, org_id)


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
    request_id: str, body: DecisionIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> QuotaRequest:
    """Approving raises the limit at once. Safe to repeat."""
    return idempotency.run(
        QuotaRequest,
        body,
        lambda tx: requests.decide(tx, caller, request_id, body.approve, body.note),
    )
