from gardu_server.billing import account_status, ledger
from gardu_server.billing.chart import CHARGES, RETURNS, wallet_sign
from gardu_server.billing.metering import summaries
from gardu_server.core import months
from gardu_server.core.paging import PageRequest
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import Permission
from gardu_server.jobs import service as jobs
from gardu_server.jobs import views
from gardu_server.web import charts
from gardu_server.web.context import PageContext
from gardu_server.web.routing import PageData, page


@page("/", "customer/home", Permission.SEE_ACCOUNT)
def home(ctx: PageContext, tx: Tx) -> PageData:
    month, sees_jobs = months.this_month(tx), ctx.may("SEE_JOBS")
    days = summaries.by_day(tx, ctx.org_id, month).spent_idr
    sums = ledger.sums(tx, ctx.org_id, month.start, month.end)
    return {
        "wallet": account_status.wallet_view(tx, ctx.org_id),
        "quota": views.quota(tx, ctx.org_id),
        "spent_idr": sum(
            -wallet_sign(kind) * sums[kind].amount_idr for kind in CHARGES + RETURNS if kind in sums
        ),
        "chart": charts.spend_by_day(month, days),
        "placed": jobs.list_placed(tx, ctx.caller, 8) if sees_jobs else [],
        "recent": jobs.list_jobs(tx, ctx.caller, None, PageRequest(5)).items if sees_jobs else None,
    }
