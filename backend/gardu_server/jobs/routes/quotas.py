"""An organisation's quota. Its answers show the queue and storage, which are above billing."""

from gardu.models import Quota
from gardu.spec.fields import Count, Gigabytes, Hours, Input
from gardu_server.billing import quotas
from gardu_server.http.routing import CurrentPlatform
from gardu_server.identity.auth import CurrentCaller, admin_router, customer_router
from gardu_server.identity.permissions import Permission, org_for_admin
from gardu_server.jobs import views

router = customer_router("quotas")
admin = admin_router()


class QuotaIn(Input):
    """Null or absent is no limit, and for `max_cpus` the platform's default."""

    max_gpus: Count | None = None
    max_queued_jobs: Count | None = None
    max_gpu_hours_per_month: Hours | None = None
    max_storage_gb: Gigabytes | None = None
    max_cpus: Count | None = None


@router.get("/quota")
def get_quota(platform: CurrentPlatform, caller: CurrentCaller) -> Quota:
    with platform.read() as tx:
        return views.quota(tx, caller.require(Permission.SEE_ACCOUNT))


@admin.get("/orgs/{org_id}/quota")
def get_org_quota(org_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Quota:
    with platform.read() as tx:
        return views.quota(tx, org_for_admin(tx, caller, org_id))


@admin.put("/orgs/{org_id}/quota")
def set_quota(
    org_id: str, body: QuotaIn, platform: CurrentPlatform, caller: CurrentCaller
) -> Quota:
    with platform.write() as tx:
        quotas.set_limits(tx, caller, org_id, quotas.Limits(**dict(body)))
        return views.quota(tx, org_id)


@admin.put("/orgs/{org_id}/quota/shares")
def set_quota_share(
    org_id: str, body: quotas.ShareIn, platform: CurrentPlatform, caller: CurrentCaller
) -> Quota:
    """Limit the GPUs of one type or one project. Running jobs go on."""
    with platform.write() as tx:
        quotas.set_share(tx, caller, org_id, body)
        return views.quota(tx, org_id)
