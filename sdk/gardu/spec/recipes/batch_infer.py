from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.spec.fields import AnyCase, PositiveCount, Text, fold_case
from gardu.spec.recipes.base import Fraction, Location, Place, Real
from gardu.spec.recipes.model_options import ModelRecipe

_TASK_SPELLINGS = {"generation": "generate", "embedding": "embed", "embeddings": "embed"}
_OPTIONS_OF_TASK = {
    "generate": ("max_new_tokens", "temperature", "top_p", "system_prompt", "adapter"),
    "embed": ("pooling", "normalize", "max_seq_len", "prefix"),
}


def _task(value: object) -> object:
    value = fold_case(value)
    return _TASK_SPELLINGS.get(value, value) if isinstance(value, str) else value


class BatchInfer(ModelRecipe):
    """Generate text or embeddings for each row of a file, on all the job's GPUs."""

    name: Literal["batch-infer"]
    task: Annotated[Literal["generate", "embed"], BeforeValidator(_task)] = Field(
        "generate", description="What to make of each row."
    )
    batch_size: PositiveCount = Field(32, description="Rows that one GPU works on at once.")
    adapter: Location | None = Field(
        None, description="generate: a folder with a LoRA adapter, as `finetune` leaves it."
    )
    system_prompt: Text | None = Field(None, description="generate: for rows that have none.")
    max_new_tokens: PositiveCount = Field(256, description="generate: the longest answer.")
    temperature: Real = Field(0, description="generate: 0 takes the likeliest token.")
    top_p: Fraction = Field(1, description="generate: sample from this much of the probability.")
    pooling: Annotated[Literal["mean", "cls", "last"], AnyCase] | None = Field(
        None, description="embed: left out, the model's own, or else the mean."
    )
    normalize: bool = Field(True, description="embed: scale each vector to length 1.")
    max_seq_len: PositiveCount | None = Field(
        None, description="embed: longer rows are cut, in tokens. Left out, the model's limit."
    )
    prefix: Text = Field("", description="embed: put before each text, such as 'query: '.")

    def fitted(self, nodes: int, gpus_per_node: int) -> Self:
        other = "embed" if self.task == "generate" else "generate"
        for option in _OPTIONS_OF_TASK[other]:
            if getattr(self, option) != BatchInfer.model_fields[option].default:
                raise FieldError(option, Message("recipes.only_for_task", task=other))
        if self.top_p < 1 and not self.temperature:
            raise FieldError("top_p", Message("recipes.top_p_needs_temperature"))
        if self.system_prompt and not self.chat_template:
            raise FieldError("system_prompt", Message("recipes.needs_chat_template"))
        return self

    def effective(self) -> Self:
        unread = ["peak_tflops"]
        if not self.temperature:
            unread.append("seed")
        if self.task == "embed":
            unread.append("chat_template")
        return self._without(*unread)

    def places(self) -> dict[str, Place]:
        return super().places() | ({"adapter": Place.parse(self.adapter)} if self.adapter else {})
