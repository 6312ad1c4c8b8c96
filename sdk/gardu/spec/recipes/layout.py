"""How a model and its batch are split over a job's GPUs."""

from typing import Annotated, Self

from pydantic import Field

from gardu.spec.fields import Count, Input, field_error
from gardu.spec.recipes.base import PositiveCount
from gardu.spec.recipes.shapes import Shape

_MICRO_BATCH_TOKENS = 4096
_LARGEST_UNSHARDED_PARAMETERS = 10**9  # With Adam, 16 GB on each GPU.


class Layout(Input):
    """tp × pp × dp is the job's GPUs, and dp × micro_batch × grad_accum is its global batch."""

    dp: PositiveCount | None = Field(
        None, description="Data-parallel ranks. By default, the GPUs that tp and pp leave."
    )
    tp: PositiveCount = Field(1, description="Tensor-parallel ranks, which split each layer.")
    pp: PositiveCount = Field(1, description="Pipeline stages, on the 1F1B schedule.")
    zero_stage: Annotated[Count, Field(le=3)] | None = Field(
        None,
        description="What dp shards: 0 nothing (DDP), 1 the optimizer, 2 the gradients too, "
        "3 the weights too (FSDP2). By default 0 up to a billion parameters; above, 3, "
        "or 1 in a pipeline.",
    )
    dp_shard: PositiveCount | None = Field(
        None,
        description="Hybrid sharding: shard over this many of the dp ranks, and replicate "
        "over the rest. By default, all of them.",
    )
    micro_batch: PositiveCount | None = Field(
        None, description="Sequences in one forward pass. By default, up to 4,096 tokens' worth."
    )
    grad_accum: PositiveCount | None = Field(
        None, description="Micro-batches in a step. By default, what the global batch needs."
    )
    activation_checkpointing: bool = Field(
        False, description="Recompute each block in the backward pass, to save memory."
    )

    def fitted(self, gpus: int, shape: Shape, global_batch: int, seq_len: int) -> Self:
        dp = self._dp_on(gpus)
        self._require_split(shape)
        micro_batch, grad_accum = self._batches(dp, global_batch, seq_len)
        filled = {"dp": dp, "micro_batch": micro_batch, "grad_accum": grad_accum}
        return self.model_copy(update=filled | {"zero_stage": self._stage(dp, shape)})

    def _dp_on(self, gpus: int) -> int:
        has = f"the job has {gpus} (nodes × gpus_per_node)"
        if self.dp is None and gpus % (self.tp * self.pp):
            split = f"tp × pp is {self.tp} × {self.pp} = {self.tp * self.pp}"
            raise field_error("layout", f"{split}, which must divide the GPUs, but {has}")
        dp = self.dp or gpus // (self.tp * self.pp)
        if (needed := self.tp * self.pp * dp) != gpus:
            split = f"tp × pp × dp is {self.tp} × {self.pp} × {dp} = {needed} GPUs"
            raise field_error("layout", f"{split}, but {has}")
        return dp

    def _require_split(self, shape: Shape) -> None:
        sizes = {"heads": shape.heads, "kv_heads": shape.kv_head_count}
        for name, size in (sizes | {"ffn": shape.ffn, "vocab": shape.vocab}).items():
            if size % self.tp:
                problem = f"{self.tp} must divide the model's {name}, which is {size}"
                raise field_error("layout.tp", problem)
        if self.pp > shape.layers:
            problem = f"{self.pp} stages are more than the model's {shape.layers} layers"
            raise field_error("layout.pp", problem)

    def _stage(self, dp: int, shape: Shape) -> int:
        if self.dp_shard and dp % self.dp_shard:
            raise field_error("layout.dp_shard", f"{self.dp_shard} must divide dp, which is {dp}")
        if self.zero_stage == 0 and (self.dp_shard or 1) > 1:
            raise field_error(
                "layout.dp_shard", "needs a zero_stage of 1, 2 or 3; 0 shards nothing"
            )
        return self.usual_stage(shape) if self.zero_stage is None else self.zero_stage

    def usual_stage(self, shape: Shape) -> int:
        if shape.parameters <= _LARGEST_UNSHARDED_PARAMETERS and (self.dp_shard or 1) == 1:
            return 0
        return 1 if self.pp > 1 else 3

    def _batches(self, dp: int, global_batch: int, seq_len: int) -> tuple[int, int]:
        given = {"dp": dp, "micro_batch": self.micro_batch, "grad_accum": self.grad_accum}
        names = " × ".join(name for name, value in given.items() if value)
        product = dp * (self.micro_batch or 1) * (self.grad_accum or 1)
        if self.micro_batch and self.grad_accum and product != global_batch:
            problem = f"is {global_batch}, but {names} is {product}"
            raise field_error("global_batch", f"{problem}; set it to that, or leave out grad_accum")
        if global_batch % product:
            problem = f"{global_batch} must be a multiple of {names}, which is {product}"
            raise field_error("global_batch", problem)
        share = global_batch // dp
        if self.grad_accum:
            micro_batch = share // self.grad_accum
        else:
            most = max(1, min(_MICRO_BATCH_TOKENS // seq_len, share // self.pp))
            micro_batch = self.micro_batch or next(n for n in range(most, 0, -1) if share % n == 0)
        if (grad_accum := share // micro_batch) < self.pp:
            problem = f"{self.pp} stages need at least {self.pp} micro-batches, not {grad_accum}"
            advice = "lower micro_batch or raise global_batch"
            raise field_error("layout.grad_accum", f"{problem}; {advice}")
        return micro_batch, grad_accum
