from gardu.models import AuditEntry, Page
from gardu_server.http.routing import Paged, Server, page
from gardu_server.identity.audit import service
from gardu_server.identity.auth import CurrentCaller, admin_router, customer_router

router = customer_router("accounts")
admin = admin_router()


@router.get("/audit-log")
def list_audit_log(server: Server, caller: CurrentCaller, window: Paged) -> Page[AuditEntry]:
    with server.read() as tx:
        return page(service.list_own(tx, caller, window), AuditEntry)


@admin.get("/audit-log")
def list_whole_audit_log(
    server: Server, caller: CurrentCaller, window: Paged, org_id: str | None = None
) -> Page[AuditEntry]:
    with server.read() as tx:
        return page(service.list_all(tx, caller, org_id, window), AuditEntry)
