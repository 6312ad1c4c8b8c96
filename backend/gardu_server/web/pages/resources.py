"""Endpoints, volumes, storage, secrets and reservations."""

from datetime import timedelta
from typing import get_args

from gardu.models import EntryKind
from gardu.spec.endpoint import EndpointSpec
from gardu.spec.fields import path_in_volume
from gardu_server.billing import prices
from gardu_server.core.paging import PageRequest
from gardu_server.core.platform import Tx
from gardu_server.fleet import inventory
from gardu_server.identity import secrets
from gardu_server.identity.permissions import Permission
from gardu_server.jobs import stored_files
from gardu_server.jobs.reservations import service as reservations
from gardu_server.serving import metrics, shared_models, tokens
from gardu_server.serving import service as endpoints
from gardu_server.storage import code
from gardu_server.storage.transfers import service as transfers
from gardu_server.storage.volumes import billing as storage
from gardu_server.storage.volumes import service as volumes
from gardu_server.web import charts, formats
from gardu_server.web.context import PageContext
from gardu_server.web.pages.jobs import time_label
from gardu_server.web.routing import PageData, page

_SPANS_HOURS = {"1": 1, "24": 24, "168": 168}


@page("/endpoints", "customer/endpoints", Permission.SEE_JOBS)
def endpoint_list(ctx: PageContext, tx: Tx) -> PageData:
    return {
        "rows": endpoints.list_endpoints(tx, ctx.caller, ctx.paging()),
        "types": prices.list_gpu_types(tx, ctx.org_id, PageRequest(200)).items,
        "shared": shared_models.list_models(tx, PageRequest(200)).items,
        "used": tokens.list_usage(tx, ctx.caller, ctx.paging("used", 10)),
    }


@page("/endpoints/{name}", "customer/endpoint", Permission.SEE_JOBS)
def endpoint(ctx: PageContext, tx: Tx, name: str) -> PageData:
    found = endpoints.get(tx, ctx.caller, name)
    hours = _SPANS_HOURS.get(ctx.query.get("hours", ""), 24)
    start = tx.now - timedelta(hours=hours)
    traffic = metrics.report(tx, ctx.caller, name, start, None)
    steps = {int(s.started_at.timestamp()) // traffic.step_seconds: s for s in traffic.steps}
    first, last = (int(at.timestamp()) // traffic.step_seconds for at in (start, tx.now))

    def chart(metric: str, unit: str = "", quiet: int | None = None) -> charts.Chart | None:
        points = [
            (n * traffic.step_seconds, getattr(steps[n], metric) if n in steps else quiet)
            for n in (range(first, last + 1) if steps else ())
        ]
        drawn = charts.lines({metric: points}, time_label, lambda y: formats.significant(y) + unit)
        return drawn and drawn._replace(latest="")  # The last step is not over yet.

    spec = {key: value for key, value in found.spec.items() if value is not None}
    defaults = {key: field.default for key, field in EndpointSpec.model_fields.items()}
    return {
        "endpoint": found,
        "creator_id": endpoints.find(tx, ctx.caller, name).member_id,
        "spec": {key: value for key, value in spec.items() if value != defaults.get(key)},
        "hours": hours,
        "traffic": traffic,
        "requests": chart("requests", quiet=0),
        "output": chart("output_tokens", quiet=0),
        "latency": chart("first_token_ms_p95", " ms"),
        "errors": chart("errors", quiet=0),
    }


@page("/volumes", "customer/volumes", Permission.SEE_JOBS)
def volume_list(ctx: PageContext, tx: Tx) -> PageData:
    return {
        "rows": volumes.list_volumes(tx, ctx.caller, ctx.paging()),
        "storage": storage.usage(tx, ctx.org_id),
        "regions": inventory.regions(tx),
    }


@page("/storage", "customer/storage", Permission.SEE_JOBS)
def stored(ctx: PageContext, tx: Tx) -> PageData:
    return {
        "storage": storage.usage(tx, ctx.org_id),
        "jobs": stored_files.list_jobs(tx, ctx.caller, ctx.paging("jobs", 20)),
        "code": code.list_code(tx, ctx.caller, ctx.paging("code", 10)),
        "charges": storage.list_charges(tx, ctx.caller, ctx.paging("charges", 10)),
    }


@page("/volumes/{name}", "customer/volume", Permission.SEE_JOBS)
def volume(ctx: PageContext, tx: Tx, name: str) -> PageData:
    found, snapshot = volumes.find(tx, ctx.caller, name), ctx.query.get("snapshot") or None
    seen = volumes.view(tx, ctx.caller, name, snapshot)
    folder = path_in_volume(ctx.query.get("path", ""))
    ctx.form = ctx.form or {"_form": "query", "path": folder}
    return {
        "volume": found,
        "folder": folder,
        "snapshot": snapshot,
        "rows": volumes.list_files(tx, seen, folder, ctx.paging(limit=50), get_args(EntryKind)),
        "snapshots": volumes.list_snapshots(tx, found, ctx.paging("snapshots")),
        "transfers": transfers.list_transfers(tx, ctx.caller, name, ctx.paging("transfers", 5)),
        "secret_names": [
            one.name for one in secrets.list_own(tx, ctx.caller, PageRequest(200)).items
        ],
    }


@page("/secrets", "customer/secrets", Permission.SEE_JOBS)
def secret_list(ctx: PageContext, tx: Tx) -> PageData:
    return {"rows": secrets.list_own(tx, ctx.caller, ctx.paging())}


@page("/reservations", "customer/reservations", Permission.SEE_ACCOUNT)
def reservation_list(ctx: PageContext, tx: Tx) -> PageData:
    return {"rows": reservations.list_own(tx, ctx.caller, ctx.paging())}
