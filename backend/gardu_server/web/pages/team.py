"""An organisation's keys, members, projects, quota, webhooks and audit log."""

from typing import get_args

from gardu.models import QuotaLimit
from gardu_server.billing.quotas import requests
from gardu_server.core.errors import NotFound
from gardu_server.core.paging import PageRequest
from gardu_server.core.platform import Tx
from gardu_server.identity import accounts, keys, users
from gardu_server.identity.audit import service as audit
from gardu_server.identity.permissions import Permission
from gardu_server.jobs.quota_overview import overview
from gardu_server.notifications import webhooks
from gardu_server.web.context import Visit
from gardu_server.web.routing import Shown, page


@page("/keys", "customer/keys", Permission.SEE_ACCOUNT)
def key_list(v: Visit, tx: Tx) -> Shown:
    members = accounts.list_members(tx, v.caller, PageRequest(200)).items
    return {
        "rows": keys.list_own(tx, v.caller, v.paging()),
        "names": accounts.member_names(tx, v.org_id),
        "members": [member for member in members if not member.is_invited],
    }


@page("/members", "customer/members", Permission.SEE_ACCOUNT)
def member_list(v: Visit, tx: Tx) -> Shown:
    return {"rows": accounts.list_members(tx, v.caller, v.paging())}


@page("/projects", "customer/projects", Permission.SEE_ACCOUNT)
def project_list(v: Visit, tx: Tx) -> Shown:
    return {"rows": accounts.list_projects(tx, v.caller, v.paging())}


@page("/quota", "customer/quota", Permission.SEE_ACCOUNT)
def quota(v: Visit, tx: Tx) -> Shown:
    found = overview(tx, v.org_id)
    limits = [
        key
        for key in get_args(QuotaLimit)
        if getattr(found, key) is not None or (key == "max_gpus" and found.shares)
    ]
    return {"quota": found, "limits": limits, "rows": requests.list_own(tx, v.caller, v.paging())}


@page("/webhooks", "customer/webhooks", Permission.MANAGE)
def webhook_list(v: Visit, tx: Tx) -> Shown:
    return {"rows": webhooks.list_own(tx, v.caller, v.paging())}


@page("/webhooks/{webhook_id}", "customer/webhook", Permission.MANAGE)
def webhook(v: Visit, tx: Tx, webhook_id: str) -> Shown:
    own = webhooks.list_own(tx, v.caller, PageRequest(200)).items
    if (found := next((hook for hook in own if hook.id == webhook_id), None)) is None:
        raise NotFound("webhook")
    return {
        "hook": found,
        "rows": webhooks.list_deliveries(tx, v.caller, webhook_id, None, v.paging()),
    }


@page("/audit", "customer/audit", Permission.SEE_AUDIT_LOG)
def audit_log(v: Visit, tx: Tx) -> Shown:
    rows = audit.list_own(tx, v.caller, v.paging(limit=50))
    return {"rows": rows, "actors": users.actor_names(tx, {e.actor for e in rows.items}, v.org_id)}
