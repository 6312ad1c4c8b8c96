"""The media in a request to a shared model: no URL or path is opened, and no cache is shared."""

import re
from collections.abc import Collection
from typing import Any

from gardu_server.serving.gateway import errors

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


def require_inline(params: dict[str, Any], allowed_domains: Collection[str]) -> None:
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
        raise errors.invalid(param, problem)


def _require_encoded_audio(param: str, audio: dict[str, Any]) -> None:
    """With no format, `transformers serve` takes the data for a URL or a path."""
    data = audio.get("data")
    if not isinstance(data, str) or _DATA_URL.match(data):
        return
    if ":" in data or not audio.get("format"):
        raise errors.invalid(param, "has an input_audio that is not base64 data with its format")
