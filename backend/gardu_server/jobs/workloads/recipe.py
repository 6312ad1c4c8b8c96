"""A built-in recipe. The planner checks it at admission, and predicts how it will run."""

from contextlib import suppress
from typing import cast

from pydantic import BaseModel, Field

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.models import Job, RunFigures
from gardu.planner import hardware, recipe_runs
from gardu.planner.market import Market, Offer, offer_of
from gardu.protocol.agent import CPU_TYPE
from gardu.spec.job import JobSpec
from gardu.spec.job_folder import JobFolder
from gardu.spec.recipes import catalogue, result_size
from gardu.spec.recipes.base import Place, Recipe
from gardu.spec.recipes.shapes import Shape
from gardu_server.billing import quotas
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Tx
from gardu_server.fleet import capacity
from gardu_server.jobs.workloads.base import Program, Workload


class _Summary(BaseModel, allow_inf_nan=False):
    """What a recipe reports with its last step. A job may write anything there."""

    tokens_per_s: float
    memory_gib_per_gpu: float | None = None
    shape: Shape | None = None
    row_tokens: int = Field(1, ge=1, le=2**24)


class RecipeRun(Workload):
    @classmethod
    def matches(cls, spec: JobSpec) -> bool:
        return spec.recipe is not None

    @property
    def recipe(self) -> Recipe:
        return cast(Recipe, self.spec.recipe)

    def filled(self, tx: Tx, org_id: str) -> JobSpec:
        spec = self.spec
        try:
            recipe = self.recipe.fitted(spec.nodes, spec.gpus_per_node)
        except FieldError as error:
            raise Invalid(f"recipe.{error.field}", error.problem) from None
        if not spec.force:
            _require_enough_memory(tx, org_id, spec, recipe)
        result_bytes = recipe.result_bytes(has_gpus=spec.gpu_type != CPU_TYPE)
        if problem := result_size.excess(result_bytes, tx.settings.max_output_bytes):
            raise Invalid("recipe", problem, code="outputs_too_large")
        return spec.model_copy(update={"recipe": recipe})

    def input_places(self) -> dict[str, Place]:
        return {f"recipe.{option}": place for option, place in self.recipe.places().items()}

    def job_folders(self) -> list[JobFolder]:
        return [*super().job_folders(), *self.recipe.job_folders()]

    def program(self) -> Program:
        return Program(
            catalogue.run_command(self.recipe),
            self.spec.requirements,
            self.spec.outputs,
            recipe=self.recipe.model_dump_json(),
            prepare_command=catalogue.PREPARE_COMMAND,
            hub_model=self.recipe.hub_model(),
            reads_outputs=bool(self.recipe.job_folders()),
        )

    def figures(self, job: Job) -> tuple[RunFigures | None, RunFigures | None]:
        progress, summary, extent = job.progress or {}, None, None
        with suppress(KeyError, ValueError, TypeError, OverflowError):
            summary = _Summary.model_validate(progress["summary"])
            steps = int(progress["step"])
            if summary.shape and 0 < steps <= 10**9:
                extent = recipe_runs.Extent(summary.shape, summary.row_tokens, steps)
        return self._predicted(job, extent), _actual(job, summary)

    def _predicted(self, job: Job, extent: recipe_runs.Extent | None) -> RunFigures | None:
        if gpu := hardware.GPUS.get(job.gpu_type):
            cluster = hardware.usual_cluster(gpu, job.gpus_per_node)
            offer = Offer(cluster, job.price_idr_per_gpu_hour, None, Market())
            gpus = job.nodes * job.gpus_per_node
            with suppress(ValueError):  # A shape that the job has made up may suit no layout.
                return recipe_runs.predicted(self.recipe, gpus, offer, extent)
        return None


def _actual(job: Job, summary: _Summary | None) -> RunFigures | None:
    if not (job.finished_at and job.gpu_seconds):
        return None
    return RunFigures(
        tokens_per_s=summary.tokens_per_s if summary else None,
        memory_gib_per_gpu=summary.memory_gib_per_gpu if summary else None,
        seconds=job.gpu_seconds / job.nodes / job.gpus_per_node - job.goodput.refunded_seconds,
        cost_idr=job.cost_idr - job.refunded_idr,
    )


def _require_enough_memory(tx: Tx, org_id: str, spec: JobSpec, recipe: Recipe) -> None:
    if recipe_runs.known_shape(recipe) is None:
        return
    gpus = spec.nodes * spec.gpus_per_node
    gpu = capacity.largest_gpu(tx, str(spec.gpu_type), spec.gpus_per_node)
    if gpu is None or not (shortage := recipe_runs.shortage(recipe, gpus, gpu)):
        return
    market = Market(capacity.stocks(tx), quota_gpus=quotas.limits_of(tx, org_id).max_gpus)
    offer = Offer(hardware.usual_cluster(gpu, spec.gpus_per_node), None, None, Market())
    for stock in market.stocks or ():
        if stock.gpu.name == gpu.name and spec.region in (None, stock.region or spec.region):
            offer = offer_of(stock, market)
            break
    way_out = recipe_runs.way_out(recipe, gpus, offer)
    problem = Message("jobs.recipe_does_not_fit", shortage=shortage, way_out=way_out)
    raise Invalid("recipe", problem, code="does_not_fit")
