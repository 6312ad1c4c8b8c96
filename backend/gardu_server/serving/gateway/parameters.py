"""Reads a request, and refuses what its engine would ignore or misread.

A shared model opens no URL or path for a request's media, and shares no cache between customers.
"""

import re
from collections.abc import Collection
from typing import Any

from pydantic_core import from_json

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
# Engines differ in how they read a part: vLLM goes by these keys, whatever its `type` says.
_MEDIA_KEYS = frozenset(
    {"url", "uri", "path", "image", "images", "audio", "audios", "video", "videos", "input_audio"}
)
_MEDIA_SUFFIXES = ("_url", "_urls", "_path", "image_data", "audio_data", "video_data")
# Only read as text, and free to have any of those keys.
_TEXT_KEYS = frozenset(
    {"tools", "functions", "tool_calls", "response_format", "structured_outputs"}
    | {"metadata", "annotations", "documents"}
)
_DATA_URL = re.compile(r"data:[^,]*,", re.IGNORECASE)
# So narrow that no two URL parsers disagree about the host.
_WEB_URL = re.compile(r"https?://([a-z0-9.-]+)(:[0-9]+)?(/|\Z)")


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
        _require_inline_media(params, target.media_domains)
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


def _require_inline_media(params: dict[str, Any], allowed_domains: Collection[str]) -> None:
    for param, value in params.items():
        waiting = [(param, value)]
        while waiting:
            key, found = waiting.pop()
            if key in _TEXT_KEYS:
                continue
            if isinstance(found, list):
                waiting += [(key, item) for item in found]
            elif isinstance(found, dict):
                waiting += found.items()
                if key == "input_audio":
                    _require_encoded_audio(param, found)
            elif isinstance(found, str) and (key in _MEDIA_KEYS or key.endswith(_MEDIA_SUFFIXES)):
                _require_allowed(param, found, allowed_domains)


def scope_uuids(found: object, org_id: str) -> None:
    """vLLM caches a picture under its part's `uuid`, for all callers and with no salt."""
    if isinstance(found, list):
        for item in found:
            scope_uuids(item, org_id)
    elif isinstance(found, dict):
        if found.get("uuid") is not None:
            found["uuid"] = f"{org_id}/{found['uuid']}"
        scope_uuids(found.get("content"), org_id)


def _require_allowed(param: str, url: str, allowed_domains: Collection[str]) -> None:
    on_web = _WEB_URL.match(url)
    if not (_DATA_URL.match(url) or (on_web and on_web[1] in allowed_domains)):
        problem = "names a URL or a path, which a shared model does not open; send a data: URL"
        raise invalid(param, problem)


def _require_encoded_audio(param: str, audio: dict[str, Any]) -> None:
    """With no format, `transformers serve` takes the data for a URL or a path."""
    data = audio.get("data")
    if not isinstance(data, str) or _DATA_URL.match(data):
        return
    if ":" in data or not audio.get("format"):
        raise invalid(param, "has an input_audio that is not base64 data with its format")
