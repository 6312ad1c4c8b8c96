"""The parameters that the engine `transformers` honours. Any other is refused by name."""

from typing import Annotated, Any, Literal, Self

from fastapi.responses import JSONResponse
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from gardu.spec.fields import listed


class Refused(Exception):
    def __init__(self, param: str, problem: str) -> None:
        super().__init__(f"'{param}' {problem}.")
        self.param = param

    def body(self) -> dict[str, Any]:
        """The code tells the gateway that this is a refusal, also inside a stream."""
        return {"error": {"message": str(self), "param": self.param, "code": 400}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), 400)


class Parameters(BaseModel):
    """A `Literal` holds the values that ask for nothing, which common clients send."""

    model_config = ConfigDict(extra="forbid", strict=True)

    model: str
    user: str | None = None

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        try:
            return cls.model_validate({k: value for k, value in body.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
        problem = f"is not valid: {first['msg']}"
        if first["type"] == "extra_forbidden":
            problem = "is not supported by this model's engine; leave it out"
        elif first["type"] == "literal_error":
            problem = f"can only be {first['ctx']['expected']} with this model's engine"
        name, *steps = first["loc"]
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
        raise Refused(f"{name}{path}", problem)


_Count = Annotated[int, Field(ge=1)]
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class Generation(Parameters):
    stream: bool = False
    stream_options: dict[str, bool] = {}
    max_tokens: _Count | None = None
    stop: Annotated[list[_Stop], Field(max_length=64), BeforeValidator(listed)] = []
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] = {}
    n: Literal[1] = 1
    # The engine would apply another formula under the first name, and ignore the second.
    frequency_penalty: Literal[0] = 0
    presence_penalty: Literal[0] = 0
    # Not OpenAI's, but vLLM takes them too.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None


class Completion(Generation):
    prompt: Annotated[list[str], Field(min_length=1, max_length=1), BeforeValidator(listed)]
    best_of: Literal[1] = 1
    echo: Literal[False] = False
    suffix: Literal[""] = ""


class _Part(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)


class _Call(_Part):
    name: str
    arguments: str


class _ToolCall(_Part):
    function: _Call


class _Function(_Part):
    name: str
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(_Part):
    type: Literal["function"]
    function: _Function


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[dict[str, Any]] | None, BeforeValidator(_as_parts)] = None
    tool_calls: list[_ToolCall] | None = None
    function_call: None = None
    audio: None = None


class _TextFormat(_Part):
    type: Literal["text"]


class Chat(Generation):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    response_format: _TextFormat | None = None
    functions: Annotated[list[object], Field(max_length=0)] = []
    function_call: Literal["auto", "none"] = "none"
    logprobs: Literal[False] = False
    top_logprobs: Literal[0] = 0
    modalities: list[Literal["text"]] = []
    service_tier: Literal["auto", "default"] = "auto"
    store: Literal[False] = False
    verbosity: Literal["medium"] = "medium"
    # Labels and hints, on which no answer depends.
    metadata: object = None
    prediction: object = None
    prompt_cache_key: object = None
    prompt_cache_options: object = None
    prompt_cache_retention: object = None
    safety_identifier: object = None
