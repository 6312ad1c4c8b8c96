"""Jobs, their logs, and sweeps."""

from datetime import UTC, datetime
from itertools import islice

from gardu.models import FINAL_STATES, SCHEDULE_PREFIX, Goal, Job, MetricPoint
from gardu_server.core.paging import slice_of
from gardu_server.core.platform import Tx
from gardu_server.fleet.telemetry import service as telemetry
from gardu_server.identity import accounts
from gardu_server.identity.permissions import Permission
from gardu_server.jobs import logs, service, stored_files, sweeps
from gardu_server.jobs.comparison import service as comparison
from gardu_server.storage.volumes import outputs
from gardu_server.web import charts, formats
from gardu_server.web.context import PageContext
from gardu_server.web.i18n import gettext
from gardu_server.web.routing import PageData, page

_TAIL_BYTES, _PAGE_BYTES, _MOST_MATCHES = 48 * 1024, 128 * 1024, 200
_CHART_POINTS = 120
_MOST_OVERLAID = 6  # As many kinds of line as site.css has.
_GOALS: dict[str | None, Goal] = {"min": "min", "max": "max"}


@page("/jobs", "customer/jobs", Permission.SEE_JOBS)
def job_list(ctx: PageContext, tx: Tx) -> PageData:
    return {"rows": service.list_jobs(tx, ctx.caller, ctx.query.get("state"), ctx.paging())}


@page("/jobs/{job_id}", "customer/job", Permission.SEE_JOBS)
def job(ctx: PageContext, tx: Tx, job_id: str) -> PageData:
    if job_id.startswith("sweep_"):
        return ctx.redirect(f"/sweeps/{job_id}")
    if job_id.startswith(SCHEDULE_PREFIX):
        return ctx.redirect(f"/schedules/{job_id}")
    found, size_bytes = service.get(tx, ctx.caller, job_id), logs.size_bytes(tx, job_id)
    # The script follows the log by itself, and asks for the rest of the page again.
    start = size_bytes if "X-Live" in ctx.request.headers else max(0, size_bytes - _TAIL_BYTES)
    tx.close()  # The log may be in a store that is slow to answer.
    tail = logs.window(ctx.platform, ctx.caller, job_id, start, size_bytes - start)
    metrics = service.metrics(tx, ctx.caller, job_id)
    curves = {metric.name: metric.points for metric in metrics}
    losses, speeds = curves.pop("loss", []), curves.pop("tokens_per_s", [])
    return {
        "job": found,
        "workload": service.find(tx, ctx.caller, job_id).workload,
        "is_final": found.state in FINAL_STATES,
        "software": service.software(tx, ctx.caller, job_id),
        "submitter": accounts.member_names(tx, ctx.org_id).get(found.member_id),
        "events": service.list_events(tx, ctx.caller, job_id, ctx.paging("events", 50)),
        "outputs": outputs.list_outputs(tx, ctx.org_id, job_id, ctx.paging("outputs")),
        "checkpoints": stored_files.list_checkpoints(
            tx, ctx.caller, job_id, ctx.paging("checkpoints")
        ),
        "undelivered": service.list_undelivered(tx, ctx.caller, job_id, ctx.paging("undelivered")),
        "log": tail.partition(b"\n")[2] or tail if start else tail,
        "log_bytes": size_bytes,
        "metrics": metrics,
        "loss": _loss_chart(found, losses),
        "speed": _by_step({"tokens_per_s": speeds}),
        "curves": {name: _by_step({name: own}) for name, own in curves.items() if len(own) > 1},
        **gpu_charts(tx, job_id=job_id),
    }


@page("/jobs/{job_id}/log", "customer/log", Permission.SEE_JOBS)
def log(ctx: PageContext, tx: Tx, job_id: str) -> PageData:
    found, size_bytes = service.get(tx, ctx.caller, job_id), logs.size_bytes(tx, job_id)
    words, at = ctx.query.get("q", "").strip()[:200], ctx.query.get("at", "")
    start = min(int(at), size_bytes) if at.isascii() and at.isdigit() and len(at) < 16 else 0
    shown = {"job": found, "words": words, "start": start, "log_bytes": size_bytes}
    ctx.form = {"_form": "query", "q": words}
    tx.close()
    if words:
        matches = logs.search(ctx.platform, ctx.caller, job_id, words, start)
        first = list(islice(matches, _MOST_MATCHES + 1))
        return shown | {"matches": first[:_MOST_MATCHES], "more": first[_MOST_MATCHES:]}
    data = logs.window(ctx.platform, ctx.caller, job_id, start, _PAGE_BYTES)
    if start + len(data) < size_bytes:
        data = data[: data.rfind(b"\n") + 1] or data
    return shown | {"log": data, "page_bytes": _PAGE_BYTES}


@page("/sweeps", "customer/sweeps", Permission.SEE_JOBS)
def sweep_list(ctx: PageContext, tx: Tx) -> PageData:
    return {"rows": sweeps.list_sweeps(tx, ctx.caller, ctx.paging(limit=10))}


@page("/sweeps/{sweep_id}", "customer/sweep", Permission.SEE_JOBS)
def sweep(ctx: PageContext, tx: Tx, sweep_id: str) -> PageData:
    metric, goal = ctx.query.get("metric") or None, _GOALS.get(ctx.query.get("goal"))
    found = comparison.of_sweep(tx, ctx.caller, sweep_id, metric, goal)
    return {
        "sweep": sweeps.get(tx, ctx.caller, sweep_id),
        "member_id": sweeps.find(tx, ctx.caller, sweep_id).member_id,
        "found": found,
        "rows": slice_of(found.jobs, ctx.paging()),
        "overlay": _by_step({job.name: job.curve for job in found.jobs[:_MOST_OVERLAID]}),
    }


def _by_step(curves: dict[str, list[MetricPoint]]) -> charts.Chart | None:
    series = {name: [(p.step, float(p.value)) for p in points] for name, points in curves.items()}
    return charts.lines(series, _step, formats.figure)


def _loss_chart(job: Job, losses: list[MetricPoint]) -> charts.Chart | None:
    chart = _by_step({"loss": losses})
    progress = job.progress or {}
    # JavaScript and some JSON libraries write a NaN as null, and so does an older agent.
    if chart and progress.get("loss", 0) is None and "non_finite" not in progress:
        return chart._replace(latest=formats.NOTHING)
    return chart


def gpu_charts(tx: Tx, **of: str) -> dict[str, charts.Chart | None]:
    trend = telemetry.trend(tx, _CHART_POINTS, **of)

    def chart(name: str, unit: str, top: float = 0) -> charts.Chart | None:
        points = [(moment.at_s, getattr(moment, name)) for moment in trend]
        return charts.lines({name: points}, time_label, lambda y: formats.number(y) + unit, top)

    return {
        "use": chart("utilisation_percent", "%", 100),
        "heat": chart("temperature_c", " °C"),
        "power": chart("power_watts", " W"),
    }


def time_label(at_s: float) -> str:
    return formats.timestamp(datetime.fromtimestamp(at_s, UTC))


def _step(step: float) -> str:
    return gettext("Step %(number)s", number=formats.number(step))
