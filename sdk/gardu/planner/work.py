"""What is trained, by which engine, and how it is split."""

import math
from collections import Counter
from typing import NamedTuple

from gardu.planner.architecture import Architecture, stack_of
from gardu.spec.recipes.shapes import Shape

# NF4 with a twice-quantised scale for each 64 weights, and INT4 with one for each 128, are alike.
FOUR_BIT_BYTES = 4.127 / 8


class Engine(NamedTuple):
    """All keep BF16 weights to compute with, FP32 ones to update, and Adam's two moments."""

    zero_stages: tuple[int, ...]
    gradient_bytes: int
    sent_bytes: int  # Of a gradient, between GPUs.
    mlp_tensors: int  # That a gated MLP keeps; a fused SwiGLU keeps one fewer.
    logit_bytes: int  # A plain loss holds three FP32 copies. The recipes take it in pieces.
    splits_sequence: bool = False  # Under tp, the norms' tensors are split too.
    balances_stages: bool = False  # The output layer counts when blocks are dealt to stages.
    stage_chunks: int = 1  # Interleaving, which divides the bubble.
    # The fitted rate is that of a kernel that also works through what the causal mask hides.
    attention_speed: int = 1
    exposed_tp: float = 1  # The share of tp's traffic that does not hide behind a product.


ENGINES = {
    "torch": Engine((0, 1, 2, 3), 4, 4, 4, 5),
    "deepspeed": Engine((1, 2, 3), 2, 2, 4, 5),
    "megatron": Engine(
        (0, 1), 4, 4, 3, 6, splits_sequence=True, stage_chunks=4, exposed_tp=0.5, attention_speed=2
    ),
    "nanotron": Engine(
        (0, 1), 6, 4, 4, 12, splits_sequence=True, balances_stages=True, attention_speed=2
    ),
}


class Split(NamedTuple):
    """A layout with nothing left out. `dp_shard` is 1 at stage 0."""

    dp: int
    tp: int
    pp: int
    zero_stage: int
    dp_shard: int
    micro_batch: int
    grad_accum: int
    activation_checkpointing: bool

    @property
    def gpus(self) -> int:
        return self.dp * self.tp * self.pp

    @property
    def global_batch(self) -> int:
        return self.dp * self.micro_batch * self.grad_accum


class Sizes:
    """A shape's sums, worked out once, since a search asks for them thousands of times."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.parameters = shape, shape.parameters
        self.layers, self.hidden, self.vocab = shape.layers, shape.hidden, shape.vocab
        self.kv_heads = shape.kv_head_count
        self.query_width = shape.heads * shape.head_width
        self.kv_width = self.kv_heads * shape.head_width
        self.experts_used = shape.experts_per_token if shape.experts else 1
        self.embedding = shape.vocab * shape.hidden
        layer_embeddings = shape.layer_embeddings if isinstance(shape, Architecture) else 0
        self.first_embeddings = self.embedding + layer_embeddings  # Of a pipeline's first stage.
        self.embeddings = self.first_embeddings + self.embedding * (not shape.tied_embeddings)
        self.stack = stack_of(shape)
        self.layer_counts = Counter(self.stack)
        self.block = (self.parameters - self.embeddings) / shape.layers
        self.expert = sum(layer.expert_parameters for layer in self.stack) / shape.layers
        self.active_block = self.block - max(shape.experts - self.experts_used, 0) * self.expert
        self.active_parameters = round(shape.layers * self.active_block + self.embeddings)

    def attended_tokens(self, context_tokens: float) -> float:
        """By the average layer: one with a window sees fewer, and a recurrent one none."""
        counted = self.layer_counts.items()
        return sum(n * layer.attended_tokens(context_tokens) for layer, n in counted) / self.layers

    def own_kv_width(self, tp: int) -> float:
        """Ranks beyond the key-value heads hold copies of them."""
        return self.kv_width / min(tp, self.kv_heads)


class Work(Sizes):
    def __init__(
        self,
        shape: Shape,
        seq_len: int,
        engine: str = "torch",
        *,
        method: str = "full",
        lora_rank: int = 16,
        is_fp8: bool = False,
        offload: str = "none",
    ) -> None:
        super().__init__(shape)
        self.seq_len, self.engine_name, self.engine = seq_len, engine, ENGINES[engine]
        self.method, self.is_fp8, self.offload = method, is_fp8, offload
        self.is_full = method == "full"
        self.attention_tokens = self.attended_tokens(seq_len)
        # An adapter on every linear layer but the output's; stacked experts are not linear layers.
        sides = 4 * shape.hidden + 2 * (self.query_width + self.kv_width)
        if not shape.experts:
            sides += (3 if shape.gated_mlp else 2) * (shape.hidden + shape.ffn)
        self.trained_block = self.block if self.is_full else lora_rank * sides
        # Nor does bitsandbytes quantise them.
        self.quantised_block = (self.block - shape.experts * self.expert) * (method == "qlora")
        saved_bytes = (2 - FOUR_BIT_BYTES) * self.quantised_block / self.block
        self.frozen_bytes = 0 if self.is_full else 2 - saved_bytes
        self.trained = self.layers * self.trained_block + self.embeddings * self.is_full
        mlp_tensors = self.engine.mlp_tensors if shape.gated_mlp else 2
        self._split_width = 2 * self.query_width + mlp_tensors * shape.ffn * self.experts_used
        # Each norm's input and output, and the copies that go to experts and come back.
        self._whole_width = shape.hidden * (4 + 2 * self.experts_used * bool(shape.experts))

    @property
    def base_bytes(self) -> float:
        """All that an adapter's training leaves frozen."""
        return self.layers * self.block * self.frozen_bytes + 2 * self.embeddings

    def kept_values(self, tp: int) -> float:
        """What one block keeps of one token for the backward pass, with FlashAttention."""
        whole = self._whole_width / (tp if self.engine.splits_sequence else 1)
        return whole + self._split_width / tp + 2 * self.own_kv_width(tp)

    def end_stages(self, pp: int) -> tuple[int, int]:
        """The blocks of the first stage and of the last."""
        if pp == 1 or not self.engine.balances_stages:
            return math.ceil(self.layers / pp), self.layers // pp
        head = self.embedding / self.active_block
        each = (self.layers + head) / pp
        return min(math.ceil(each), self.layers), max(math.floor(each - head), 0)

    def chunks(self, split: Split) -> int:
        may_interleave = 1 < split.pp <= split.grad_accum
        return max(1, min(self.engine.stage_chunks, self.layers // split.pp) * may_interleave)
