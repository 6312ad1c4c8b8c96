"""Jobs as the API shows them."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from sqlalchemy import case, select

from gardu import models as answers
from gardu.protocol.agent import CPU_TYPE, Milestones
from gardu_server.billing.metering import meters
from gardu_server.billing.metering.reconciliation import AttemptFacts
from gardu_server.core.platform import Tx
from gardu_server.core.translation import current_language
from gardu_server.fleet.telemetry import advice
from gardu_server.fleet.telemetry import service as telemetry
from gardu_server.jobs import goodput
from gardu_server.jobs.models import Attempt, Job
from gardu_server.jobs.outcomes import Blame
from gardu_server.jobs.planner import recipe_jobs
from gardu_server.jobs.scheduling import queue


def describe(tx: Tx, jobs: Sequence[Job]) -> list[answers.Job]:
    attempts, readings = defaultdict(list), {}
    if placed_ids := [job.id for job in jobs if job.attempt_count]:
        readings = meters.readings(tx, placed_ids)
        query = select(Attempt).where(Attempt.job_id.in_(placed_ids)).order_by(Attempt.number)
        for attempt in tx.scalars(query).unique():
            attempts[attempt.job_id].append(attempt)
    places = queue.places_of(tx, jobs)
    tallies = telemetry.tallies(tx, [a.id for of in attempts.values() for a in of if a.started_at])
    return [_job(job, attempts[job.id], readings, places.get(job.id), tallies) for job in jobs]


def attempt_facts(tx: Tx) -> dict[str, AttemptFacts]:
    query = select(
        Attempt.id,
        Job.nodes * Job.gpus_per_node,
        case((Attempt.reservation_id.is_(None), Job.price_idr_per_gpu_hour), else_=0),
        Attempt.started_at,
        Attempt.ended_at,
        Attempt.closed_at,
    ).join(Attempt.job)
    return {
        attempt_id: AttemptFacts(
            gpus, price, end - start if start and end else timedelta(), bool(closed)
        )
        for attempt_id, gpus, price, start, end, closed in tx.execute(query)
    }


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
            is_gang=job.spec["kind"] == "training",
            has_gpus=job.gpu_type != CPU_TYPE,
        )
        for run in runs
        if run.id in tallies
    ]
    joules = [t.energy_joules for run in measured for t in run.tallies.values() if t.energy_joules]
    status = {
        "id": job.id,
        "state": job.state,
        "reason": _reason(job),
        "queue": place,
        "sweep_id": job.sweep_id,
        "endpoint_id": job.endpoint_id,
        "exit_code": job.exit_code,
        "progress": _latest_progress(attempts),
        "price_idr_per_gpu_hour": job.price_idr_per_gpu_hour,
        "gpu_seconds": sum(run.gpu_seconds for run in runs),
        "cost_idr": sum(run.cost_idr for run in runs),
        "refunded_idr": sum(run.refunded_idr for run in runs),
        "goodput": goodput.total([_split(attempt, readings[attempt.id]) for attempt in attempts]),
        "energy_kwh": sum(joules) / telemetry.JOULES_PER_KWH if joules else None,
        "advice": advice.advise(measured, current_language.get()),
        "attempts": runs,
        "member_id": job.member_id,
        "created_at": job.created_at,
        "finished_at": job.finished_at,
    }
    view = answers.Job.model_validate(job.spec | status)
    view.predicted, view.actual = recipe_jobs.figures_of(view)
    return view


def _attempt(attempt: Attempt, reading: meters.Reading) -> answers.Attempt:
    return answers.Attempt(
        id=attempt.id,
        number=attempt.number,
        nodes=[node.node_name for node in attempt.nodes],
        started_at=attempt.started_at,
        ended_at=attempt.ended_at,
        reason=_reason(attempt),
        reservation_id=attempt.reservation_id,
        gpu_seconds=reading.gpu_seconds,
        price_idr_per_gpu_hour=attempt.price_idr_per_gpu_hour,
        cost_idr=reading.cost_idr,
        refunded_idr=reading.refunded_idr,
    )


def _split(attempt: Attempt, reading: meters.Reading) -> goodput.Split:
    seen, billed_ms = attempt.milestones, reading.seconds * 1000
    if attempt.job.service:  # Its work is delivered as it is done.
        serving_ms = attempt.nodes[0].serving_ms
        first_ms = billed_ms if serving_ms is None else serving_ms
        seen = Milestones(first_step_ms=first_ms, snapshot_ms=billed_ms)
    return goodput.split(
        billed_ms,
        seen,
        was_cut_short=attempt.closed_at is not None and attempt.blame not in (None, Blame.NOBODY),
        refunded_ms=reading.refunded_seconds * 1000,
    )


def _reason(row: Job | Attempt) -> answers.Reason | None:
    if row.reason_code is None:
        return None
    return answers.Reason(code=row.reason_code, message=row.reason_message or "")


def _latest_progress(attempts: list[Attempt]) -> dict[str, Any] | None:
    for attempt in reversed(attempts):
        if lines := [node.progress for node in attempt.nodes if node.progress]:
            return max(lines, key=lambda line: line["step"])
    return None
