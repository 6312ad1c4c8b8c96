"""Schedules and their runs."""

from gardu_server.core.platform import Tx
from gardu_server.identity import accounts
from gardu_server.identity.permissions import Permission
from gardu_server.jobs.schedules import service, time_zones
from gardu_server.web import formats
from gardu_server.web.context import PageContext
from gardu_server.web.routing import PageData, page


@page("/schedules", "customer/schedules", Permission.SEE_JOBS)
def schedule_list(ctx: PageContext, tx: Tx) -> PageData:
    return {
        "rows": service.list_schedules(tx, ctx.caller, ctx.paging()),
        "time_zone": service.time_zone(tx, ctx.caller).time_zone,
        "usual_zones": list(time_zones.INDONESIAN),
    }


@page("/schedules/{schedule_id}", "customer/schedule", Permission.SEE_JOBS)
def schedule(ctx: PageContext, tx: Tx, schedule_id: str) -> PageData:
    found = service.get(tx, ctx.caller, schedule_id)
    return {
        "schedule": found,
        "spec_yaml": formats.as_yaml(found.spec),
        "submitter": accounts.member_names(tx, ctx.org_id).get(found.member_id),
        "rows": service.list_runs(tx, ctx.caller, schedule_id, ctx.paging()),
    }
