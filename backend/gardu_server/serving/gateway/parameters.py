"""Reads a request, and refuses what its engine would ignore or misread."""

from typing import Any

from pydantic_core import from_json

from gardu_server.serving.gateway import media
from gardu_server.serving.gateway.errors import invalid
from gardu_server.serving.gateway.routing_table import Target

# OpenAI's parameters that vLLM 0.35 ignores, with the values that are harmless to ignore.
_IGNORED_BY_VLLM: dict[str, tuple[object, ...]] = {
    "audio": (),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}
# One would jump the queue, and the other can ask for work that no token shows.
_NOT_FOR_SHARED_MODELS: dict[str, tuple[object, ...]] = {"priority": (0,), "generation_config": ()}


def parse(body: bytes, route: str) -> dict[str, Any]:
    try:
        params = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise invalid(None, f"is not JSON: {error}") from None
    if not isinstance(params, dict):
        raise invalid(None, "must be a JSON object")
    if not isinstance(params.get("model"), str):
        raise invalid("model", "must be an endpoint's name")
    if not isinstance(params.get("stream"), bool | None):
        raise invalid("stream", "must be true or false")
    if not isinstance(params.get("stream_options"), dict | None):
        raise invalid("stream_options", "must be an object")
    if "chat" in route:
        turns = params.get("messages")
        is_list = turns and isinstance(turns, list)
        if not (is_list and all(isinstance(t, dict) and "role" in t for t in turns or ())):
            raise invalid("messages", "must be a list of messages, each with a role")
    elif "embeddings" in route:
        _check_embedding(params)
    elif params.get("prompt") is None:
        raise invalid("prompt", "is required")
    return params


def check_for(target: Target, params: dict[str, Any]) -> None:
    if target.spec.engine == "vllm" and (name := _first_given(params, _IGNORED_BY_VLLM)):
        raise invalid(name, "is not supported by this model's engine; leave it out")
    if target.tariff:
        media.require_inline(params, target.media_domains)
        if target.spec.engine and (name := _first_given(params, _NOT_FOR_SHARED_MODELS)):
            raise invalid(name, "does not apply to a shared model; leave it out")
        # Checking a call against a buyer's schema can take any time, and no token shows it.
        if target.spec.engine == "transformers" and _has_strict_tool(params):
            raise invalid("tools", "cannot be strict with this shared model; set strict: false")


def _has_strict_tool(params: dict[str, Any]) -> bool:
    tools = params.get("tools")
    for tool in tools if isinstance(tools, list) else ():
        match tool:
            case {"function": {"strict": True}}:
                return True
    return False


def _check_embedding(params: dict[str, Any]) -> None:
    given = params.get("input")
    if given is None:
        raise invalid("input", "is required")
    if params.get("stream"):
        raise invalid("stream", "does not apply to embeddings")
    # Ids do not say whose they are, and tiktoken's all lie inside a large vocabulary.
    if isinstance(given, list) and any(map(_is_token_ids, given)):
        problem = (
            "has token ids, which may be another tokenizer's; send text "
            "(in LangChain, set check_embedding_ctx_length=False)"
        )
        raise invalid("input", problem)


def _is_token_ids(item: object) -> bool:
    if isinstance(item, list):  # To vLLM, a list of objects is a conversation.
        return not all(isinstance(part, dict) for part in item)
    return isinstance(item, int | float)


def _first_given(params: dict[str, Any], defaults: dict[str, tuple[object, ...]]) -> str | None:
    for name, value in params.items():
        if name in defaults and value is not None and value not in defaults[name]:
            return name
    return None
