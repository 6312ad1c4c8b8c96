from typing import Annotated

from fastapi import Query

from gardu.models import Comparison, Goal
from gardu.spec.fields import Name, Note
from gardu_server.http.routing import CurrentPlatform
from gardu_server.identity.auth import CurrentCaller, customer_router
from gardu_server.jobs.comparison import service

router = customer_router("jobs")

_Metric = Annotated[
    Note | None, Query(description="The metric to rank by. By default, a loss or a score.")
]
_Goal = Annotated[Goal | None, Query(description="By default, the metric's name decides.")]


@router.get("/comparison")
def compare_jobs(
    platform: CurrentPlatform,
    caller: CurrentCaller,
    job_id: Annotated[list[Name], Query(min_length=1, max_length=100, description="Repeatable.")],
    metric: _Metric = None,
    goal: _Goal = None,
) -> Comparison:
    """Jobs side by side, the best first."""
    with platform.read() as tx:
        return service.of_jobs(tx, caller, job_id, metric or None, goal)


@router.get("/sweeps/{sweep_id}/comparison")
def compare_sweep(
    sweep_id: str,
    platform: CurrentPlatform,
    caller: CurrentCaller,
    metric: _Metric = None,
    goal: _Goal = None,
) -> Comparison:
    """Its trials side by side, the best first."""
    with platform.read() as tx:
        return service.of_sweep(tx, caller, sweep_id, metric or None, goal)
