"""The operator's nodes, pools and queue."""

from bisect import bisect
from collections import Counter
from itertools import groupby

from markupsafe import Markup

from gardu_server.core.platform import Tx
from gardu_server.fleet import node_admin, pools
from gardu_server.fleet.telemetry import service as telemetry
from gardu_server.identity import accounts
from gardu_server.jobs import network
from gardu_server.jobs import service as jobs
from gardu_server.web import formats, labels
from gardu_server.web.context import PageContext
from gardu_server.web.pages.jobs import gpu_charts
from gardu_server.web.routing import Audience, PageData, page

_HEAT_STEPS_C, _HEAT_TONES = (60, 75, 85), ("cool", "good", "wait", "bad")
_MOST_SQUARES = 16


@page("/admin/fleet", "operator/fleet", Audience.ADMINS)
def fleet(ctx: PageContext, tx: Tx) -> PageData:
    nodes, by = node_admin.list_by_topology(tx, ctx.caller), ctx.query.get("by", "use")
    heat_c = telemetry.temperatures_c(tx) if by == "heat" else {}

    def tile(node: node_admin.NodeSummary) -> tuple[Markup, str]:
        """A square for each GPU, and a caption. A template would take long over thousands."""
        devices = range(min(node.gpus, _MOST_SQUARES))
        health = "faulty" if node.is_faulty else node.state
        if by == "heat":
            known = [heat_c.get((node.name, device)) for device in devices]
            tones = [_HEAT_TONES[bisect(_HEAT_STEPS_C, c)] if c else "plain" for c in known]
            caption = f"{formats.number(max(filter(None, known), default=None))} °C"
        elif by == "health":
            tones, caption = [labels.tone_of(health)] * len(devices), labels.label(health)
        else:
            free = "free" if node.state == "ready" else "plain"
            tones = ["busy" if device in node.busy_devices else free for device in devices]
            caption = f"{len(node.busy_devices)}/{node.gpus}"
            if health != "ready":
                caption += f" · {labels.label(health)}"
        return Markup("".join(f'<i class="{tone}"></i>' for tone in tones)), caption

    return {
        "by": by,
        "places": [
            (place, [(node, *tile(node)) for node in group])
            for place, group in groupby(nodes, key=lambda node: tuple(node.place))
        ],
        "states": Counter(node.state for node in nodes),
        "gpus": sum(node.gpus for node in nodes),
        "busy_gpus": sum(len(node.busy_devices) for node in nodes),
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
    senders = network.heaviest_senders(tx, ctx.caller, limit=10)
    org_ids = {org_id for org_id, _ in (*waiting.items, *placed.items)}
    return {
        "senders": senders,
        "waiting": waiting,
        "placed": placed,
        "reasons": jobs.waiting_by_reason(tx, ctx.caller),
        "names": accounts.org_names(tx, org_ids | {one.org_id for one in senders}),
    }
