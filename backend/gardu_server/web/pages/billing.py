"""The wallet, and the paperwork behind it."""

from datetime import timedelta

from gardu_server.billing import credits, journal
from gardu_server.billing.budgets import service as budgets
from gardu_server.billing.metering import refunds, runway, summaries
from gardu_server.core import months
from gardu_server.core.paging import PageRequest
from gardu_server.core.platform import Tx
from gardu_server.finance.invoicing import documents, profiles, statements
from gardu_server.finance.payments import top_ups
from gardu_server.identity import accounts
from gardu_server.identity.permissions import Permission
from gardu_server.web import charts
from gardu_server.web.context import Visit
from gardu_server.web.routing import Shown, page

_MOST_GROUPS = 25


def month_choice(v: Visit, tx: Tx) -> dict[str, months.Month | None]:
    month, zone = months.parse(tx, v.query.get("month") or None), v.settings.time_zone
    return {
        "month": month,
        "earlier": months.month_of(month.start - timedelta(days=1), zone),
        "later": months.month_of(month.end, zone) if month.end <= tx.now else None,
    }


@page("/billing", "billing/wallet", Permission.SEE_ACCOUNT)
def wallet(v: Visit, tx: Tx) -> Shown:
    may_pay = v.may("PAY")
    return {
        "wallet": runway.wallet(tx, v.org_id),
        "expiring": credits.list_expiring(tx, v.caller, PageRequest(10)).items,
        "top_ups": top_ups.list_top_ups(tx, v.org_id, False, v.paging(limit=10))
        if may_pay
        else None,
    }


@page("/billing/top-ups/{top_up_id}", "billing/top_up", Permission.PAY)
def top_up(v: Visit, tx: Tx, top_up_id: str) -> Shown:
    return {"top_up": top_ups.get(tx, v.caller, top_up_id)}


@page("/billing/ledger", "billing/ledger", Permission.SEE_ACCOUNT)
def ledger(v: Visit, tx: Tx) -> Shown:
    rows = journal.list_entries(tx, v.caller, v.paging(limit=50))
    return {
        "rows": rows,
        "job_names": summaries.job_names(tx, v.org_id, {entry.job_id for entry in rows.items}),
        "refunds": refunds.list_own(tx, v.caller, v.paging("refunds", 10)),
    }


@page("/billing/usage", "billing/usage", Permission.SEE_ACCOUNT)
def usage_charts(v: Visit, tx: Tx) -> Shown:
    month = months.parse(tx, v.query.get("month") or None)
    by = v.query["by"] if v.query.get("by") in summaries.GROUPS else "project"
    days = summaries.by_day(tx, v.org_id, month)
    groups = summaries.largest(tx, v.org_id, month, by, _MOST_GROUPS + 1)
    return month_choice(v, tx) | {
        "by": by,
        "kinds": summaries.GROUPS,
        "days": days,
        "groups": groups[:_MOST_GROUPS],
        "has_more": len(groups) > _MOST_GROUPS,
        "chart": charts.spend_by_day(month, days.spent_idr),
    }


@page("/billing/budgets", "billing/budgets", Permission.SEE_ACCOUNT)
def budget_list(v: Visit, tx: Tx) -> Shown:
    return {
        "rows": budgets.list_own(tx, v.caller, v.paging()),
        "projects": accounts.project_names(tx, v.org_id),
        "members": accounts.list_members(tx, v.caller, PageRequest(200)).items,
        "names": accounts.member_names(tx, v.org_id),
    }


@page("/billing/documents", "billing/documents", Permission.PAY)
def document_list(v: Visit, tx: Tx) -> Shown:
    return {
        "rows": documents.list_documents(tx, v.org_id, None, False, v.paging()),
        "closed": statements.list_closed(tx, v.org_id, v.paging("statements", 12)),
        "month": months.this_month(tx),
    }


@page("/billing/profile", "billing/profile", Permission.PAY)
def profile(v: Visit, tx: Tx) -> Shown:
    return {"profile": profiles.of(tx, v.org_id)}
