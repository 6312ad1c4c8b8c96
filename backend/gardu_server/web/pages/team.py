"""An organisation's keys, members, projects, quota, network, webhooks and audit log."""

from typing import get_args

from gardu.models import QuotaLimit
from gardu_server.billing import quota_requests
from gardu_server.core.errors import NotFound
from gardu_server.core.paging import PageRequest
from gardu_server.core.platform import Tx
from gardu_server.fleet import outbound
from gardu_server.identity import accounts, audit, keys, users
from gardu_server.identity.permissions import Permission
from gardu_server.jobs import views
from gardu_server.notifications import webhooks
from gardu_server.web.context import PageContext
from gardu_server.web.i18n import error_text
from gardu_server.web.routing import PageData, page


@page("/keys", "customer/keys", Permission.SEE_ACCOUNT)
def key_list(ctx: PageContext, tx: Tx) -> PageData:
    members = accounts.list_members(tx, ctx.caller, PageRequest(200)).items
    return {
        "rows": keys.list_own(tx, ctx.caller, ctx.paging()),
        "names": accounts.member_names(tx, ctx.org_id),
        "members": [member for member in members if not member.is_invited],
    }


@page("/members", "customer/members", Permission.SEE_ACCOUNT)
def member_list(ctx: PageContext, tx: Tx) -> PageData:
    return {"rows": accounts.list_members(tx, ctx.caller, ctx.paging())}


@page("/projects", "customer/projects", Permission.SEE_ACCOUNT)
def project_list(ctx: PageContext, tx: Tx) -> PageData:
    return {"rows": accounts.list_projects(tx, ctx.caller, ctx.paging())}


@page("/quota", "customer/quota", Permission.SEE_ACCOUNT)
def quota(ctx: PageContext, tx: Tx) -> PageData:
    found = views.quota(tx, ctx.org_id)
    limits = [
        key
        for key in get_args(QuotaLimit)
        if getattr(found, key) is not None or (key == "max_gpus" and found.shares)
    ]
    rows = quota_requests.list_own(tx, ctx.caller, ctx.paging())
    return {"quota": found, "limits": limits, "rows": rows}


@page("/network", "customer/network", Permission.SEE_ACCOUNT)
def network(ctx: PageContext, tx: Tx) -> PageData:
    return {"network": outbound.settings_of(tx, ctx.org_id)}


@page("/webhooks", "customer/webhooks", Permission.MANAGE)
def webhook_list(ctx: PageContext, tx: Tx) -> PageData:
    return {"rows": webhooks.list_own(tx, ctx.caller, ctx.paging())}


@page("/webhooks/{webhook_id}", "customer/webhook", Permission.MANAGE)
def webhook(ctx: PageContext, tx: Tx, webhook_id: str) -> PageData:
    own = webhooks.list_own(tx, ctx.caller, PageRequest(200)).items
    found = next((hook for hook in own if hook.id == webhook_id), None)
    if found is None:
        raise NotFound(error_text("webhook"))
    rows = webhooks.list_deliveries(tx, ctx.caller, webhook_id, None, ctx.paging())
    return {"hook": found, "rows": rows}


@page("/audit", "customer/audit", Permission.SEE_AUDIT_LOG)
def audit_log(ctx: PageContext, tx: Tx) -> PageData:
    rows = audit.list_own(tx, ctx.caller, ctx.paging(limit=50))
    actors = users.actor_names(tx, {entry.actor for entry in rows.items}, ctx.org_id)
    return {"rows": rows, "actors": actors}
