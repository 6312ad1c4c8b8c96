"""A model layer by layer, for one that is more than a stack of like attention blocks."""

from typing import NamedTuple

from gardu.spec.recipes.shapes import Shape


class Layer(NamedTuple):
    """Its weights, and what it keeps of each request."""

    parameters: int = 0
    expert_parameters: int = 0  # Of one expert.
    kv_bytes_per_token: int = 0
    kv_heads: int = 1  # Ranks beyond these hold copies of the cache.
    has_attention: bool = False
    window_tokens: int | None = None
    state_bytes: int = 0  # Of Mamba or linear attention, whatever the context.

    def attended_tokens(self, context_tokens: float) -> float:
        return min(context_tokens, self.window_tokens or context_tokens) * self.has_attention

    def kv_bytes(self, context_tokens: float, tp: int) -> float:
        return (
            self.kv_bytes_per_token * self.attended_tokens(context_tokens) / min(tp, self.kv_heads)
        )


class Architecture(Shape):
    """Its weights and caches are those of `stack`. The sizes that it inherits give activations."""

    stack: tuple[Layer, ...]
    layer_embeddings: int  # Tables that give each layer an input of its own.

    @property
    def parameters(self) -> int:
        embeddings = self.vocab * self.hidden * (1 if self.tied_embeddings else 2)
        return sum(layer.parameters for layer in self.stack) + embeddings + self.layer_embeddings


def kv_bytes_per_token(kv_heads: int, head_width: int) -> int:
    """A key and a value. The cache stays in BF16, whatever the weights are."""
    return 2 * 2 * kv_heads * head_width


def stack_of(shape: Shape) -> tuple[Layer, ...]:
    if isinstance(shape, Architecture):
        return shape.stack
    layer = Layer(
        expert_parameters=(3 if shape.gated_mlp else 2) * shape.hidden * shape.ffn,
        kv_bytes_per_token=kv_bytes_per_token(shape.kv_head_count, shape.head_width),
        kv_heads=shape.kv_head_count,
        has_attention=True,
    )
    return (layer,) * shape.layers
