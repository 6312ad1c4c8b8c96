from gardu.models import AuditEntry, Page
from gardu_server.api.routing import Paged, Server, Who, admin_router, customer_router, page
from gardu_server.audit import service

router = customer_router("accounts")
admin = admin_router()


@router.get("/audit-log")
def list_audit_log(server: Server, caller: Who, window: Paged) -> Page[AuditEntry]:
    with server.read() as tx:
        return page(service.list_own(tx, caller, window), AuditEntry)


@admin.get("/audit-log")
def list_whole_audit_log(
    server: Server, caller: Who, window: Paged, org_id: str | None = None
) -> Page[AuditEntry]:
    with server.read() as tx:
        return page(service.list_all(tx, caller, org_id, window), AuditEntry)
