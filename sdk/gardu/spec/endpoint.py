"""The endpoint spec: a model to serve, and how it scales. See docs/customers/serving.md."""

import re
import shlex
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.spec.fields import AnyCase, Count, Name, Note, Period, PositiveCount, Slug
from gardu.spec.job import Argument, CommonSpec
from gardu.spec.job_folder import JobFolder
from gardu.spec.recipes.model_options import DEBUG, read_model
from gardu.spec.recipes.serve import Source

_OF_ENGINES = ("engine", "task", "max_model_len", "engine_args", "tp", "pp", "fp8", "adapters")
_SET_BY_GARDU = (
    *("--host", "--port", "--uds", "--api-key", "--served-model-name", "--lora-modules"),
    *("--nnodes", "--node-rank", "--master-addr", "--master-port", "--headless", "--config"),
    *("--tensor-parallel-size", "--pipeline-parallel-size", "--api-server-count"),
)
_LOGGING_PROMPTS = ("--enable-log-requests", "--enable-log-outputs")


def _model(text: str) -> str:
    folder = JobFolder.find(text)
    return str(folder) if folder else read_model(text)


def _adapter(text: str) -> str:
    source = _model(f"./{text}" if re.fullmatch(r"(?!job_)[\w.-]+", text) else text)
    if not (Source(source).job_folder or Source(source).place):
        raise ValueError(Message("spec.adapter_source"))
    return source


def _health_path(text: str) -> str:
    if not re.fullmatch(r"[!-~]*", text) or "://" in text:
        raise ValueError(Message("spec.health_path"))
    return f"/{text.lstrip('/')}"


def _engine_argument(text: str) -> str:
    # The engines take `_` for `-`, and any start of a name that fits only one.
    flag = re.split("[= ]", text)[0].replace("_", "-")
    if len(flag) > 3 and any(own.startswith(flag) for own in _SET_BY_GARDU):
        raise ValueError(Message("spec.engine_flag_reserved", flag=flag))
    if len(flag) > 3 and any(own.startswith(flag) for own in _LOGGING_PROMPTS):
        raise ValueError(Message("spec.engine_flag_logs_prompts", flag=flag))
    return text


def _words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


class EndpointSpec(CommonSpec):
    """A model or an HTTP service. The fields that a job has too describe each replica."""

    name: Slug = Field(description="What requests give as their `model`.")
    model: Annotated[Note, AfterValidator(_model)] | None = Field(
        None,
        description="A Hugging Face id, the id of the job that trained it, "
        "JOB_ID.checkpoints/FOLDER, ./FOLDER in the code, VOLUME:/FOLDER, or `debug`.",
    )
    revision: Name | None = Field(None, description="A branch, tag or commit of a hub model.")
    engine: Annotated[Literal["vllm", "transformers"], AnyCase] | None = Field(
        None, description="By default vllm on GPUs, and transformers on `cpu` slots."
    )
    task: Annotated[Literal["generate", "embed"], AnyCase] = Field(
        "generate", description="Whether it generates text or embeddings."
    )
    max_model_len: PositiveCount | None = Field(
        None,
        description="The most tokens in a prompt and its answer. By default, the model's limit.",
    )
    tp: PositiveCount | None = Field(
        None,
        description="vllm: tensor parallelism. tp × pp is the replica's GPUs. By default, the "
        "GPUs that pp leaves.",
    )
    pp: PositiveCount | None = Field(
        None, description="vllm: pipeline parallelism. By default, one stage on each node."
    )
    fp8: bool = Field(
        False,
        description="vllm: quantise the weights to FP8 as they are loaded. Not needed for a "
        "checkpoint that is already FP8.",
    )
    adapters: dict[Slug, Annotated[Note, AfterValidator(_adapter)]] = Field(
        {}, max_length=64, description="vllm: LoRA adapters, each asked for as NAME:ADAPTER."
    )
    engine_args: Annotated[
        list[Annotated[Argument, AfterValidator(_engine_argument)]], BeforeValidator(_words)
    ] = Field([], max_length=128, description="More of the engine's own options.")
    port: Annotated[Count, Field(ge=1024, le=65535)] | None = Field(
        None,
        description="The port that a `command` listens on, given as $PORT. By default, a free one.",
    )
    health_path: Annotated[Note, AfterValidator(_health_path)] = Field(
        "/health", description="Where a `command` answers 200 once it can serve requests."
    )
    startup_timeout: Period = Field(
        900, description="How long a replica may take to be healthy, from when billing starts."
    )

    min_replicas: Annotated[Count, Field(le=1000)] = Field(
        1, description="The fewest replicas. With 0, an unused endpoint costs nothing."
    )
    max_replicas: Annotated[PositiveCount, Field(le=1000)] | None = Field(
        None, description="The most replicas. By default the minimum, or 1."
    )
    target_in_flight: PositiveCount | None = Field(
        None,
        description="Scale so that each replica has about this many requests. By default 32 for "
        "vllm, 4 for transformers, and 16 for a `command`.",
    )
    max_in_flight: Annotated[PositiveCount, Field(le=10_000)] | None = Field(
        None,
        description="The most requests that one replica is given; others wait. By default 256 for "
        "vllm, 32 for transformers, and 1,024 for a `command`.",
    )
    max_queued: Annotated[PositiveCount, Field(le=10_000)] = Field(
        256, description="The most requests that may wait."
    )
    queue_timeout: Annotated[Period, Field(le=3600)] = Field(
        300, description="How long a request may wait."
    )
    scale_down_delay: Period = Field(
        300, description="How long the load must stay low before a replica is removed."
    )

    @model_validator(mode="after")
    def _one_thing_to_serve(self) -> Self:
        if self.command is None and self.model is None:
            raise FieldError("model", Message("spec.model_required"))
        for option in _OF_ENGINES if self.command else ("port", "health_path"):
            if getattr(self, option) != EndpointSpec.model_fields[option].default:
                if self.command:
                    raise FieldError(option, Message("spec.not_for_command"))
                raise FieldError(option, Message("spec.only_for_command"))
        if self.revision and not Source(self.model or DEBUG).hub_id:
            raise FieldError("revision", Message("spec.revision_needs_hub"))
        if "PORT" in (*self.env, *self.secrets):
            raise FieldError("env", Message("spec.port_variable"))
        return self

    @model_validator(mode="after")
    def _bounds_agree(self) -> Self:
        if self.max_replicas and self.max_replicas < self.min_replicas:
            problem = Message("spec.less_than", key="min_replicas", least=self.min_replicas)
            raise FieldError("max_replicas", problem)
        if self.max_in_flight and self.max_in_flight < (self.target_in_flight or 0):
            problem = Message("spec.less_than", key="target_in_flight", least=self.target_in_flight)
            raise FieldError("max_in_flight", problem)
        return self
