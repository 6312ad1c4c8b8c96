"""How the API's answers are printed, where several commands show the same one."""

import json
from collections.abc import Iterable

from gardu import models
from gardu.cli.output import show, show_list, show_rows
from gardu.money import format_idr
from gardu.terminal import local_time, tell
from gardu.units import format_bytes, format_mib, format_seconds


def show_quota(quota: models.Quota, as_json: bool) -> None:
    hours = round(quota.gpu_hours_this_month, 4)
    rows = [
        ("GPUs", quota.gpus_in_use, quota.max_gpus),
        ("Queued jobs", quota.queued_jobs, quota.max_queued_jobs),
        ("GPU-hours this month", hours, quota.max_gpu_hours_per_month),
        ("Storage, GB", round(quota.storage_gb, 3), quota.max_storage_gb),
        ("Processors with no GPU", f"{quota.cpus_in_use:g}", quota.cpus_allowed),
    ]
    rows += [(f"GPUs of {s.name}", s.gpus_in_use, s.max_gpus) for s in quota.shares]
    shown = [(name, used, "none" if limit is None else limit) for name, used, limit in rows]
    show_rows(quota, as_json, [("", "USED", "LIMIT"), *shown])


def show_keys(keys: Iterable[models.ApiKey], as_json: bool) -> None:
    columns = "id name key member_id limits revoked_at"
    show_list(keys, as_json, columns, key=lambda key: f"{key.prefix}…", limits=_limits)


def _limits(key: models.ApiKey) -> str | None:
    rates = {"requests": key.requests_per_minute, "tokens": key.tokens_per_minute}
    limits = [key.endpoint, *(f"{rate} {what}/min" for what, rate in rates.items() if rate)]
    return ", ".join(filter(None, limits)) or None


def show_new_key(key: models.NewApiKey, as_json: bool) -> None:
    if not as_json:
        tell(f"Made {key.id}. Save the key now: it is not shown again.")
    show(key, as_json, key.api_key)


def show_refunds(refunds: Iterable[models.Refund], as_json: bool) -> None:
    show_list(refunds, as_json, "id job_id cause seconds amount_idr paid_idr state")


def show_audit_log(entries: Iterable[models.AuditEntry], as_json: bool) -> None:
    columns = "time=at actor action subject details"
    show_list(entries, as_json, columns, details=lambda entry: json.dumps(entry.details))


def show_samples(samples: Iterable[models.Sample], as_json: bool) -> None:
    def figure(value: float | None, unit: str) -> str | None:
        return None if value is None else f"{value:.0f}{unit}"

    show_list(
        samples,
        as_json,
        "time=at node gpu=device over busy memory temperature power throttled",
        over=lambda s: figure(s.seconds, "s"),
        busy=lambda s: figure(s.utilisation_percent, "%"),
        memory=lambda s: figure(s.memory_used_mib, "MiB"),
        temperature=lambda s: figure(s.temperature_c, "°C"),
        power=lambda s: figure(s.power_watts, "W"),
        throttled=lambda s: (
            "heat" if s.hot_seconds else "power" if s.power_capped_seconds else None
        ),
    )


def describe_place(job: models.Job) -> str | None:
    if job.queue is None:
        return None
    start = job.queue.estimated_start_at
    estimate = (
        f"expected to start around {local_time(start)}" if start else "with no start in sight"
    )
    return f"Number {job.queue.position} in the queue, {estimate}."


def describe_sweep(sweep: models.Sweep) -> str:
    counts = ", ".join(f"{count} {state}" for state, count in sorted(sweep.jobs_by_state.items()))
    return f"{sweep.id} {sweep.state}: {counts}"


def describe_cpu_price(price: models.CpuPrice) -> str:
    cpu_idr, gib_idr = price.price_idr_per_cpu_hour, price.price_idr_per_gib_hour
    if cpu_idr is None or gib_idr is None:
        return "Jobs with no GPU are not on offer."
    return (
        f"A job with no GPU costs {format_idr(cpu_idr)} a processor-hour, "
        f"and {format_idr(gib_idr)} a GiB-hour of memory."
    )


def describe_size(price: models.Estimate) -> str:
    if price.gpus:
        return f"{price.gpus} × {price.gpu_type}"
    return f"{price.cpus:g} vCPU and {format_mib(price.memory_mib or 0)}"


def describe_price(price: models.Estimate) -> str:
    text = f"{describe_size(price)} at {format_idr(price.price_idr_per_hour)} an hour"
    if price.jobs > 1:
        text = f"{price.jobs} jobs, each {text}"
    if price.max_cost_idr is None:
        return f"{text}, with no limit but the wallet"
    return f"{text}, at most {format_idr(price.max_cost_idr)}" + " in all" * (price.jobs > 1)


def describe_charge(job: models.Job) -> str:
    if job.gpus_per_node:
        text = _gpu_charge(job)
    else:
        rate = f"{format_idr(job.price_idr_per_hour)} an hour"
        seconds = f"{job.billed_seconds} second{'s' * (job.billed_seconds != 1)}"
        text = f"{seconds} with no GPU at {rate}: {format_idr(job.cost_idr)}"
    return f"{text}, less {format_idr(job.refunded_idr)} refunded" if job.refunded_idr else text


def _gpu_charge(job: models.Job) -> str:
    reserved = sum(attempt.gpu_seconds for attempt in job.attempts if attempt.reservation_id)
    text = (
        f"{job.gpu_seconds - reserved} GPU-seconds of {job.gpu_type} at "
        f"{format_idr(job.price_idr_per_gpu_hour)} a GPU-hour: {format_idr(job.cost_idr)}"
    )
    if reserved:
        inside = f"{reserved} GPU-seconds of {job.gpu_type} inside a reservation"
        text = f"{inside}: Rp0" if reserved == job.gpu_seconds else f"{inside}, and {text}"
    return text


def describe_progress(job: models.Job) -> str | None:
    if not job.progress:
        return None
    figures = {name: value for name, value in job.progress.items() if name != "summary"}
    if isinstance(figures.get("non_finite"), dict):
        figures |= figures.pop("non_finite")
    return json.dumps(figures)


def describe_delivery(job: models.Job) -> str | None:
    if job.delivery is None:
        return None
    files = f"{job.delivery.done_files:,} of {job.delivery.files:,} files"
    size = f"{format_bytes(job.delivery.done_bytes)} of {format_bytes(job.delivery.size_bytes)}"
    return f"{files}, {size}"


def duration(hours: float) -> str:
    if hours >= 72:
        return f"{hours / 24:,.1f} days"
    return f"{hours:.1f} h" if hours >= 1 else format_seconds(round(hours * 3600))


def comparison_of(job: models.Job) -> list[tuple[str, str]]:
    """A recipe job's predicted figures, above its actual ones."""
    both = {"Predicted": job.predicted, "Actual": job.actual}
    return [(name, _describe_figures(figures)) for name, figures in both.items() if figures]


def _describe_figures(figures: models.RunFigures) -> str:
    parts = [
        figures.tokens_per_s and f"{figures.tokens_per_s:,.0f} tokens/s",
        figures.memory_gib_per_gpu and f"{figures.memory_gib_per_gpu:,.2f} GiB on a GPU",
        figures.seconds and duration(figures.seconds / 3600),
        figures.cost_idr is not None and format_idr(figures.cost_idr),
    ]
    return ", ".join(str(part) for part in parts if part)


_UNPAID = {
    "no_page": "The gateway gave no payment page.",
    "denied": "The payment was denied.",
    "failed": "The payment failed.",
    "cancelled": "The payment was cancelled at the gateway.",
    "expired": "The time to pay ran out.",
    "other_amount": "Another amount was paid, and is credited as a top-up of its own.",
}


def idr(amount_idr: int | None) -> str | None:
    return None if amount_idr is None else format_idr(amount_idr)


def show_wallet(wallet: models.Wallet, as_json: bool) -> None:
    promo = f", of which {idr(wallet.promo_idr)} promotional" * bool(wallet.promo_idr)
    limit = f"{idr(wallet.credit_used_idr)} used of {idr(wallet.credit_limit_idr)}"
    spending = f"{idr(wallet.spending_idr_per_hour)} an hour"
    if (seconds := wallet.lasts_seconds) is not None:
        spending += f", with funds for {format_seconds(seconds - seconds % 60 or seconds)}"
    rows = {
        "Balance": f"{idr(wallet.balance_idr)}{promo}",
        "Credit": (wallet.credit_limit_idr or wallet.credit_used_idr) and limit,
        "Held": idr(wallet.held_idr),
        "Available": idr(wallet.available_idr),
        "Spending": wallet.spending_idr_per_hour and spending,
        "Suspended": wallet.suspension and wallet.suspension.message,
    }
    show_rows(wallet, as_json, ((name, text) for name, text in rows.items() if text))


def show_top_up(top_up: models.TopUp, as_json: bool) -> None:
    is_transfer = top_up.state == "pending" and top_up.method == "bank_transfer"
    account = top_up.bank_account or "the operator's account"
    rows = {
        "Top-up": f"{top_up.id}, {top_up.state}",
        "Reason": top_up.reason and _UNPAID.get(top_up.reason, top_up.reason),
        "Amount": idr(top_up.amount_idr),
        "PPN": top_up.ppn_idr and f"{idr(top_up.ppn_idr)}, on a DPP of {idr(top_up.dpp_idr)}",
        "Total": idr(top_up.total_idr),
        "Pay at": top_up.payment_url
        and f"{top_up.payment_url}  (until {local_time(top_up.expires_at)})",
        "Transfer": is_transfer
        and f"{idr(top_up.payable_idr)} to {account}, with the note {top_up.transfer_note}",
        "Reversed": top_up.reversed_idr and idr(top_up.reversed_idr),
        "Invoice": top_up.invoice_id,
    }
    show_rows(top_up, as_json, ((name, text) for name, text in rows.items() if text))


def show_top_ups(top_ups: Iterable[models.TopUp], as_json: bool) -> None:
    columns = "id note=transfer_note org_id created_at method amount_idr payable_idr state"
    show_list(top_ups, as_json, columns)


def show_documents(documents: Iterable[models.Document], as_json: bool) -> None:
    show_list(
        documents,
        as_json,
        "number kind issued_at buyer total_idr owed_idr due=due_on state slip",
        buyer=lambda document: document.buyer.name,
        owed_idr=lambda document: document.owed_idr or None,
        slip=lambda d: "awaited" if d.withholding_slip == "" else d.withholding_slip,
    )


def show_statement(statement: models.Statement, as_json: bool) -> None:
    rows = {
        "opening balance": statement.opening_balance_idr,
        **statement.by_kind_idr,
        "closing balance": statement.closing_balance_idr,
    }
    heading = statement.month, "final" if statement.is_final else "so far"
    amounts = [(name, idr(amount_idr)) for name, amount_idr in rows.items()]
    show_rows(statement, as_json, [heading, *amounts])


def show_prices(prices: Iterable[models.Price], as_json: bool) -> None:
    rates = "price/gpu-hour=price_idr_per_gpu_hour spot=spot_price_idr_per_gpu_hour"
    show_list(prices, as_json, f"id type=gpu_type region from=starts_at {rates} state")
