"""The operator's customers and money."""

from collections.abc import Iterable
from typing import Any

from starlette.responses import Response

from gardu_server.billing import (
    account_status,
    cpu_prices,
    ledger,
    prices,
    quota_requests,
    tax_rates,
)
from gardu_server.billing.metering import refunds, summaries
from gardu_server.core import months
from gardu_server.core.paging import PageRequest, Rows
from gardu_server.core.platform import Tx
from gardu_server.finance.invoicing import documents, statements
from gardu_server.finance.payments import top_ups
from gardu_server.finance.reports import coretax, monthly
from gardu_server.fleet import outbound
from gardu_server.identity import accounts, audit, keys, users
from gardu_server.identity.login import invitations
from gardu_server.identity.permissions import org_for_admin
from gardu_server.jobs import views
from gardu_server.jobs.reservations import service as reservations
from gardu_server.ops import reconciliation
from gardu_server.serving import shared_models
from gardu_server.storage.volumes import billing as storage
from gardu_server.web import charts
from gardu_server.web.context import PageContext
from gardu_server.web.pages.billing import month_links
from gardu_server.web.routing import Audience, PageData, page


def _names(tx: Tx, *lists: Iterable[Any]) -> dict[str, str]:
    return accounts.org_names(tx, {row.org_id for rows in lists for row in rows})


def _orgs(ctx: PageContext, tx: Tx, limit: int) -> Rows[Any]:
    search = ctx.query.get("q", "").strip()
    ctx.form = ctx.form or {"_form": "query", "q": search}
    return accounts.list_orgs(tx, ctx.caller, ctx.paging(limit=limit), search)


@page("/admin", "operator/revenue", Audience.ADMINS)
def revenue(ctx: PageContext, tx: Tx) -> PageData:
    month = months.parse(tx, ctx.query.get("month") or None)
    report = monthly.report(tx, ctx.caller, month)
    return month_links(tx, month) | {
        "report": report,
        "moved": [n for n in report.trial_balance if n.opening_idr or n.debit_idr or n.credit_idr],
        "chart": charts.spend_by_day(month, summaries.by_day(tx, None, month).spent_idr),
        "coretax_parts": coretax.count_parts(tx, month) if ctx.settings.seller_npwp else 0,
        "quota_requests": quota_requests.count_pending(tx),
    }


@revenue.on("reconcile")
def reconcile(ctx: PageContext) -> None:
    with ctx.platform.read() as tx:
        ctx.result = {"reconciliation": reconciliation.check(tx, ctx.caller)}


@page("/admin/quotas", "operator/quotas", Audience.ADMINS)
def quotas(ctx: PageContext, tx: Tx) -> PageData:
    orgs = _orgs(ctx, tx, 15)
    pending = quota_requests.list_all(tx, ctx.caller, True, ctx.paging("asked", 10))
    return {
        "orgs": orgs,
        "quotas": {org.id: views.quota(tx, org.id) for org in orgs.items},
        "free_storage": {org.id: storage.overrides(tx, ctx.caller, org.id) for org in orgs.items},
        "pending": pending,
        "limits_now": {
            asked.id: quota_requests.current_limit(tx, asked) for asked in pending.items
        },
        "names": _names(tx, pending.items),
        "types": [found.name for found in prices.list_gpu_types(tx, None, PageRequest(200)).items],
        "projects": {org.id: accounts.project_names(tx, org.id) for org in orgs.items},
    }


@page("/admin/orgs", "operator/orgs", Audience.ADMINS)
def org_list(ctx: PageContext, tx: Tx) -> PageData:
    orgs = _orgs(ctx, tx, 25)
    return {
        "orgs": orgs,
        "wallets": {org.id: account_status.wallet_view(tx, org.id) for org in orgs.items},
    }


@page("/admin/orgs/{org_id}", "operator/org", Audience.ADMINS)
def org(ctx: PageContext, tx: Tx, org_id: str) -> PageData:
    org_for_admin(tx, ctx.caller, org_id)
    return {
        "org_id": org_id,
        "name": accounts.org_name(tx, org_id),
        "wallet": account_status.wallet_view(tx, org_id),
        "terms": account_status.terms_of(tx, org_id),
        "network": outbound.settings_of(tx, org_id),
        "credits": ledger.list_credits(tx, ctx.caller, org_id, ctx.paging("credits", 10)),
        "closed": statements.list_closed(tx, org_id, ctx.paging("statements", 6)),
    }


@page("/admin/prices", "operator/prices", Audience.ADMINS)
def price_list(ctx: PageContext, tx: Tx) -> PageData:
    return {
        "rows": prices.list_history(tx, None, ctx.paging()),
        "types": prices.list_gpu_types(tx, None, PageRequest(200)).items,
        "models": shared_models.list_models(tx, ctx.paging("models")),
        "cpu_price": cpu_prices.current(tx),
        "rules": list(tax_rates.history(tx))[::-1],
    }


@page("/admin/transfers", "operator/transfers", Audience.ADMINS)
def transfers(ctx: PageContext, tx: Tx) -> PageData:
    lists: dict[str, Rows[Any]] = {
        "top_ups": top_ups.list_top_ups(tx, None, "all" not in ctx.query, ctx.paging()),
        "unpaid": documents.list_documents(tx, None, None, True, ctx.paging("unpaid", 10)),
        "refunds": refunds.list_all(tx, ctx.caller, "pending", ctx.paging("refunds", 10)),
    }
    return lists | {"names": _names(tx, *(rows.items for rows in lists.values()))}


@page("/admin/documents", "operator/documents", Audience.ADMINS)
def document_list(ctx: PageContext, tx: Tx) -> PageData:
    return {"rows": documents.list_documents(tx, ctx.query.get("org"), None, False, ctx.paging())}


@page("/admin/reservations", "operator/reservations", Audience.ADMINS)
def reservation_list(ctx: PageContext, tx: Tx) -> PageData:
    rows = reservations.list_all(tx, ctx.caller, ctx.paging())
    return {"rows": rows, "names": _names(tx, rows.items)}


@page("/admin/audit", "customer/audit", Audience.ADMINS)
def audit_log(ctx: PageContext, tx: Tx) -> PageData:
    rows = audit.list_all(tx, ctx.caller, ctx.query.get("org"), ctx.paging(limit=50))
    actors = users.actor_names(tx, {entry.actor for entry in rows.items}, None)
    return {"rows": rows, "actors": actors, "names": _names(tx, rows.items)}


@page("/admin/access", "operator/access", Audience.ADMINS)
def access(ctx: PageContext, tx: Tx) -> PageData:
    return {
        "admins": users.admins(tx, ctx.caller),
        "invited": invitations.of_admins(tx, ctx.caller),
        "rows": keys.list_admins(tx, ctx.caller, ctx.paging()),
    }


@access.on("withdraw")
def withdraw_invitation(ctx: PageContext) -> Response:
    with ctx.platform.write() as tx:
        invitations.withdraw_admins(tx, ctx.caller, ctx.form.get("email"))
    return ctx.redirect(ctx.path, is_done=True)
