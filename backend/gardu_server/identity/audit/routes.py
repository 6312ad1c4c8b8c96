from gardu.models import AuditEntry, Page
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity.audit import service
from gardu_server.identity.auth import CurrentCaller, admin_router, customer_router

router = customer_router("accounts")
admin = admin_router()


@router.get("/audit-log")
def list_audit_log(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[AuditEntry]:
    with platform.read() as tx:
        return page(service.list_own(tx, caller, paging), AuditEntry)


@admin.get("/audit-log")
def list_whole_audit_log(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging, org_id: str | None = None
) -> Page[AuditEntry]:
    with platform.read() as tx:
        return page(service.list_all(tx, caller, org_id, paging), AuditEntry)
