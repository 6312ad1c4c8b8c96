"""The shapes of decoder-only transformers, with their counts of parameters and FLOPs."""

import difflib
import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from gardu.errors import FieldError
from gardu.messages import Message, message_of
from gardu.spec.fields import AnyCase, Count, Input, PositiveCount, fold_case
from gardu.spec.recipes.base import PositiveReal


class Shape(Input):
    """A model's sizes. With `like: NAME`, those left out are a known model's."""

    layers: PositiveCount = Field(le=1000, description="Transformer blocks.")
    hidden: PositiveCount = Field(description="The width of the residual stream.")
    heads: PositiveCount = Field(description="Attention heads.")
    kv_heads: PositiveCount | None = Field(None, description="Key-value heads; by default, heads.")
    head_dim: PositiveCount | None = Field(None, description="By default, hidden / heads.")
    ffn: PositiveCount = Field(description="The inner width of the MLP, or of each expert.")
    vocab: PositiveCount = Field(ge=2, description="Rows of the embedding.")
    tied_embeddings: bool = Field(False, description="The output layer is the embedding.")
    gated_mlp: bool = Field(True, description="SwiGLU, with three matrices.")
    style: Annotated[Literal["llama", "qwen2", "qwen3"], AnyCase] = Field(
        "llama", description="qwen2 adds biases to Q, K and V; qwen3 normalises Q and K."
    )
    experts: Count = Field(0, description="Experts in each block; 0 is a dense model.")
    experts_per_token: PositiveCount = Field(2, description="How many experts a token goes to.")
    rope_theta: PositiveReal = Field(500_000.0, description="The base of the rotary embedding.")
    norm_eps: PositiveReal = Field(1e-5, description="RMSNorm's epsilon.")

    @model_validator(mode="before")
    @classmethod
    def _start_from_a_known_model(cls, given: object) -> object:
        if not isinstance(given, dict) or "like" not in given:
            return given
        try:
            known = KNOWN[known_name(given["like"])].model_dump()
        except ValueError as error:
            raise FieldError("like", message_of(error)) from None
        return known | {key: value for key, value in given.items() if key != "like"}

    @model_validator(mode="after")
    def _is_a_transformer(self) -> Self:
        if self.hidden % self.heads:
            problem = Message("recipes.heads_must_divide", heads=self.heads, hidden=self.hidden)
            raise FieldError("heads", problem)
        if self.heads % self.kv_head_count:
            raise FieldError(
                "kv_heads",
                Message("recipes.kv_heads_must_divide", kv_heads=self.kv_heads, heads=self.heads),
            )
        if 0 < self.experts < self.experts_per_token:
            problem = Message("recipes.more_than_experts", experts=self.experts)
            raise FieldError("experts_per_token", problem)
        return self

    @property
    def kv_head_count(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden // self.heads

    @property
    def parameters(self) -> int:
        qkv_width = (self.heads + 2 * self.kv_head_count) * self.head_width
        extra = {"llama": 0, "qwen2": qkv_width, "qwen3": 2 * self.head_width}[self.style]
        block = self._matrix_parameters(self.experts) + 2 * self.hidden + extra
        embeddings = self.vocab * self.hidden * (1 if self.tied_embeddings else 2)
        return self.layers * block + embeddings + self.hidden

    def sizes(self) -> dict[str, object]:
        """All that decides the shapes of its weights."""
        filled = {"kv_heads": self.kv_head_count, "head_dim": self.head_width}
        return self.model_dump(exclude={"rope_theta", "norm_eps", "experts_per_token"}) | filled

    def training_flops_per_token(self, seq_len: int) -> int:
        """Forward and backward, with no recomputation and no discount for the causal mask."""
        block = self._matrix_parameters(self.experts and self.experts_per_token)
        attention = 12 * self.layers * self.heads * self.head_width * seq_len
        return 6 * (self.layers * block + self.vocab * self.hidden) + attention

    def _matrix_parameters(self, experts_used: int) -> int:
        attention = 2 * (self.heads + self.kv_head_count) * self.head_width
        mlp = (3 if self.gated_mlp else 2) * self.ffn * max(experts_used, 1)
        return self.hidden * (attention + mlp + self.experts)


def _shape(sizes: tuple[int, int, int, int, int, int], **more: object) -> Shape:
    keys = "layers", "hidden", "heads", "kv_heads", "ffn", "vocab"
    return Shape.model_validate(dict(zip(keys, sizes, strict=True)) | more)


_QWEN2 = {"style": "qwen2", "rope_theta": 1e6, "norm_eps": 1e-6}
_QWEN3 = _QWEN2 | {"style": "qwen3", "head_dim": 128}
_QWEN3_MOE = _QWEN3 | {"experts": 128, "experts_per_token": 8}
KNOWN: dict[str, Shape] = {
    "debug": _shape((4, 64, 8, 4, 128, 512)),
    "debug-moe": _shape((4, 64, 8, 4, 64, 512), experts=4),
    "debug-qwen": _shape((4, 64, 8, 4, 128, 512), style="qwen3", head_dim=16, tied_embeddings=True),
    "llama-2-7b": _shape((32, 4096, 32, 32, 11008, 32000), rope_theta=1e4),
    "llama-3.2-1b": _shape((16, 2048, 32, 8, 8192, 128256), tied_embeddings=True),
    "llama-3.2-3b": _shape((28, 3072, 24, 8, 8192, 128256), tied_embeddings=True),
    "llama-3.1-8b": _shape((32, 4096, 32, 8, 14336, 128256)),
    "llama-3.1-70b": _shape((80, 8192, 64, 8, 28672, 128256)),
    "llama-3.1-405b": _shape((126, 16384, 128, 8, 53248, 128256)),
    "mistral-7b": _shape((32, 4096, 32, 8, 14336, 32768), rope_theta=1e6),
    "mixtral-8x7b": _shape((32, 4096, 32, 8, 14336, 32000), experts=8, rope_theta=1e6),
    "mixtral-8x22b": _shape((56, 6144, 48, 8, 16384, 32000), experts=8, rope_theta=1e6),
    "qwen2.5-0.5b": _shape((24, 896, 14, 2, 4864, 151936), **_QWEN2, tied_embeddings=True),
    "qwen2.5-1.5b": _shape((28, 1536, 12, 2, 8960, 151936), **_QWEN2, tied_embeddings=True),
    "qwen2.5-3b": _shape((36, 2048, 16, 2, 11008, 151936), **_QWEN2, tied_embeddings=True),
    "qwen2.5-7b": _shape((28, 3584, 28, 4, 18944, 152064), **_QWEN2),
    "qwen2.5-14b": _shape((48, 5120, 40, 8, 13824, 152064), **_QWEN2),
    "qwen2.5-32b": _shape((64, 5120, 40, 8, 27648, 152064), **_QWEN2),
    "qwen2.5-72b": _shape((80, 8192, 64, 8, 29568, 152064), **_QWEN2),
    "qwen3-0.6b": _shape((28, 1024, 16, 8, 3072, 151936), **_QWEN3, tied_embeddings=True),
    "qwen3-1.7b": _shape((28, 2048, 16, 8, 6144, 151936), **_QWEN3, tied_embeddings=True),
    "qwen3-4b": _shape((36, 2560, 32, 8, 9728, 151936), **_QWEN3, tied_embeddings=True),
    "qwen3-8b": _shape((36, 4096, 32, 8, 12288, 151936), **_QWEN3),
    "qwen3-14b": _shape((40, 5120, 40, 8, 17408, 151936), **_QWEN3),
    "qwen3-32b": _shape((64, 5120, 64, 8, 25600, 151936), **_QWEN3),
    "qwen3-30b-a3b": _shape((48, 2048, 32, 4, 768, 151936), **_QWEN3_MOE),
    "qwen3-235b-a22b": _shape((94, 4096, 64, 4, 1536, 151936), **_QWEN3_MOE),
}
_SAME_SHAPE = {f"llama-3-{size}": f"llama-3.1-{size}" for size in ("8b", "70b", "405b")}
_SAME_SHAPE |= {f"llama-3-{size}": f"llama-3.2-{size}" for size in ("1b", "3b")}
_SAME_SHAPE |= {"llama-3.3-70b": "llama-3.1-70b"}


def find_known(text: str) -> str | None:
    """`Llama-3.1 8B` and `meta-llama/Meta-Llama-3.1-8B-Instruct` are `llama-3.1-8b`."""
    name = re.sub(r"^meta-|-(instruct|chat|base|hf|v0\.[0-9])\b", "", text.lower().split("/")[-1])
    return _BY_BARE_NAME.get(_bare(name))


def known_name(given: object) -> str:
    text = str(fold_case(given))
    if name := find_known(text):
        return name
    text, names = text[:60], list(KNOWN)
    if near := difflib.get_close_matches(text.rpartition("/")[2], KNOWN, n=1):
        problem = Message("recipes.unknown_model_near", text=text, near=near[0], names=names)
        raise ValueError(problem)
    raise ValueError(Message("recipes.unknown_model", text=text, names=names))


def _bare(name: str) -> str:
    return name.translate(str.maketrans("", "", " _-"))


_BY_BARE_NAME = {_bare(name): _SAME_SHAPE.get(name, name) for name in (*KNOWN, *_SAME_SHAPE)}


def _name_or_shape(given: object) -> str | Shape:
    return Shape.model_validate(given) if isinstance(given, dict | Shape) else known_name(given)


NameOrShape = Annotated[str | Shape, BeforeValidator(_name_or_shape)]
