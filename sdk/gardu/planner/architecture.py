"""A model layer by layer, and the values of the `config.json` that it is read from."""

from typing import Any, NamedTuple

from gardu.errors import FieldError
from gardu.messages import Message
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


class Config(dict[str, Any]):
    """Where several keys are given, they are one value's names in different families."""

    def flag(self, key: str) -> bool:
        return str(self.get(key)).lower() == "true"

    def number(self, *keys: str) -> int:
        """0 if it is absent."""
        for key in keys:
            if self.get(key) not in (None, "auto"):
                return _whole(key, self[key])
        return 0

    def required(self, *keys: str) -> int:
        if not (number := self.number(*keys)):
            raise FieldError("", Message("planner.config_lacks_key", key=keys[0]))
        return number

    def numbers(self, key: str) -> list[int]:
        given = self.get(key) or []
        if not isinstance(given, list | tuple):
            raise FieldError(key, Message("planner.not_a_list"))
        return [_whole(key, value) for value in given]

    def for_each_layer(self, key: str) -> list[Any]:
        given = self[key]
        if not isinstance(given, list | tuple | str) or len(given) != self.layers:
            raise FieldError(key, Message("planner.one_for_each_layer", layers=self.layers))
        return list(given)

    @property
    def layers(self) -> int:
        return self.required("num_hidden_layers", "n_layer", "n_layers", "num_layers")

    @property
    def hidden(self) -> int:
        return self.required("hidden_size", "n_embd", "d_model", "n_embed")

    @property
    def heads(self) -> int:
        return self.required("num_attention_heads", "n_head", "n_heads", "num_heads")

    @property
    def kv_heads(self) -> int:
        if self.flag("multi_query") and not self.flag("new_decoder_architecture"):
            return 1
        return self.number("num_key_value_heads", "num_kv_heads") or self.heads

    @property
    def head_width(self) -> int:
        return self.number("v_head_dim", "head_dim") or max(1, self.hidden // self.heads)


def _whole(key: str, value: object) -> int:
    text = str(value).removesuffix(".0")
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise FieldError(key, Message("planner.not_whole"))
    return int(text)
