"""How the API's answers are printed, where several commands show the same one."""

import json
from collections.abc import Iterable

from gardu.cli.output import print_json, show, show_list
from gardu.models import (
    ApiKey,
    AuditEntry,
    Job,
    NewApiKey,
    Quota,
    Refund,
    RunFigures,
    Sample,
    Sweep,
)
from gardu.money import format_idr
from gardu.terminal import local_time, print_rows, tell
from gardu.units import format_seconds


def show_quota(quota: Quota, as_json: bool) -> None:
    if as_json:
        print_json(quota)
        return
    rows = [
        ("GPUs", quota.gpus_in_use, quota.max_gpus),
        ("Queued jobs", quota.queued_jobs, quota.max_queued_jobs),
        (
            "GPU-hours this month",
            round(quota.gpu_hours_this_month, 4),
            quota.max_gpu_hours_per_month,
        ),
        ("Storage, GB", round(quota.storage_gb, 3), quota.max_storage_gb),
    ]
    rows += [(f"GPUs of {s.name}", s.gpus_in_use, s.max_gpus) for s in quota.shares]
    shown = [(name, used, "none" if limit is None else limit) for name, used, limit in rows]
    print_rows([("", "USED", "LIMIT"), *shown])


def show_keys(keys: Iterable[ApiKey], as_json: bool) -> None:
    show_list(
        keys,
        as_json,
        "id name key member limits revoked",
        lambda k: (k.id, k.name, f"{k.prefix}…", k.member_id, _limits(k), local_time(k.revoked_at)),
    )


def _limits(key: ApiKey) -> str | None:
    rates = {"requests": key.requests_per_minute, "tokens": key.tokens_per_minute}
    limits = [key.endpoint, *(f"{rate} {what}/min" for what, rate in rates.items() if rate)]
    return ", ".join(filter(None, limits)) or None


def show_new_key(key: NewApiKey, as_json: bool) -> None:
    if not as_json:
        tell(f"Made {key.id}. Save the key now: it is not shown again.")
    show(key, as_json, key.api_key)


def show_refunds(refunds: Iterable[Refund], as_json: bool) -> None:
    show_list(
        refunds,
        as_json,
        "id job cause seconds amount paid state",
        lambda r: (
            r.id,
            r.job_id,
            r.cause,
            r.seconds,
            format_idr(r.amount_idr),
            format_idr(r.paid_idr),
            r.state,
        ),
    )


def show_audit_log(entries: Iterable[AuditEntry], as_json: bool) -> None:
    show_list(
        entries,
        as_json,
        "time actor action subject details",
        lambda e: (local_time(e.at), e.actor, e.action, e.subject, json.dumps(e.details)),
    )


def show_samples(samples: Iterable[Sample], as_json: bool) -> None:
    def figure(value: float | None, unit: str) -> str | None:
        return None if value is None else f"{value:.0f}{unit}"

    show_list(
        samples,
        as_json,
        "time node gpu over busy memory temperature power throttled",
        lambda s: (
            local_time(s.at),
            s.node,
            s.device,
            figure(s.seconds, "s"),
            figure(s.utilisation_percent, "%"),
            figure(s.memory_used_mib, "MiB"),
            figure(s.temperature_c, "°C"),
            figure(s.power_watts, "W"),
            "heat" if s.hot_seconds else "power" if s.power_capped_seconds else None,
        ),
    )


def describe_place(job: Job) -> str | None:
    if job.queue is None:
        return None
    start = job.queue.estimated_start_at
    estimate = (
        f"expected to start around {local_time(start)}" if start else "with no start in sight"
    )
    return f"Number {job.queue.position} in the queue, {estimate}."


def describe_sweep(sweep: Sweep) -> str:
    counts = ", ".join(f"{count} {state}" for state, count in sorted(sweep.jobs_by_state.items()))
    return f"{sweep.id} {sweep.state}: {counts}"


def describe_charge(job: Job) -> str:
    reserved = sum(attempt.gpu_seconds for attempt in job.attempts if attempt.reservation_id)
    text = (
        f"{job.gpu_seconds - reserved} GPU-seconds of {job.gpu_type} at "
        f"{format_idr(job.price_idr_per_gpu_hour)} a GPU-hour: {format_idr(job.cost_idr)}"
    )
    if reserved:
        inside = f"{reserved} GPU-seconds of {job.gpu_type} inside a reservation"
        text = f"{inside}: Rp0" if reserved == job.gpu_seconds else f"{inside}, and {text}"
    return f"{text}, less {format_idr(job.refunded_idr)} refunded" if job.refunded_idr else text


def describe_progress(job: Job) -> str | None:
    if not job.progress:
        return None
    figures = {name: value for name, value in job.progress.items() if name != "summary"}
    if isinstance(figures.get("non_finite"), dict):
        figures |= figures.pop("non_finite")
    return json.dumps(figures)


def duration(hours: float) -> str:
    if hours >= 72:
        return f"{hours / 24:,.1f} days"
    return f"{hours:.1f} h" if hours >= 1 else format_seconds(round(hours * 3600))


def comparison_of(job: Job) -> list[tuple[str, str]]:
    """A recipe job's predicted figures, above its actual ones."""
    both = {"Predicted": job.predicted, "Actual": job.actual}
    return [(name, _describe_figures(figures)) for name, figures in both.items() if figures]


def _describe_figures(figures: RunFigures) -> str:
    parts = [
        figures.tokens_per_s and f"{figures.tokens_per_s:,.0f} tokens/s",
        figures.memory_gib_per_gpu and f"{figures.memory_gib_per_gpu:,.2f} GiB on a GPU",
        figures.seconds and duration(figures.seconds / 3600),
        figures.cost_idr is not None and format_idr(figures.cost_idr),
    ]
    return ", ".join(str(part) for part in parts if part)
