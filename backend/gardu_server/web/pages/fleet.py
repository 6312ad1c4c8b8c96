"""The operator's nodes, pools and queue."""

from bisect import bisect
from collections import Counter
from itertools import groupby

from markupsafe import Markup

from gardu_server.core.platform import Tx
from gardu_server.fleet import node_admin, pools
from gardu_server.fleet.telemetry import service as telemetry
from gardu_server.identity import accounts
from gardu_server.jobs import service as jobs
from gardu_server.web import formats, labels
from gardu_server.web.context import PageContext
from gardu_server.web.pages.jobs import gpu_charts
from gardu_server.web.routing import Audience, PageData, page

_HEAT_STEPS_C, _HEAT_TONES = (60, 75, 85), ("cool", "good", "wait", "bad")
_MOST_CELLS = 16


@page("/admin/fleet", "operator/fleet", Audience.ADMINS)
def fleet(ctx: PageContext, tx: Tx) -> PageData:
    plots, by = node_admin.list_by_topology(tx, ctx.caller), ctx.query.get("by", "use")
    heat_c = telemetry.temperatures_c(tx) if by == "heat" else {}

    def cells(plot: node_admin.NodeSummary) -> tuple[Markup, str]:
        """Drawn here, since a template takes long over thousands."""
        devices, health = (
            range(min(plot.gpus, _MOST_CELLS)),
            "faulty" if plot.is_faulty else plot.state,
        )
        if by == "heat":
            known = [heat_c.get((plot.name, device)) for device in devices]
            tones = [_HEAT_TONES[bisect(_HEAT_STEPS_C, c)] if c else "plain" for c in known]
            text = f"{formats.number(max(filter(None, known), default=None))} °C"
        elif by == "health":
            tones, text = [labels.tone_of(health)] * len(devices), labels.label(health)
        else:
            free = "free" if plot.state == "ready" else "plain"
            tones = ["busy" if device in plot.busy_devices else free for device in devices]
            text = f"{len(plot.busy_devices)}/{plot.gpus}"
            text += f" · {labels.label(health)}" * (health != "ready")
        return Markup("".join(f'<i class="{tone}"></i>' for tone in tones)), text

    return {
        "by": by,
        "places": [
            (place, [(plot, *cells(plot)) for plot in alike])
            for place, alike in groupby(plots, key=lambda plot: tuple(plot.place))
        ],
        "states": Counter(plot.state for plot in plots),
        "gpus": sum(plot.gpus for plot in plots),
        "busy_gpus": sum(len(plot.busy_devices) for plot in plots),
    }


@page("/admin/nodes/{name}", "operator/node", Audience.ADMINS)
def node(ctx: PageContext, tx: Tx, name: str) -> PageData:
    found = node_admin.get(tx, ctx.caller, name)
    return {"node": found, **gpu_charts(tx, node=found.name)}


@page("/admin/pools", "operator/pools", Audience.ADMINS)
def pool_list(ctx: PageContext, tx: Tx) -> PageData:
    return {"rows": pools.list_pools(tx, ctx.caller, ctx.paging(limit=10))}


@page("/admin/queue", "operator/queue", Audience.ADMINS)
def queue(ctx: PageContext, tx: Tx) -> PageData:
    waiting = jobs.list_unfinished(tx, ctx.caller, ctx.paging(), is_waiting=True)
    placed = jobs.list_unfinished(tx, ctx.caller, ctx.paging("placed"), is_waiting=False)
    return {
        "waiting": waiting,
        "placed": placed,
        "reasons": jobs.waiting_by_reason(tx, ctx.caller),
        "names": accounts.org_names(tx, {org_id for org_id, _ in (*waiting.items, *placed.items)}),
    }
