"""The options of the `pretrain` recipe. See docs/customers/pretrain.md."""

import re
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.spec.fields import Count, Name, Note, PositiveCount, fold_case
from gardu.spec.recipes.base import LearningRate, Location, Place, PositiveReal, Real, Recipe
from gardu.spec.recipes.layout import Layout
from gardu.spec.recipes.shapes import KNOWN, NameOrShape, Shape

BYTES = "bytes"
BYTE_TOKENS = 257  # Each byte, and the end of a document.
_TINY_PARAMETERS = 10**7


class Schedule(NamedTuple):
    """The options whose defaults depend on the model's size, and never on the layout."""

    steps: int
    seq_len: int
    global_batch: int
    learning_rate: float
    warmup_steps: int


_TINY = Schedule(steps=20, seq_len=64, global_batch=16, learning_rate=3e-3, warmup_steps=5)
_LARGE = Schedule(steps=1000, seq_len=4096, global_batch=256, learning_rate=3e-4, warmup_steps=100)


def _is_folder(tokenizer: str) -> bool:
    return tokenizer.startswith((".", "/")) or ":" in tokenizer


def _tokenizer(text: str) -> str:
    if fold_case(text) == BYTES:
        return BYTES
    text = text.removeprefix("https://huggingface.co/")
    if _is_folder(text):
        place = Place.parse(text)
        return str(place) if place.volume else f"./{place}"
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", text, re.ASCII):
        raise ValueError(Message("recipes.not_a_tokenizer"))
    return text


class Pretrain(Recipe):
    """Train a Llama- or Qwen-style model from scratch, dense or mixture-of-experts.

    A tiny model is one of under ten million parameters, such as `debug`.
    """

    name: Literal["pretrain"]
    model: NameOrShape = Field("debug", description=f"A shape, or one of {', '.join(KNOWN)}.")
    layout: Layout = Field(default_factory=Layout, description="How the GPUs share the work.")
    data: Location | None = Field(
        None,
        description="A text, JSONL, Parquet or CSV file, or a folder of them, in the code or "
        "as VOLUME:/path. Without it, the tokens are synthetic.",
    )
    text_field: Name = Field("text", description="The key or column that holds each document.")
    tokenizer: Annotated[Note, AfterValidator(_tokenizer)] = Field(
        BYTES, description="'bytes', a Hugging Face id, ./FOLDER in the code, or VOLUME:/path."
    )
    steps: PositiveCount | None = Field(
        None, description="Optimizer steps. By default 1,000, or 20 for a tiny model."
    )
    seq_len: PositiveCount | None = Field(
        None, description="Tokens in a sequence. By default 4,096, or 64 for a tiny model."
    )
    global_batch: PositiveCount | None = Field(
        None,
        description="Sequences in a step, whatever the layout. By default 256, or 16 for a "
        "tiny model.",
    )
    learning_rate: LearningRate | None = Field(
        None, description="AdamW's peak rate. By default 3e-4, or 3e-3 for a tiny model."
    )
    warmup_steps: Count | None = Field(
        None, description="Steps up to the peak rate. By default 100, or 5 for a tiny model."
    )
    decay_steps: Count = Field(
        0, description="Over this many last steps, the rate falls along a cosine to a tenth."
    )
    weight_decay: Real = Field(0.1, description="AdamW's weight decay, on matrices only.")
    max_grad_norm: Real = Field(1.0, description="Clips the whole gradient; 0 does not clip.")
    balance_weight: Real = Field(0.01, description="The weight of the experts' balancing loss.")
    seed: Count = Field(0, description="Decides the first weights and the order of the data.")
    fp8: bool = Field(False, description="FP8 in attention's and dense MLPs' linear layers.")
    checkpoint_every_steps: PositiveCount | None = Field(
        None,
        description="By default, as often as the cost of a save and the rate of faults suggest.",
    )
    export: bool = Field(True, description="Output the model, for `transformers` to load.")
    peak_tflops: PositiveReal | None = Field(
        None, description="One GPU's dense BF16 peak, for MFU. Common GPUs' are known."
    )

    @property
    def shape(self) -> Shape:
        return KNOWN[self.model] if isinstance(self.model, str) else self.model

    @property
    def schedule(self) -> Schedule:
        defaults = _TINY if self.shape.parameters < _TINY_PARAMETERS else _LARGE
        given = {name: getattr(self, name) for name in Schedule._fields}
        return defaults._replace(**{n: value for n, value in given.items() if value is not None})

    @model_validator(mode="after")
    def _can_be_built(self) -> Self:
        shape = self.shape
        if not shape.gated_mlp:
            raise FieldError("model.gated_mlp", Message("recipes.needs_gated_mlp"))
        if shape.experts and shape.style == "qwen2":
            raise FieldError("model.style", Message("recipes.style_with_experts"))
        if shape.head_width % 2:
            problem = Message("recipes.odd_head_width", head_width=shape.head_width)
            raise FieldError("model.head_dim", problem)
        return self

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.data is None and self.tokenizer != BYTES:
            raise FieldError("tokenizer", Message("recipes.tokenizer_needs_data"))
        if self.data and self.tokenizer == BYTES and self.shape.vocab < BYTE_TOKENS:
            raise FieldError("model.vocab", Message("recipes.vocab_too_small", least=BYTE_TOKENS))
        if self.decay_steps > (steps := self.schedule.steps):
            raise FieldError("decay_steps", Message("recipes.more_than_steps", steps=steps))
        return self

    def fitted(self, nodes: int, gpus_per_node: int) -> Self:
        plan = self.schedule
        gpus = nodes * gpus_per_node
        layout = self.layout.fitted(gpus, self.shape, plan.global_batch, plan.seq_len)
        return self.model_copy(update=plan._asdict() | {"layout": layout})

    def effective(self) -> Self:
        shape, layout, unread = self.shape, self.layout, ["peak_tflops"]
        sizes = {"kv_heads": shape.kv_head_count, "head_dim": shape.head_width}
        if not shape.experts:
            unread.append("balance_weight")
            sizes["experts_per_token"] = 1
        if self.data is None:
            unread.append("text_field")
        shards = 1 if layout.zero_stage == 0 else layout.dp_shard or layout.dp
        sharding = {"dp_shard": shards, "zero_stage": 0 if shards == 1 else layout.zero_stage}
        spelt_out = {
            "model": shape.model_copy(update=sizes),
            "layout": layout.model_copy(update=sharding),
        }
        return self._without(*unread).model_copy(update=self.schedule._asdict() | spelt_out)

    def result_bytes(self, *, has_gpus: bool) -> int:
        weight_bytes = 2 if has_gpus else 4  # BF16, or FP32.
        return self.shape.parameters * weight_bytes if self.export else 0

    def places(self) -> dict[str, Place]:
        places = {"data": Place.parse(self.data)} if self.data else {}
        if _is_folder(self.tokenizer):
            places["tokenizer"] = Place.parse(self.tokenizer)
        return places

    def hub_model(self) -> str | None:
        return None if self.tokenizer == BYTES or _is_folder(self.tokenizer) else self.tokenizer
