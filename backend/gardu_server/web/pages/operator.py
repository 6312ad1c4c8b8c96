"""The operator's customers and money."""

from collections.abc import Iterable
from typing import Any

from starlette.responses import Response

from gardu_server.billing import journal, prices, standing
from gardu_server.billing.metering import refunds, runway, summaries
from gardu_server.billing.quotas import requests
from gardu_server.core import months
from gardu_server.core.paging import PageRequest, Rows
from gardu_server.core.platform import Tx
from gardu_server.finance.invoicing import documents, rates, statements
from gardu_server.finance.payments import top_ups
from gardu_server.finance.reports import coretax, finance
from gardu_server.identity import accounts, keys, users
from gardu_server.identity.audit import service as audit
from gardu_server.identity.login import invitations
from gardu_server.identity.permissions import org_for_admin
from gardu_server.jobs.quota_overview import overview
from gardu_server.jobs.reservations import service as reservations
from gardu_server.ops import reconciliation
from gardu_server.serving import shared_models
from gardu_server.web import charts
from gardu_server.web.context import Visit
from gardu_server.web.pages.billing import month_choice
from gardu_server.web.routing import For, Shown, page


def _names(tx: Tx, *lists: Iterable[Any]) -> dict[str, str]:
    return accounts.org_names(tx, {row.org_id for rows in lists for row in rows})


def _orgs(v: Visit, tx: Tx, limit: int) -> Rows[Any]:
    search = v.query.get("q", "").strip()
    v.typed = v.typed or {"_form": "query", "q": search}
    return accounts.list_orgs(tx, v.caller, v.paging(limit=limit), search)


@page("/admin", "operator/revenue", For.ADMINS)
def revenue(v: Visit, tx: Tx) -> Shown:
    month = months.parse(tx, v.query.get("month") or None)
    report = finance.report(tx, v.caller, month)
    return month_choice(v, tx) | {
        "report": report,
        "moved": [n for n in report.trial_balance if n.opening_idr or n.debit_idr or n.credit_idr],
        "chart": charts.spend_by_day(month, summaries.by_day(tx, None, month).spent_idr),
        "coretax_parts": coretax.count_parts(tx, month) if v.settings.seller_npwp else 0,
        "quota_requests": requests.count_pending(tx),
    }


@revenue.on("books")
def check_books(v: Visit) -> None:
    with v.platform.read() as tx:
        v.answer = {"books": reconciliation.check(tx, v.caller)}


@page("/admin/quotas", "operator/quotas", For.ADMINS)
def quotas(v: Visit, tx: Tx) -> Shown:
    orgs, pending = _orgs(v, tx, 15), requests.list_all(tx, v.caller, True, v.paging("asked", 10))
    return {
        "orgs": orgs,
        "quotas": {org.id: overview(tx, org.id) for org in orgs.items},
        "pending": pending,
        "limits_now": {asked.id: requests.current_limit(tx, asked) for asked in pending.items},
        "names": _names(tx, pending.items),
        "types": [found.name for found in prices.list_gpu_types(tx, None, PageRequest(200)).items],
        "projects": {org.id: accounts.project_names(tx, org.id) for org in orgs.items},
    }


@page("/admin/orgs", "operator/orgs", For.ADMINS)
def org_list(v: Visit, tx: Tx) -> Shown:
    orgs = _orgs(v, tx, 25)
    return {"orgs": orgs, "wallets": {org.id: runway.wallet(tx, org.id) for org in orgs.items}}


@page("/admin/orgs/{org_id}", "operator/org", For.ADMINS)
def org(v: Visit, tx: Tx, org_id: str) -> Shown:
    org_for_admin(tx, v.caller, org_id)
    return {
        "org_id": org_id,
        "name": accounts.org_name(tx, org_id),
        "wallet": runway.wallet(tx, org_id),
        "terms": standing.terms_of(tx, org_id),
        "credits": journal.list_credits(tx, v.caller, org_id, v.paging("credits", 10)),
        "closed": statements.list_closed(tx, org_id, v.paging("statements", 6)),
    }


@page("/admin/prices", "operator/prices", For.ADMINS)
def price_list(v: Visit, tx: Tx) -> Shown:
    return {
        "rows": prices.list_history(tx, None, v.paging()),
        "types": prices.list_gpu_types(tx, None, PageRequest(200)).items,
        "models": shared_models.list_models(tx, v.paging("models")),
        "rules": list(rates.history(tx))[::-1],
    }


@page("/admin/transfers", "operator/transfers", For.ADMINS)
def transfers(v: Visit, tx: Tx) -> Shown:
    lists: dict[str, Rows[Any]] = {
        "top_ups": top_ups.list_top_ups(tx, None, "all" not in v.query, v.paging()),
        "unpaid": documents.list_documents(tx, None, None, True, v.paging("unpaid", 10)),
        "refunds": refunds.list_all(tx, v.caller, "pending", v.paging("refunds", 10)),
    }
    return lists | {"names": _names(tx, *(rows.items for rows in lists.values()))}


@page("/admin/documents", "operator/documents", For.ADMINS)
def document_list(v: Visit, tx: Tx) -> Shown:
    return {"rows": documents.list_documents(tx, v.query.get("org"), None, False, v.paging())}


@page("/admin/reservations", "operator/reservations", For.ADMINS)
def reservation_list(v: Visit, tx: Tx) -> Shown:
    rows = reservations.list_all(tx, v.caller, v.paging())
    return {"rows": rows, "names": _names(tx, rows.items)}


@page("/admin/audit", "customer/audit", For.ADMINS)
def audit_log(v: Visit, tx: Tx) -> Shown:
    rows = audit.list_all(tx, v.caller, v.query.get("org"), v.paging(limit=50))
    actors = users.actor_names(tx, {entry.actor for entry in rows.items}, None)
    return {"rows": rows, "actors": actors, "names": _names(tx, rows.items)}


@page("/admin/access", "operator/access", For.ADMINS)
def access(v: Visit, tx: Tx) -> Shown:
    return {
        "admins": users.admins(tx, v.caller),
        "invited": invitations.of_admins(tx, v.caller),
        "rows": keys.list_admins(tx, v.caller, v.paging()),
    }


@access.on("withdraw")
def withdraw_invitation(v: Visit) -> Response:
    with v.platform.write() as tx:
        invitations.withdraw_admins(tx, v.caller, v.typed.get("email"))
    return v.go(v.path, is_done=True)
