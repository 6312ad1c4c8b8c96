"""The way from the dashboard to a service's or a notebook's own origin."""

from gardu_server.access.sites import notebooks, passes
from gardu_server.core import origins
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import Permission
from gardu_server.jobs import service as jobs
from gardu_server.serving import service as endpoints
from gardu_server.web.context import PageContext
from gardu_server.web.routing import PageData, page


@page("/open/{site_id}", "customer/open", Permission.RUN_JOBS)
def open_site(ctx: PageContext, tx: Tx, site_id: str) -> PageData:
    """The page goes on by itself, since a browser stops a form's redirect to another origin."""
    name, path = _name_of(ctx, tx, site_id), ctx.query.get("path", "/")
    ticket_url = ctx.result and ctx.result["ticket_url"]
    # Anyone can have chosen the path, also of a typed address or after a sign-in, by a redirect.
    is_own = ctx.request.headers.get("Sec-Fetch-Site", "none") in ("same-origin", "none")
    if is_own and path == "/" and not (ticket_url or ctx.problem):
        tx.close()
        ticket_url = _ticket_url(ctx, site_id)
    return {"name": name, "path": path, "ticket_url": ticket_url}


@open_site.on("open")
def confirm(ctx: PageContext, site_id: str) -> None:
    ctx.result = {"ticket_url": _ticket_url(ctx, site_id)}


def _name_of(ctx: PageContext, tx: Tx, site_id: str) -> str | None:
    if site_id.startswith(origins.JOB_PREFIX):
        return jobs.get(tx, ctx.caller, notebooks.admit(tx, ctx.caller, site_id).job_id).name
    return endpoints.service_name(tx, ctx.caller, site_id)


def _ticket_url(ctx: PageContext, site_id: str) -> str:
    path = ctx.query.get("path", "/")
    with ctx.platform.write() as tx:
        if site_id.startswith(origins.JOB_PREFIX):
            return notebooks.ticket_url(tx, ctx.caller, ctx.secret, site_id, path)
        endpoints.service_name(tx, ctx.caller, site_id)  # Raises unless the caller may open it.
        return passes.ticket_url(tx, ctx.secret, site_id, path)
