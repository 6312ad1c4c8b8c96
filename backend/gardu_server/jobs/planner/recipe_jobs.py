"""The planner's word on a recipe job: before it is admitted, and once it has run."""

from contextlib import suppress

from pydantic import BaseModel, Field

from gardu.models import Job, RunFigures
from gardu.planner import hardware, recipe_runs
from gardu.planner.market import Market, Offer, offer_of
from gardu.spec.job import JobSpec
from gardu.spec.recipes import catalogue
from gardu.spec.recipes.shapes import Shape
from gardu_server.billing.quotas import service as quotas
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Tx
from gardu_server.fleet import availability


class _Summary(BaseModel, allow_inf_nan=False):
    """What a recipe reports with its last step. A job may write anything there."""

    tokens_per_s: float
    memory_gib_per_gpu: float | None = None
    shape: Shape | None = None
    row_tokens: int = Field(1, ge=1, le=2**24)


def require_fit(tx: Tx, org_id: str, spec: JobSpec) -> None:
    """Takes a spec with everything filled in."""
    recipe, gpus = spec.recipe, spec.nodes * spec.gpus_per_node
    if spec.force or recipe is None or recipe_runs.known_shape(recipe) is None:
        return
    gpu = availability.largest_gpu(tx, str(spec.gpu_type), spec.gpus_per_node)
    if gpu is None or not (shortage := recipe_runs.shortage(recipe, gpus, gpu)):
        return
    market = Market(availability.known(tx), quota_gpus=quotas.limits_of(tx, org_id).max_gpus)
    offer = Offer(hardware.usual_cluster(gpu, spec.gpus_per_node), None, None, Market())
    for stock in market.stocks or ():
        if stock.gpu.name == gpu.name and spec.region in (None, stock.region or spec.region):
            offer = offer_of(stock, market)
            break
    way_out = f"{recipe_runs.way_out(recipe, gpus, offer)} To run it anyway, set force: true."
    raise Invalid("recipe", f"{shortage}. {way_out}", code="does_not_fit")


def figures_of(job: Job) -> tuple[RunFigures | None, RunFigures | None]:
    """The predicted and the actual."""
    if job.recipe is None or job.endpoint_id:
        return None, None
    progress, summary, extent = job.progress or {}, None, None
    with suppress(KeyError, ValueError, TypeError, OverflowError):
        summary = _Summary.model_validate(progress["summary"])
        if summary.shape and 0 < (steps := int(progress["step"])) <= 10**9:
            extent = recipe_runs.Extent(summary.shape, summary.row_tokens, steps)
    actual = None
    if job.finished_at and job.gpu_seconds:
        actual = RunFigures(
            tokens_per_s=summary.tokens_per_s if summary else None,
            memory_gib_per_gpu=summary.memory_gib_per_gpu if summary else None,
            seconds=job.gpu_seconds / job.nodes / job.gpus_per_node - job.goodput.refunded_seconds,
            cost_idr=job.cost_idr - job.refunded_idr,
        )
    return _predicted(job, extent), actual


def _predicted(job: Job, extent: recipe_runs.Extent | None) -> RunFigures | None:
    if (gpu := hardware.GPUS.get(job.gpu_type)) is None:
        return None
    cluster = hardware.usual_cluster(gpu, job.gpus_per_node)
    offer = Offer(cluster, job.price_idr_per_gpu_hour, None, Market())
    with suppress(ValueError):  # A shape that the job has made up may suit no layout.
        recipe = catalogue.read(job.recipe)
        return recipe_runs.predicted(recipe, job.nodes * job.gpus_per_node, offer, extent)
    return None
