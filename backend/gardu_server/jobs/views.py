"""Jobs and quotas as the API shows them, and the figures that monitoring reads."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import case, func, select

from gardu import models as answers
from gardu.protocol.agent import CPU_TYPE
from gardu_server.billing import quotas
from gardu_server.billing.metering import meters, usage
from gardu_server.billing.reconciliation import AttemptFacts
from gardu_server.core.platform import Tx
from gardu_server.core.translation import current_language, translate
from gardu_server.fleet.telemetry import advice
from gardu_server.fleet.telemetry import service as telemetry
from gardu_server.jobs import states
from gardu_server.jobs.models import Attempt, Job, JobEvent
from gardu_server.jobs.outcomes import Blame
from gardu_server.jobs.scheduling import queue
from gardu_server.storage.volumes import billing

_SHOWN_COLUMNS = ["id", "state", "member_id", "sweep_id", "endpoint_id", "exit_code"]
_SHOWN_COLUMNS += ["price_idr_per_gpu_hour", "created_at", "finished_at", "schedule_id"]


def describe(tx: Tx, jobs: Sequence[Job]) -> list[answers.Job]:
    attempts, readings, started_ids = defaultdict(list), {}, []
    if placed_ids := [job.id for job in jobs if job.attempt_count]:
        readings = meters.readings(tx, placed_ids)
        query = select(Attempt).where(Attempt.job_id.in_(placed_ids)).order_by(Attempt.number)
        for attempt in tx.scalars(query).unique():
            attempts[attempt.job_id].append(attempt)
            if attempt.started_at:
                started_ids.append(attempt.id)
    places = queue.places_of(tx, jobs)
    tallies = telemetry.tallies(tx, started_ids)
    return [_job(job, attempts[job.id], readings, places.get(job.id), tallies) for job in jobs]


def describe_event(event: JobEvent) -> answers.JobEvent:
    reason = answers.Reason(code=event.code, message=translate(event.message))
    return answers.JobEvent.model_validate({"at": event.at, "state": event.state, "reason": reason})


def quota(tx: Tx, org_id: str) -> answers.Quota:
    """An organisation's limits beside its use of them."""
    limits = quotas.shares_of(tx, org_id)
    in_use = meters.gpus_by_share(tx, org_id) if limits else Counter()
    shares = [
        answers.QuotaShare(kind=kind, name=name, max_gpus=most, gpus_in_use=in_use[kind, name])
        for (kind, name), most in limits.items()
    ]
    return answers.Quota(
        shares=shares,
        **asdict(quotas.limits_of(tx, org_id)),
        gpus_in_use=meters.gpus_in_use(tx, org_id),
        default_max_cpus=tx.settings.default_max_cpus,
        cpus_in_use=meters.millicpus_in_use(tx, org_id) / 1000,
        queued_jobs=queue.length(tx, org_id),
        gpu_hours_this_month=usage.gpu_seconds_this_month(tx, org_id) / 3600,
        storage_gb=billing.usage(tx, org_id).stored_bytes / billing.GB,
    )


def unfinished_by_state(tx: Tx) -> dict[str, int]:
    counts = dict.fromkeys(filter(None, states.NEXT_STATES), 0)
    query = select(Job.state, func.count()).where(Job.state.in_(counts)).group_by(Job.state)
    return counts | dict(tx.execute(query).all())


def longest_wait_since(tx: Tx) -> datetime | None:
    return tx.scalar(select(func.min(Job.waiting_since)).filter_by(state="queued"))


def attempt_facts(tx: Tx) -> dict[str, AttemptFacts]:
    """Of every attempt, to check the meters against."""
    price_idr = case((Attempt.reservation_id.is_(None), Job.price_idr_per_gpu_hour), else_=0)
    times = Attempt.started_at, Attempt.ended_at, func.coalesce(Attempt.freed_at, Attempt.closed_at)
    query = select(
        Attempt.id, Job.nodes * Job.gpus_per_node, price_idr, Job.cpu_idr_per_hour, *times
    ).join(Attempt.job)
    found = {}
    for attempt_id, gpus, price, cpu_idr, started_at, ended_at, billed_at in tx.execute(query):
        length = ended_at - started_at if started_at and ended_at else timedelta()
        found[attempt_id] = AttemptFacts(gpus, price, length, bool(billed_at), cpu_idr)
    return found


def _job(
    job: Job,
    attempts: list[Attempt],
    readings: dict[str, meters.Reading],
    place: answers.QueuePlace | None,
    tallies: dict[str, dict[tuple[int, int], advice.Tally]],
) -> answers.Job:
    runs = [_attempt(attempt, readings[attempt.id]) for attempt in attempts]
    measured = [
        advice.Run(
            {(run.nodes[rank], device): tally for (rank, device), tally in tallies[run.id].items()},
            run.cost_idr - run.refunded_idr,
            is_gang=job.workload.runs_in_lockstep,
            has_gpus=job.gpu_type != CPU_TYPE,
        )
        for run in runs
        if run.id in tallies
    ]
    joules = [t.energy_joules for run in measured for t in run.tallies.values() if t.energy_joules]
    status = {name: getattr(job, name) for name in _SHOWN_COLUMNS} | {
        "reason": describe_reason(job),
        "queue": place,
        "progress": _latest_progress(attempts),
        "delivery": _delivery(attempts[-1]) if attempts else None,
        "gpu_seconds": sum(run.gpu_seconds for run in runs),
        "billed_seconds": sum(run.billed_seconds for run in runs),
        "price_idr_per_hour": job.terms.idr_per_hour,
        "cost_idr": sum(run.cost_idr for run in runs),
        "refunded_idr": sum(run.refunded_idr for run in runs),
        "goodput": _goodput(attempts, readings),
        "energy_kwh": sum(joules) / telemetry.JOULES_PER_KWH if joules else None,
        "advice": advice.advise(measured, current_language.get()),
        "attempts": runs,
    }
    view = answers.Job.model_validate(job.stored_spec | status)
    view.predicted, view.actual = job.workload.figures(view)
    return view


def _attempt(attempt: Attempt, reading: meters.Reading) -> answers.Attempt:
    return answers.Attempt(
        id=attempt.id,
        number=attempt.number,
        nodes=[node.node_name for node in attempt.nodes],
        started_at=attempt.started_at,
        ended_at=attempt.ended_at,
        reason=describe_reason(attempt),
        reservation_id=attempt.reservation_id,
        gpu_seconds=reading.gpu_seconds,
        price_idr_per_gpu_hour=attempt.price_idr_per_gpu_hour,
        billed_seconds=reading.seconds,
        price_idr_per_hour=0 if attempt.reservation_id else attempt.job.terms.idr_per_hour,
        cost_idr=reading.cost_idr,
        refunded_idr=reading.refunded_idr,
        outbound_bytes=attempt.outbound_bytes,
    )


def _goodput(attempts: list[Attempt], readings: dict[str, meters.Reading]) -> answers.Goodput:
    """Start-up lasts until the first step. A failure loses everything after the last snapshot."""
    totals_ms = dict.fromkeys(answers.Goodput.model_fields, 0)
    for attempt in attempts:
        billed_ms = kept_ms = readings[attempt.id].seconds * 1000
        work = attempt.useful_work(billed_ms)
        starting_ms = min(work.first_step_ms or 0, billed_ms)
        if attempt.closed_at and attempt.blame not in (None, Blame.NOBODY):
            kept_ms = min(max(work.snapshot_ms or 0, starting_ms), billed_ms)
        checkpointing_ms = min(work.stalled_ms, kept_ms - starting_ms)
        totals_ms["starting_seconds"] += starting_ms
        totals_ms["checkpointing_seconds"] += checkpointing_ms
        totals_ms["computing_seconds"] += kept_ms - starting_ms - checkpointing_ms
        totals_ms["lost_seconds"] += billed_ms - kept_ms
        totals_ms["refunded_seconds"] += readings[attempt.id].refunded_seconds * 1000
    return answers.Goodput(**{name: ms / 1000 for name, ms in totals_ms.items()})


def _delivery(attempt: Attempt) -> answers.DeliveryProgress | None:
    by_node = [node.delivery for node in attempt.nodes if node.delivery]
    if attempt.closed_at or not (by_node and attempt.has_exited):
        return None
    names = answers.DeliveryProgress.model_fields
    return answers.DeliveryProgress(**{name: sum(one[name] for one in by_node) for name in names})


def describe_reason(row: Job | Attempt) -> answers.Reason | None:
    if row.reason_code is None:
        return None
    text = translate(row.reason_message) if row.reason_message else ""
    return answers.Reason(code=row.reason_code, message=text)


def _latest_progress(attempts: list[Attempt]) -> dict[str, Any] | None:
    for attempt in reversed(attempts):
        if lines := [node.progress for node in attempt.nodes if node.progress]:
            return max(lines, key=lambda line: line["step"])
    return None
