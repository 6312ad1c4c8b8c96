"""A job's metrics, step by step, over all of its attempts and nodes."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import select

from gardu import models as answers
from gardu.curves import LARGEST_STEP, MOST_METRICS, MOST_POINTS, Curve, Point, Value
from gardu.protocol.agent import CurvePoint
from gardu_server.core.platform import Tx
from gardu_server.jobs.models import Attempt, AttemptNode

_MOST_POINTS_OF_A_JOB = 4 * MOST_POINTS
_OF_OLDER_AGENTS = "loss", "tokens_per_s"  # What follows the step in each of their points.
Curves = dict[str, Curve]
_StoredCurves = dict[str, Any]


def take(node: AttemptNode, curves: Mapping[str, Curve]) -> None:
    node.metric_curves = _dumped(curves)
    node.metric_summaries = {
        name: stored | {"points": stored["points"][-1:]}
        for name, stored in node.metric_curves.items()
    }


def take_from_older_agent(node: AttemptNode, points: Sequence[CurvePoint]) -> None:
    """After a restart, it knows only the end."""
    if points:
        curves = _load(node.metric_curves, node.curve)
        _continue(curves, _named(points))
        take(node, {name: curve.thinned(2 * MOST_POINTS) for name, curve in curves.items()})


def of_jobs(
    tx: Tx, job_ids: Collection[str], *, with_points: bool, only: str | None = None
) -> dict[str, list[answers.Metric]]:
    """An attempt replaces the steps that it did again. Of its nodes, the lowest rank counts."""
    by_job: dict[str, Curves] = {job_id: {} for job_id in job_ids}
    for job_id, stored in _of_attempts(tx, job_ids, with_points=with_points):
        wanted = [name for name in stored if only in (None, name)]
        _continue(by_job[job_id], {name: Curve.model_validate(stored[name]) for name in wanted})
    return {
        job_id: [_metric(name, curves[name], with_points) for name in sorted(curves)]
        for job_id, curves in by_job.items()
    }


def last_values(tx: Tx, job_ids: Collection[str]) -> dict[str, dict[str, Value]]:
    """By job and by metric. It is light enough for a thousand jobs."""
    by_job: dict[str, dict[str, Value]] = {job_id: {} for job_id in job_ids}
    for job_id, stored in _of_attempts(tx, job_ids, with_points=False):
        by_job[job_id] |= {name: curve["points"][-1][1] for name, curve in stored.items()}
    return by_job


def _of_attempts(
    tx: Tx, job_ids: Collection[str], *, with_points: bool
) -> list[tuple[str, _StoredCurves]]:
    """Each attempt's job and curves, the earliest first."""
    column = AttemptNode.metric_curves if with_points else AttemptNode.metric_summaries
    query = select(Attempt.job_id, Attempt.number, column, AttemptNode.curve)
    query = query.join_from(AttemptNode, Attempt).where(Attempt.job_id.in_(job_ids))
    query = query.order_by(Attempt.number, AttemptNode.node_rank)
    by_attempt: dict[tuple[str, int], _StoredCurves] = defaultdict(dict)
    for job_id, number, stored, of_older_server in tx.execute(query):
        curves = by_attempt[job_id, number]
        for name, curve in (stored or _dumped(_named(of_older_server))).items():
            if len(curves) < MOST_METRICS:
                curves.setdefault(name, curve)
    return [(job_id, curves) for (job_id, _), curves in by_attempt.items()]


def _dumped(curves: Mapping[str, Curve]) -> _StoredCurves:
    return {name: curve.model_dump() for name, curve in curves.items()}


def loss_and_speed(metrics: Sequence[answers.Metric]) -> list[answers.CurvePoint]:
    values = {metric.name: {p.step: p.value for p in metric.points} for metric in metrics}
    losses, rates = (values.get(name, {}) for name in _OF_OLDER_AGENTS)
    points = []
    for step in sorted(losses.keys() | rates.keys()):
        loss, rate = losses.get(step), rates.get(step)
        point = answers.CurvePoint(
            step=step,
            loss=None if isinstance(loss, str) else loss,
            non_finite_loss=loss if isinstance(loss, str) else None,
            tokens_per_s=None if isinstance(rate, str) else rate,
        )
        points.append(point)
    return points


def _load(stored: Mapping[str, Any] | None, of_older_server: Sequence[CurvePoint]) -> Curves:
    if stored is None:
        return _named(of_older_server)
    return {name: Curve.model_validate(curve) for name, curve in stored.items()}


def _named(points: Sequence[CurvePoint]) -> Curves:
    curves: Curves = defaultdict(Curve)
    for step, *values in points:
        for name, value in zip(_OF_OLDER_AGENTS, values, strict=True):
            if value is not None and abs(step) < LARGEST_STEP:
                curves[name].add(step, float(value))
    return dict(curves)


def _continue(curves: Curves, later: Curves) -> None:
    """Of too many names, those that were last reported longest ago are dropped."""
    for name, curve in later.items():
        earlier = curves.pop(name, None)
        if earlier:
            earlier.continue_with(curve)
        curves[name] = earlier or curve
    for name in list(curves)[:-MOST_METRICS]:
        del curves[name]


def _metric(name: str, curve: Curve, with_points: bool) -> answers.Metric:
    points = curve.thinned(_MOST_POINTS_OF_A_JOB).points if with_points else []
    return answers.Metric(
        name=name,
        last=_point(curve.points[-1]),
        least=_point(curve.least) if curve.least else None,
        greatest=_point(curve.greatest) if curve.greatest else None,
        points=list(map(_point, points)),
    )


def _point(point: Point) -> answers.MetricPoint:
    return answers.MetricPoint(step=point[0], value=point[1])
