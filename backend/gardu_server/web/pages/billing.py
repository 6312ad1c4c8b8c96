"""The wallet, usage, budgets and invoices."""

from datetime import timedelta

from gardu_server.billing import account_status, budgets, credits, ledger
from gardu_server.billing.metering import refunds, summaries
from gardu_server.core import months
from gardu_server.core.paging import PageRequest
from gardu_server.core.platform import Tx
from gardu_server.finance.invoicing import documents, profiles, statements
from gardu_server.finance.payments import top_ups
from gardu_server.identity import accounts
from gardu_server.identity.permissions import Permission
from gardu_server.web import charts
from gardu_server.web.context import PageContext
from gardu_server.web.routing import PageData, page

_MOST_GROUPS = 25


def month_links(tx: Tx, month: months.Month) -> dict[str, months.Month | None]:
    zone = tx.settings.time_zone
    return {
        "month": month,
        "earlier": months.month_of(month.start - timedelta(days=1), zone),
        "later": months.month_of(month.end, zone) if month.end <= tx.now else None,
    }


@page("/billing", "billing/wallet", Permission.SEE_ACCOUNT)
def wallet(ctx: PageContext, tx: Tx) -> PageData:
    may_pay = ctx.may("PAY")
    return {
        "wallet": account_status.wallet_view(tx, ctx.org_id),
        "expiring": credits.list_expiring(tx, ctx.caller, PageRequest(10)).items,
        "top_ups": top_ups.list_top_ups(tx, ctx.org_id, False, ctx.paging(limit=10))
        if may_pay
        else None,
    }


@page("/billing/top-ups/{top_up_id}", "billing/top_up", Permission.PAY)
def top_up(ctx: PageContext, tx: Tx, top_up_id: str) -> PageData:
    return {"top_up": top_ups.get(tx, ctx.caller, top_up_id)}


@page("/billing/ledger", "billing/ledger", Permission.SEE_ACCOUNT)
def ledger_entries(ctx: PageContext, tx: Tx) -> PageData:
    rows = ledger.list_entries(tx, ctx.caller, ctx.paging(limit=50))
    return {
        "rows": rows,
        "job_names": summaries.job_names(tx, ctx.org_id, {entry.job_id for entry in rows.items}),
        "refunds": refunds.list_own(tx, ctx.caller, ctx.paging("refunds", 10)),
    }


@page("/billing/usage", "billing/usage", Permission.SEE_ACCOUNT)
def usage_charts(ctx: PageContext, tx: Tx) -> PageData:
    month = months.parse(tx, ctx.query.get("month") or None)
    by = ctx.query["by"] if ctx.query.get("by") in summaries.GROUPS else "project"
    days = summaries.by_day(tx, ctx.org_id, month)
    groups = summaries.largest(tx, ctx.org_id, month, by, _MOST_GROUPS + 1)
    return month_links(tx, month) | {
        "by": by,
        "kinds": summaries.GROUPS,
        "days": days,
        "groups": groups[:_MOST_GROUPS],
        "has_more": len(groups) > _MOST_GROUPS,
        "chart": charts.spend_by_day(month, days.spent_idr),
    }


@page("/billing/budgets", "billing/budgets", Permission.SEE_ACCOUNT)
def budget_list(ctx: PageContext, tx: Tx) -> PageData:
    return {
        "rows": budgets.list_own(tx, ctx.caller, ctx.paging()),
        "projects": accounts.project_names(tx, ctx.org_id),
        "members": accounts.list_members(tx, ctx.caller, PageRequest(200)).items,
        "names": accounts.member_names(tx, ctx.org_id),
    }


@page("/billing/documents", "billing/documents", Permission.PAY)
def document_list(ctx: PageContext, tx: Tx) -> PageData:
    return {
        "rows": documents.list_documents(tx, ctx.org_id, None, False, ctx.paging()),
        "closed": statements.list_closed(tx, ctx.org_id, ctx.paging("statements", 12)),
        "month": months.this_month(tx),
    }


@page("/billing/profile", "billing/profile", Permission.PAY)
def profile(ctx: PageContext, tx: Tx) -> PageData:
    return {"profile": profiles.of(tx, ctx.org_id)}
