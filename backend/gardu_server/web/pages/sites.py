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
    is_notebook, path = site_id.startswith(origins.JOB_PREFIX), ctx.query.get("path", "/")
    if is_notebook:
        name = jobs.get(tx, ctx.caller, notebooks.admit(tx, ctx.caller, site_id).job_id).name
    else:
        name = endpoints.service_name(tx, ctx.caller, site_id)
    # Another origin's link only gets a button, or its page could send requests as this person.
    if ctx.request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none"):
        return {"name": name, "path": path, "ticket_url": None}
    tx.close()
    with ctx.platform.write() as writing:
        if is_notebook:
            url = notebooks.ticket_url(writing, ctx.caller, ctx.secret, site_id, path)
        else:
            url = passes.ticket_url(writing, ctx.secret, site_id, path)
    return {"name": name, "path": path, "ticket_url": url}
