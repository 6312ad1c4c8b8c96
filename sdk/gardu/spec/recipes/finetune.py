import math
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.spec.fields import AnyCase, Count, Input, Name, PositiveCount, fold_case, listed
from gardu.spec.recipes.base import Fraction, LearningRate, Place, PositiveReal, Real
from gardu.spec.recipes.model_options import ModelRecipe, RowsFile

_LORA_OPTIONS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_targets", "merge")
_USUAL_MICRO_BATCH = 4


def _engine(value: object) -> object:
    return "fsdp2" if (word := fold_case(value)) in ("fsdp", "torch") else word


def _offload(value: object) -> object:
    word = fold_case(value)
    return "all" if word in ("true", "cpu") else "none" if word == "false" else word


def _names(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else listed(value)


class FinetuneLayout(Input):
    dp: PositiveCount | None = Field(None, description="Data-parallel ranks: all the job's GPUs.")
    tp: PositiveCount = Field(1, description="Tensor-parallel ranks. Must be 1.")
    pp: PositiveCount = Field(1, description="Pipeline stages. Must be 1.")
    zero_stage: Annotated[Count, Field(le=3)] = Field(
        3, description="Shard 0 nothing, 1 the optimizer, 2 also gradients, 3 also weights."
    )
    micro_batch: PositiveCount | None = Field(
        None, description="Rows in one GPU's forward pass. Left out, at most 4."
    )
    grad_accum: PositiveCount | None = Field(None, description="Forward passes in a step.")
    activation_checkpointing: bool = Field(False, description="Recompute to save memory.")

    def fitted(self, gpus: int, global_batch: int) -> Self:
        for key in ("tp", "pp"):
            if getattr(self, key) > 1:
                raise FieldError(f"layout.{key}", Message("recipes.finetune_splits"))
        if self.dp not in (None, gpus):
            raise FieldError("layout.dp", Message("recipes.dp_is_not_gpus", dp=self.dp, gpus=gpus))
        if global_batch < gpus:
            problem = Message("recipes.batch_too_small", global_batch=global_batch, gpus=gpus)
            raise FieldError("global_batch", problem)
        share = math.ceil(global_batch / gpus)
        passes = self.grad_accum or math.ceil(share / (self.micro_batch or _USUAL_MICRO_BATCH))
        micro_batch = self.micro_batch or math.ceil(share / passes)
        if micro_batch > share or math.ceil(share / micro_batch) != passes:
            product = f"{gpus} × {micro_batch} × {passes} = {gpus * micro_batch * passes}"
            problem = Message("recipes.batch_mismatch", global_batch=global_batch, product=product)
            raise FieldError("global_batch", problem)
        filled = {"dp": gpus, "micro_batch": micro_batch, "grad_accum": passes}
        return self.model_copy(update=filled)


class Finetune(ModelRecipe):
    """Fine-tune a Hugging Face causal model on your rows: full, LoRA or QLoRA."""

    name: Literal["finetune"]
    completion_field: Name | None = Field(None, description="The column that holds the answer.")
    method: Annotated[Literal["full", "lora", "qlora"], AnyCase] = Field(
        "lora", description="Train every weight, an adapter, or an adapter on a 4-bit base."
    )
    engine: Annotated[Literal["fsdp2", "deepspeed"], BeforeValidator(_engine)] = Field(
        "fsdp2", description="What shards the training."
    )
    layout: FinetuneLayout = Field(
        FinetuneLayout(), description="How a step is spread over GPUs. It never changes the batch."
    )
    offload: Annotated[Literal["none", "optimizer", "all"], BeforeValidator(_offload)] = Field(
        "none", description="What to keep in host memory: the optimizer, or all that is sharded."
    )
    steps: PositiveCount | None = Field(None, description="Optimizer steps, in place of `epochs`.")
    epochs: PositiveReal | None = Field(None, description="Passes over the data. Left out, 1.")
    global_batch: PositiveCount = Field(32, description="Rows in a step, over all GPUs.")
    max_seq_len: Annotated[Count, Field(ge=2)] | None = Field(
        None,
        description="Longer rows are cut to it, in tokens. Left out it is at most 2048, and a "
        "longer text is split, and a longer conversation refused.",
    )
    skip_long_rows: bool = Field(
        False,
        description="Leave out the rows that are longer than `max_seq_len`.",
        exclude_if=lambda is_on: not is_on,  # An older node or image would refuse the key.
    )
    learning_rate: LearningRate | None = Field(
        None, description="AdamW's peak. Left out, 2e-5 for full and 2e-4 for an adapter."
    )
    schedule: Annotated[Literal["cosine", "linear", "constant"], AnyCase] = Field(
        "cosine", description="How the learning rate falls after the warm-up."
    )
    warmup_steps: Count | None = Field(None, description="Warm-up steps; by default 3% of all.")
    weight_decay: Real = Field(0, description="AdamW's weight decay, on matrices only.")
    max_grad_norm: Real = Field(1, description="Gradients are clipped to it. 0 is never.")
    eval_data: RowsFile | None = Field(None, description="Held-out rows, in a file of their own.")
    eval_rows: Count | None = Field(
        None, description="How many rows of `data` to hold out. Left out, 5%, at most 500."
    )
    lora_rank: Annotated[PositiveCount, Field(le=4096)] = Field(16, description="LoRA's rank.")
    lora_alpha: PositiveCount | None = Field(None, description="LoRA's alpha; by default 2 × rank.")
    lora_dropout: Annotated[Fraction, Field(lt=1)] = Field(0, description="On the adapter's input.")
    lora_targets: Annotated[list[Name], BeforeValidator(_names)] = Field(
        [], description="Layers to adapt, such as q_proj. Left out, all linear ones but the output."
    )
    merge: bool = Field(False, description="Also output the model with the adapter merged in.")
    checkpoint_every_steps: PositiveCount | None = Field(
        None, description="The steps between checkpoints. Left out, Gardu chooses."
    )

    def fitted(self, nodes: int, gpus_per_node: int) -> Self:
        self._check_data_options()
        self._check_method()
        self._check_engine()
        layout = self.layout.fitted(nodes * gpus_per_node, self.global_batch)
        return self.model_copy(update={"layout": layout})

    @property
    def peak_learning_rate(self) -> float:
        return self.learning_rate or (2e-5 if self.method == "full" else 2e-4)

    def effective(self) -> Self:
        spelt_out = {
            "learning_rate": self.peak_learning_rate,
            "epochs": self.epochs or 1.0,
            "lora_alpha": self.lora_alpha or 2 * self.lora_rank,
            "lora_targets": sorted(set(self.lora_targets) - {"all-linear"}),
        }
        return self._without("peak_tflops").model_copy(update=spelt_out)

    def places(self) -> dict[str, Place]:
        held_out = {"eval_data": Place.parse(self.eval_data)} if self.eval_data else {}
        return super().places() | held_out

    def _check_data_options(self) -> None:
        for first, second in (
            ("steps", "epochs"),
            ("eval_data", "eval_rows"),
            ("text_field", "completion_field"),
        ):
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise FieldError(first, Message("spec.replaces", key=second))
        if self.steps and (self.warmup_steps or 0) > self.steps:
            raise FieldError("warmup_steps", Message("recipes.more_than_steps", steps=self.steps))

    def _check_method(self) -> None:
        for option in _LORA_OPTIONS if self.method == "full" else ():
            if getattr(self, option) != Finetune.model_fields[option].default:
                raise FieldError(option, Message("recipes.only_for_lora"))
        if self.fp8 and self.method == "qlora":
            raise FieldError("fp8", Message("recipes.fp8_with_qlora"))

    def _check_engine(self) -> None:
        stage = self.layout.zero_stage
        if self.engine == "deepspeed" and stage == 0:
            raise FieldError("layout.zero_stage", Message("recipes.deepspeed_stage"))
        if self.engine == "fsdp2" and self.offload == "optimizer":
            raise FieldError("offload", Message("recipes.fsdp_offload"))
