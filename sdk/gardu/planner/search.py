"""The options of one request on one offer."""

import math
from collections.abc import Iterator
from itertools import islice

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.models import PlanOption
from gardu.planner import layouts, serving, training
from gardu.planner.hardware import CPU
from gardu.planner.layouts import Batch, Space
from gardu.planner.market import Offer
from gardu.planner.request import MAX_GPUS, PlanRequest
from gardu.planner.work import Sizes, Split, Work
from gardu.spec.recipes.layout import Layout
from gardu.spec.recipes.shapes import Shape

_LEAST_GAIN = 1.05


def counts(offer: Offer, most_gpus: int) -> list[int]:
    """Parts of a node, then 1, 2, 3, 4, 6, 8, 12 … nodes, and all that there may be."""
    per_node, stock = offer.cluster.gpus_per_node, offer.stock
    parts = [] if stock and stock.is_whole_nodes else [2**power for power in range(10)]
    nodes = [factor * 2**power for power in range(18) for factor in (1, 3)]
    nodes.append(most_gpus // per_node)
    parts += [most_gpus] if parts else []
    found = {*(n for n in parts if n < per_node), *(n * per_node for n in nodes)}
    return sorted(count for count in found if 0 < count <= most_gpus)


class TrainingSearch:
    def __init__(self, request: PlanRequest, shape: Shape) -> None:
        self._request = request
        work = Work(
            shape,
            request.sequence_tokens,
            request.engine,
            method=request.method,
            lora_rank=request.lora_rank,
            is_fp8=request.precision == "fp8",
            offload=request.offload,
        )
        batch = layouts.usual_batch(work, request.task)
        if request.global_batch:
            batch = Batch(request.global_batch, is_exact=True)
        is_recipe = request.task == "finetune" and request.engine in ("torch", "deepspeed")
        self.space = Space(work, batch, splits_model=not is_recipe)

    def judged(self, layout: Layout, offer: Offer) -> PlanOption:
        split = layouts.given(self.space, layout, self._request.gpus)
        _require_countable(split.gpus)
        return self._option(split, offer)

    def fitting(self, gpus: int, offer: Offer, limit: int) -> list[PlanOption]:
        """Fastest first. A tight fit is offered only where there is no other."""
        cluster, space = offer.cluster_of(gpus), self._space_for(gpus, offer)
        found = layouts.fastest(space, gpus, cluster)
        found = found or layouts.fastest(space, gpus, cluster, headroom=1)
        return [self._option(split, offer) for split in found[:limit]]

    def leanest(self, gpus: int, offer: Offer) -> PlanOption | None:
        split = layouts.leanest(self._space_for(gpus, offer), gpus, offer.cluster_of(gpus))
        return self._option(split, offer) if split else None

    def sweep(self, offer: Offer, most_gpus: int) -> Iterator[PlanOption]:
        """The best layout of each count, for as long as more GPUs still make it faster."""
        best_rate, best_gpus, space = 0.0, math.inf, self.space
        for gpus in counts(offer, most_gpus):
            if gpus > 4 * best_gpus:
                return
            space = space if best_rate else self._space_for(gpus, offer)
            for split in layouts.fastest(space, gpus, offer.cluster_of(gpus))[:1]:
                option = self._option(split, offer)
                if option.tokens_per_s > best_rate * _LEAST_GAIN:
                    best_rate, best_gpus = option.tokens_per_s, gpus
                    yield option
        if not best_rate:
            tight = (o for gpus in counts(offer, most_gpus) for o in self.fitting(gpus, offer, 1))
            yield from islice(tight, 1)

    def _space_for(self, gpus: int, offer: Offer) -> Space:
        """A batch that nobody chose grows until it has work for all the GPUs."""
        space, cluster = self.space, offer.cluster_of(gpus)
        if space.batch.is_exact:
            return space
        grids = list(layouts.grids(space, gpus, cluster))
        # Beyond a few stages, a pipeline is no way to use up GPUs on a model that does not need it.
        most_pp = max(1, 16 * space.work.parameters / (cluster.gpu.usable_gib * 2**30))
        grids = [grid for grid in grids if grid.pp <= most_pp]
        while not any(next(layouts.batchings(space, grid), None) for grid in grids):
            space = space._replace(batch=Batch(2 * space.batch.sequences, is_exact=False))
        return space

    def _option(self, split: Split, offer: Offer) -> PlanOption:
        request = self._request
        return training.option(
            self.space.work, split, offer, request.tokens, request.gpu_mtbf_hours
        )


class ServingSearch:
    def __init__(self, request: PlanRequest, shape: Shape) -> None:
        self._request, context = request, request.sequence_tokens
        output = request.output_tokens or min(math.ceil(context / 4), 1024)
        self.traffic = serving.Traffic(
            Sizes(shape), request.precision, context, output, request.concurrency
        )

    def judged(self, layout: Layout, offer: Offer) -> PlanOption:
        for name in layout.model_fields_set - {"dp", "tp", "pp"}:
            raise FieldError(f"layout.{name}", Message("planner.only_for_training"))
        space = Space(Work(self.traffic.sizes.shape, 1), Batch(1, is_exact=False), True)
        split = layouts.given(space, layout, self._request.gpus)
        _require_countable(split.gpus)
        if split.dp < split.gpus and offer.cluster.gpu.name == CPU:
            raise FieldError("layout", Message("planner.split_needs_gpus"))
        return serving.option(self.traffic, serving.Replicas(*split[:3]), offer)

    def fitting(self, gpus: int, offer: Offer, limit: int) -> list[PlanOption]:
        found = [option for option in self._all(gpus, offer) if option.fits]
        return sorted(found, key=lambda option: -option.tokens_per_s)[:limit]

    def leanest(self, gpus: int, offer: Offer) -> PlanOption | None:
        return min(self._all(gpus, offer), key=lambda o: o.memory_gib_per_gpu, default=None)

    def sweep(self, offer: Offer, most_gpus: int) -> Iterator[PlanOption]:
        """The fewest GPUs that hold it, and the counts up to four times as many."""
        fewest = math.inf
        for gpus in counts(offer, most_gpus):
            if gpus > 4 * fewest:
                return
            for option in self.fitting(gpus, offer, 1):
                fewest = min(fewest, gpus)
                yield option

    def _all(self, gpus: int, offer: Offer) -> Iterator[PlanOption]:
        for split in serving.splits(self.traffic, gpus, offer.per_node(gpus)):
            if split.dp == gpus or offer.cluster.gpu.name != CPU:  # Its engine splits nothing.
                yield serving.option(self.traffic, split, offer)


Search = TrainingSearch | ServingSearch


def _require_countable(gpus: int) -> None:
    if gpus > MAX_GPUS:
        raise FieldError("layout", Message("planner.too_many_gpus", gpus=gpus, most=MAX_GPUS))
