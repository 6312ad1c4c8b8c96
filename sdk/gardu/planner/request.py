"""What the planner is asked."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    model_validator,
)

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.planner import hardware, quantities
from gardu.spec.fields import (
    Count,
    Input,
    Name,
    Note,
    Period,
    PositiveCount,
    Rupiah,
    Slug,
    fold_case,
)
from gardu.spec.recipes.base import PositiveReal
from gardu.spec.recipes.layout import Layout

MAX_GPUS = 131_072
_SPELLINGS = {
    **dict.fromkeys(("fine_tune", "finetuning", "fine_tuning", "sft"), "finetune"),
    **dict.fromkeys(("pre_train", "pretraining", "train", "training"), "pretrain"),
    **dict.fromkeys(("serving", "inference", "infer"), "serve"),
    **dict.fromkeys(("fsdp", "fsdp2", "pytorch", "ddp"), "torch"),
    **dict.fromkeys(("4bit", "4_bit", "4_bits", "fp4", "nf4", "awq", "gptq"), "int4"),
    **dict.fromkeys(("bfloat16", "fp16"), "bf16"),
    "float8": "fp8",
    "ib": "infiniband",
}
_ONLY_FOR = {
    "finetune": ("method", "lora_rank", "offload"),
    "serve": ("concurrency", "output_tokens"),
}
_NOT_FOR_SERVING = ("tokens", "global_batch", "engine", "deadline", "budget_idr", "data")


def _word(value: object) -> object:
    word = fold_case(value)
    if not isinstance(word, str):
        return word
    word = re.sub("[- ]", "_", word)
    return _SPELLINGS.get(word, word)


def _read_with(parse: Callable[[str], int]) -> BeforeValidator:
    def read(value: object) -> object:
        text = fold_case(value)
        return parse(text) if isinstance(text, str) else value

    return BeforeValidator(read, json_schema_input_type=int | str)


def _model(value: object) -> object:
    if isinstance(value, dict):
        return value
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(Message("planner.not_a_model"))
    text = str(getattr(value, "text", value))
    if not 0 < len(text.strip()) <= 500 or not text.isprintable():
        raise ValueError(Message("planner.model_too_long"))
    return text


def _no_nulls(given: object) -> object:
    return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given


_Word = BeforeValidator(_word)
_Length = Annotated[int, Field(ge=1, le=2**24), _read_with(quantities.parse_length)]
_Gpus = Annotated[PositiveCount, Field(le=MAX_GPUS)]
GpuType = Annotated[Name, AfterValidator(hardware.gpu_name)]


class Question(Input):
    """A null is as good as leaving the key out."""

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, given: object) -> object:
        return _no_nulls(given)


class PlanRequest(Question):
    """Counts may be written `2e9`, `2B` or `1,5 miliar`."""

    model: Annotated[str | dict[str, Any], BeforeValidator(_model)] = Field(
        description="A known name, a Hugging Face id, a size such as 7B, a shape, or the contents "
        "of a config.json."
    )
    task: Annotated[Literal["pretrain", "finetune", "serve"], _Word] = Field(
        "pretrain", description="What to plan for."
    )
    method: Annotated[Literal["full", "lora", "qlora"], _Word] = Field(
        "full", description="As in the finetune recipe, whose own default is `lora`."
    )
    lora_rank: Annotated[PositiveCount, Field(le=4096)] = Field(
        16, description="The adapter's rank, for `lora` and `qlora`."
    )
    offload: Annotated[Literal["none", "optimizer", "all"], _Word] = Field(
        "none", description="What fine-tuning keeps in host memory."
    )
    engine: Annotated[Literal["torch", "deepspeed", "megatron", "nanotron"], _Word] = Field(
        "torch", description="The training framework."
    )
    precision: Annotated[Literal["bf16", "fp8", "int4"], _Word] = Field(
        "bf16", description="The number format. `int4` is only for serving."
    )
    tokens: Annotated[int, Field(ge=1, le=10**16), _read_with(quantities.parse_count)] | None = (
        Field(None, description="Tokens to train on. Needed for hours and cost.")
    )
    seq_len: _Length | None = Field(
        None,
        description="Tokens in a sequence, or the context when serving. By default 4,096, or "
        "2,048 to fine-tune. `8k` is 8,192.",
    )
    global_batch: PositiveCount | None = Field(
        None,
        description="Sequences in a step. By default, what is usual for the model's size, or 128 "
        "to fine-tune. The default can move by a third to suit a layout.",
    )
    concurrency: Annotated[PositiveCount, Field(le=10**6)] | None = Field(
        None,
        description="Serving: requests at once. By default, as many as fit, up to 64 for each "
        "replica.",
    )
    output_tokens: _Length | None = Field(
        None,
        description="Serving: tokens in an answer. By default a quarter of the context, up to "
        "1,024.",
    )
    data: Note | None = Field(None, description="The training data to name in the spec.")

    gpu_type: GpuType | None = Field(
        None,
        description="By default, every type that the platform has. The planner knows h200, h100, "
        "h100-pcie, b200, gb200, a100-80gb, a100-40gb, a100-80gb-pcie, l40s, l4, "
        "rtx-4090, mi300x, gb10 (DGX Spark) and cpu.",
    )
    region: Slug | None = Field(None, description="Plan for this region's nodes and prices.")
    gpus: _Gpus | None = Field(None, description="How many GPUs. By default, the planner searches.")
    max_gpus: _Gpus = Field(16_384, description="The most GPUs that a search tries.")
    gpus_per_node: Annotated[PositiveCount, Field(le=1024)] | None = Field(
        None, description="By default, as many as the nodes have."
    )
    layout: Annotated[Layout, BeforeValidator(_no_nulls)] | None = Field(
        None, description="Evaluate only this layout. Its `micro_batch` defaults to 1."
    )
    network: Annotated[Literal["infiniband", "roce", "ethernet"], _Word] | None = Field(
        None,
        description="The network between nodes. By default, what the nodes report, or else "
        "InfiniBand. `infiniband` and `roce` have a port for each GPU, and `ethernet` "
        "has 100 Gbit/s for each node.",
    )
    network_gbps: Annotated[PositiveReal, Field(ge=0.01, le=10**6)] | None = Field(
        None, description="One node's ports together, in gigabits a second."
    )
    gpu_mtbf_hours: Annotated[PositiveReal, Field(ge=1, le=10**9)] | None = Field(
        None, description="One GPU's hours between faults. By default 50,677."
    )

    tier: Annotated[Literal["on_demand", "spot"], _Word] = Field(
        "on_demand", description="Which of the platform's prices to use."
    )
    price_idr_per_gpu_hour: Rupiah | None = Field(
        None, description="A price to use in place of the platform's."
    )
    goal: Annotated[Literal["cheapest", "fastest"], _Word] | None = Field(
        None,
        description="What comes first. By default the cheapest, or under a budget the fastest.",
    )
    deadline: Period | None = Field(
        None, description="The time in which the run must finish, such as `3d`."
    )
    budget_idr: Annotated[Rupiah, Field(ge=1)] | None = Field(
        None, description="The most to spend, including PPN."
    )
    limit: Annotated[Count, Field(ge=1, le=50)] = Field(
        10, description="How many layouts to rank, for a given count of GPUs."
    )

    _typed_m: bool = PrivateAttr(False)

    @property
    def typed_m(self) -> bool:
        return self._typed_m

    @property
    def sequence_tokens(self) -> int:
        return self.seq_len or (2048 if self.task == "finetune" else 4096)

    @model_validator(mode="wrap")
    @classmethod
    def _as_typed(cls, given: Any, read: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(given, dict):
            return read(given)
        if (method := _word(given.get("task"))) in ("lora", "qlora"):
            given = given | {"task": "finetune", "method": given.get("method") or method}
        request = read(given)
        request._typed_m = any(quantities.says_m(str(given.get(k))) for k in ("tokens", "model"))
        return request

    @model_validator(mode="after")
    def _agrees_with_the_task(self) -> Self:
        given = {name for name, value in self if value != PlanRequest.model_fields[name].default}
        for task, names in _ONLY_FOR.items():
            for name in given & set(names) if task != self.task else ():
                raise FieldError(name, Message("recipes.only_for_task", task=task))
        for name in given & set(_NOT_FOR_SERVING) if self.task == "serve" else ():
            raise FieldError(name, Message("planner.only_for_training"))
        if self.precision == "int4" and self.task != "serve":
            raise FieldError("precision", Message("planner.int4_for_serving"))
        if self.precision == "fp8" and self.method == "qlora":
            raise FieldError("precision", Message("planner.fp8_with_qlora"))
        if self.output_tokens and self.output_tokens > self.sequence_tokens:
            problem = Message("planner.more_than_context", tokens=self.sequence_tokens)
            raise FieldError("output_tokens", problem)
        for name in given & {"deadline", "budget_idr"} if not self.tokens else ():
            raise FieldError("tokens", Message("planner.required_with", name=name))
        return self
