from typing import Annotated

from fastapi import Depends, Query, Response

from gardu.models import FinanceReport, Usage
from gardu_server.billing.metering import usage
from gardu_server.core import months
from gardu_server.finance.reports import coretax, csv_writer, excel, focus, monthly
from gardu_server.fleet.telemetry import service as telemetry
from gardu_server.http import downloads
from gardu_server.http.routing import CurrentPlatform
from gardu_server.identity.auth import CurrentCaller, admin_router, customer_router
from gardu_server.identity.permissions import Permission

router = customer_router("billing")
admin = admin_router()
_GROUPS = "`day`, `project`, `member`, `job`, `gpu_type`, `label` (all of them) or `label:NAME`."
_CSV_TYPE = "text/csv"
_CSV = downloads.route_options(_CSV_TYPE)


def _month(
    platform: CurrentPlatform,
    month: Annotated[
        str | None, Query(description="Such as `2027-01`. By default, this one.")
    ] = None,
) -> months.Month:
    with platform.read() as tx:
        return months.parse(tx, month)


OfMonth = Annotated[months.Month, Depends(_month)]


def _for_excel(name: str, month: months.Month, rows: csv_writer.Table) -> Response:
    return downloads.send(csv_writer.for_excel(rows), None, f"{name}-{month.name}.csv", _CSV_TYPE)


@router.get("/usage")
def get_usage(
    platform: CurrentPlatform,
    caller: CurrentCaller,
    start: Annotated[usage.TimeBound, Query(alias="from")] = None,
    end: Annotated[usage.TimeBound, Query(alias="to", description="Not included.")] = None,
    group_by: Annotated[str | None, Query(description=_GROUPS)] = None,
) -> Usage:
    """Exact to the second. Days, and times with no zone, are in the operator's time zone."""
    org_id = caller.require(Permission.SEE_ACCOUNT)
    with platform.read() as tx:
        return usage.report(tx, org_id, start, end, group_by, telemetry.joules_of)


@router.get("/exports/usage.csv", **_CSV)
def export_usage(platform: CurrentPlatform, caller: CurrentCaller, month: OfMonth) -> Response:
    """For Excel: each attempt's use, day by day."""
    org_id = caller.require(Permission.SEE_ACCOUNT)
    return _for_excel("usage", month, excel.usage(platform, org_id, month))


@router.get("/exports/wallet.csv", **_CSV)
def export_wallet(platform: CurrentPlatform, caller: CurrentCaller, month: OfMonth) -> Response:
    """For Excel: the entries that the month's statement sums."""
    org_id = caller.require(Permission.SEE_ACCOUNT)
    return _for_excel("wallet", month, excel.wallet(platform, org_id, month))


@router.get("/exports/focus.csv", **_CSV)
def export_focus(platform: CurrentPlatform, caller: CurrentCaller, month: OfMonth) -> Response:
    """For FinOps tools: FOCUS 1.4's Cost and Usage dataset."""
    rows = focus.table(platform, caller.require(Permission.SEE_ACCOUNT), month)
    return downloads.send(csv_writer.for_programs(rows), None, f"focus-{month.name}.csv", _CSV_TYPE)


@admin.get("/exports/journal.csv", **_CSV)
def export_journal(platform: CurrentPlatform, month: OfMonth) -> Response:
    """For Excel: every entry, with both of its accounts."""
    return _for_excel("journal", month, excel.whole_journal(platform, month))


@admin.get("/exports/documents.csv", **_CSV)
def export_documents(platform: CurrentPlatform, month: OfMonth) -> Response:
    """For Excel: every invoice, receipt and credit note."""
    return _for_excel("documents", month, excel.document_register(platform, month))


@admin.get("/exports/coretax.xml", **downloads.route_options("application/xml"))
def export_coretax(
    platform: CurrentPlatform, month: OfMonth, part: Annotated[int, Query(ge=1, le=10**6)] = 1
) -> Response:
    """Invoices with PPN, 1,000 to a file. `Gardu-Parts` is the number of files, which may be 0."""
    with platform.read() as tx:
        content, parts = coretax.export(tx, month, part)
    answer = downloads.send(
        iter([content]), len(content), f"coretax-{month.name}-{part}.xml", "application/xml"
    )
    answer.headers["Gardu-Parts"] = str(parts)
    return answer


@admin.get("/finance")
def get_finance_report(
    platform: CurrentPlatform, caller: CurrentCaller, month: OfMonth
) -> FinanceReport:
    """Revenue, deferred revenue, tax owed, refunds, utilisation and the trial balance."""
    with platform.read() as tx:
        return monthly.report(tx, caller, month)
