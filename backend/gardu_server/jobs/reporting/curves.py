"""A job's loss and speed, step by step."""

from collections.abc import Sequence

from sqlalchemy import select

from gardu import models as answers
from gardu.protocol.agent import MAX_CURVE_POINTS, CurvePoint
from gardu_server.core.platform import Tx
from gardu_server.jobs.models import Attempt, AttemptNode

_MOST_POINTS = 4 * MAX_CURVE_POINTS


def take(node: AttemptNode, curve: Sequence[CurvePoint]) -> None:
    if not curve:
        return
    # A restarted agent knows only the end.
    earlier = [point for point in node.curve if point[0] < curve[0][0]]
    node.curve = [*_thinned(earlier, MAX_CURVE_POINTS), *map(list, curve)]


def of_job(tx: Tx, job_id: str) -> list[answers.CurvePoint]:
    """An attempt replaces the steps that it did again. Of its nodes, the lowest rank counts."""
    query = select(Attempt.number, AttemptNode.curve).join_from(AttemptNode, Attempt)
    query = query.where(Attempt.job_id == job_id)
    rows = tx.execute(query.order_by(Attempt.number, AttemptNode.node_rank.desc()))
    by_attempt = {number: curve for number, curve in rows if curve}
    points: list[CurvePoint] = []
    for curve in by_attempt.values():
        points = [point for point in points if point[0] < curve[0][0]] + curve
    return [_answer(*point) for point in _thinned(points, _MOST_POINTS)]


def _thinned(points: list[CurvePoint], most: int) -> list[CurvePoint]:
    """Evenly, and with the last point, the last loss and the first that is not finite."""
    with_loss = [at for at, point in enumerate(points) if point[1] is not None]
    non_finite = [at for at in with_loss if isinstance(points[at][1], str)]
    always = {len(points) - 1, *with_loss[-1:], *non_finite[:1]}
    stride = 1 + len(points) // most
    return [point for at, point in enumerate(points) if at % stride == 0 or at in always]


def _answer(step: float, loss: float | str | None, rate: float | None) -> answers.CurvePoint:
    losses = {"loss": None, "non_finite_loss": loss} if isinstance(loss, str) else {"loss": loss}
    return answers.CurvePoint.model_validate({"step": step, "tokens_per_s": rate} | losses)
