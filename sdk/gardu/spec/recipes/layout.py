"""How a model and its batch are split over a job's GPUs."""

from typing import Annotated, Self

from pydantic import Field

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.spec.fields import Count, Input, PositiveCount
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
        if self.dp is None and gpus % (self.tp * self.pp):
            product = f"{self.tp} × {self.pp} = {self.tp * self.pp}"
            raise FieldError("layout", Message("recipes.uneven_split", product=product, gpus=gpus))
        dp = self.dp or gpus // (self.tp * self.pp)
        if self.tp * self.pp * dp != gpus:
            product = f"{self.tp} × {self.pp} × {dp} = {self.tp * self.pp * dp}"
            raise FieldError("layout", Message("recipes.wrong_split", product=product, gpus=gpus))
        return dp

    def _require_split(self, shape: Shape) -> None:
        sizes = {"heads": shape.heads, "kv_heads": shape.kv_head_count}
        for name, size in (sizes | {"ffn": shape.ffn, "vocab": shape.vocab}).items():
            if size % self.tp:
                problem = Message("recipes.tp_must_divide", tp=self.tp, name=name, size=size)
                raise FieldError("layout.tp", problem)
        if self.pp > shape.layers:
            problem = Message("recipes.too_many_stages", pp=self.pp, layers=shape.layers)
            raise FieldError("layout.pp", problem)

    def _stage(self, dp: int, shape: Shape) -> int:
        if self.dp_shard and dp % self.dp_shard:
            problem = Message("recipes.shards_must_divide", dp_shard=self.dp_shard, dp=dp)
            raise FieldError("layout.dp_shard", problem)
        if self.zero_stage == 0 and (self.dp_shard or 1) > 1:
            raise FieldError("layout.dp_shard", Message("recipes.shards_need_stage"))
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
            problem = Message(
                "recipes.batch_overdetermined",
                global_batch=global_batch,
                names=names,
                product=product,
            )
            raise FieldError("global_batch", problem)
        if global_batch % product:
            problem = Message(
                "recipes.batch_not_a_multiple",
                global_batch=global_batch,
                names=names,
                product=product,
            )
            raise FieldError("global_batch", problem)
        share = global_batch // dp
        if self.grad_accum:
            micro_batch = share // self.grad_accum
        else:
            most = max(1, min(_MICRO_BATCH_TOKENS // seq_len, share // self.pp))
            micro_batch = self.micro_batch or next(n for n in range(most, 0, -1) if share % n == 0)
        if (grad_accum := share // micro_batch) < self.pp:
            problem = Message("recipes.too_few_micro_batches", pp=self.pp, grad_accum=grad_accum)
            raise FieldError("layout.grad_accum", problem)
        return micro_batch, grad_accum
