from gardu.fields import Count, Gigabytes, Hours, Input
from gardu.models import Quota
from gardu_server.accounts.access import May, org_for_admin
from gardu_server.api.routing import Server, Who, admin_router, customer_router
from gardu_server.quotas import service
from gardu_server.quotas.overview import overview

router = customer_router("quotas")
admin = admin_router()


class QuotaIn(Input):
    """Null or absent is no limit."""

    max_gpus: Count | None = None
    max_queued_jobs: Count | None = None
    max_gpu_hours_per_month: Hours | None = None
    max_storage_gb: Gigabytes | None = None


@router.get("/quota")
def get_quota(server: Server, caller: Who) -> Quota:
    with server.read() as tx:
        return overview(tx, caller.require(May.SEE_ACCOUNT))


@admin.get("/orgs/{org_id}/quota")
def get_org_quota(org_id: str, server: Server, caller: Who) -> Quota:
    with server.read() as tx:
        return overview(tx, org_for_admin(tx, caller, org_id))


@admin.put("/orgs/{org_id}/quota")
def set_quota(org_id: str, body: QuotaIn, server: Server, caller: Who) -> Quota:
    with server.write() as tx:
        service.set_limits(tx, caller, org_id, service.Limits(**dict(body)))
        return overview(tx, org_id)
