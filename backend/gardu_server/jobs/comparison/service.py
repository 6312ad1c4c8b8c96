"""Compares the jobs that a caller names, or a sweep's."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from sqlalchemy import select

from gardu import models as answers
from gardu_server.billing.metering import meters
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import Caller
from gardu_server.jobs import service, sweeps, views
from gardu_server.jobs.comparison import ranking, variables
from gardu_server.jobs.models import Attempt, Job
from gardu_server.jobs.reporting import curves

# A sweep may have a thousand trials, and its page is read every few seconds.
_MOST_CURVES, _MOST_WITH_ALL_METRICS = 25, 100


def of_jobs(
    tx: Tx, caller: Caller, job_ids: Sequence[str], metric: str | None, goal: answers.Goal | None
) -> answers.Comparison:
    jobs = [service.find(tx, caller, job_id) for job_id in dict.fromkeys(job_ids)]
    return _compare(tx, jobs, metric, goal)


def of_sweep(
    tx: Tx, caller: Caller, sweep_id: str, metric: str | None, goal: answers.Goal | None
) -> answers.Comparison:
    query = select(Job).filter_by(sweep_id=sweeps.find(tx, caller, sweep_id).id).order_by(Job.id)
    return _compare(tx, tx.scalars(query).all(), metric, goal)


def _compare(
    tx: Tx, jobs: Sequence[Job], metric: str | None, goal: answers.Goal | None
) -> answers.Comparison:
    last = curves.last_values(tx, [job.id for job in jobs])
    trials = [ranking.Trial(job.id, job.state == "failed", last[job.id]) for job in jobs]
    ranked = ranking.rank(trials, metric, goal)
    in_order = list(dict.fromkeys([*ranked.job_ids, *last]))
    best, others = in_order[:_MOST_WITH_ALL_METRICS], in_order[_MOST_WITH_ALL_METRICS:]
    metrics = curves.of_jobs(tx, best, with_points=False)
    metrics |= curves.of_jobs(tx, others, with_points=False, only=ranked.metric)
    by_id = {job.id: job for job in _describe(tx, jobs, metrics)}
    drawn = curves.of_jobs(tx, in_order[:_MOST_CURVES], with_points=True, only=ranked.metric)
    for job_id, found in drawn.items():
        by_id[job_id].curve = found[0].points if found else []
    return answers.Comparison(
        metric=ranked.metric,
        goal=ranked.goal,
        best_job_id=ranked.job_ids[0] if ranked.goal and ranked.job_ids else None,
        metric_names=sorted({name for values in last.values() for name in values}),
        jobs=[by_id[job_id] for job_id in in_order],
    )


def _describe(
    tx: Tx, jobs: Sequence[Job], metrics: Mapping[str, list[answers.Metric]]
) -> list[answers.ComparedJob]:
    job_ids = [job.id for job in jobs]
    by_attempt, readings = meters.readings(tx, job_ids), defaultdict(list)
    query = select(Attempt.id, Attempt.job_id).where(Attempt.job_id.in_(job_ids))
    for attempt_id, job_id in tx.execute(query):
        if attempt_id in by_attempt:
            readings[job_id].append(by_attempt[attempt_id])
    differing = variables.differing([job.stored_spec for job in jobs])
    return [
        answers.ComparedJob.model_validate(
            {
                "id": job.id,
                "name": job.stored_spec["name"],
                "state": job.state,
                "reason": views.describe_reason(job),
                "seconds": sum(reading.seconds for reading in readings[job.id]),
                "cost_idr": sum(reading.cost_idr for reading in readings[job.id]),
                "refunded_idr": sum(reading.refunded_idr for reading in readings[job.id]),
                "variables": own,
                "metrics": metrics[job.id],
            }
        )
        for job, own in zip(jobs, differing, strict=True)
    ]
