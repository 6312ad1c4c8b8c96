"""The append-only record of changes to money, quota, role, key and price."""

from sqlalchemy import select

from gardu_server.core.ids import new_id
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.core.recovery import journal
from gardu_server.identity.models import AuditEntry
from gardu_server.identity.permissions import Caller, Permission, scoped


def record(
    tx: Tx, actor: str, action: str, org_id: str | None, subject: str, **details: object
) -> None:
    """Write the entry in the transaction that makes the change, so neither exists alone."""
    facts = {"actor": actor, "action": action, "org_id": org_id, "subject": subject}
    tx.append(AuditEntry, id=new_id("aud"), at=tx.now, **facts, details=details)
    journal.record_audited(tx, action, org_id, subject, details.get("after"))


def list_own(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[AuditEntry]:
    query = scoped(AuditEntry, caller.require(Permission.SEE_AUDIT_LOG))
    return paginate(tx, query, AuditEntry.id, paging, newest_first=True)


def list_all(tx: Tx, caller: Caller, org_id: str | None, paging: PageRequest) -> Rows[AuditEntry]:
    caller.require_admin()
    query = scoped(AuditEntry, org_id) if org_id else select(AuditEntry)
    return paginate(tx, query, AuditEntry.id, paging, newest_first=True)
