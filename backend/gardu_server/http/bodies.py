"""Reads request bodies: within limits, and with each number as it was typed."""

import json
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute

from gardu.files.text import NotText, decode_text
from gardu.messages import Message
from gardu.spec.fields import TypedFloat
from gardu_server.core.errors import Invalid, TooLarge

MAX_JSON_DEPTH = 16
_TOO_DEEP = Message("http.json_too_deep", limit=MAX_JSON_DEPTH)


async def limited(request: Request, limit_bytes: int) -> AsyncIterator[bytes]:
    """The body's chunks. One that says it is too large is refused before any of it is read."""
    too_large = Message("http.body_too_large", limit_bytes=limit_bytes)
    if int(request.headers.get("Content-Length", 0)) > limit_bytes:
        raise TooLarge(too_large)
    size_bytes = 0
    async for chunk in request.stream():
        size_bytes += len(chunk)
        if size_bytes > limit_bytes:
            raise TooLarge(too_large)
        yield chunk


def parse_json(body: bytes) -> object:
    try:
        value = json.loads(
            decode_text(body), parse_float=TypedFloat, object_pairs_hook=_without_duplicates
        )
    except RecursionError:
        raise Invalid("body", _TOO_DEEP) from None
    except NotText as error:
        raise Invalid("body", Message("http.not_utf8", line=error.line)) from None
    except ValueError as error:
        raise Invalid("body", Message("http.not_json", error=error)) from None
    if _is_deeper(value, MAX_JSON_DEPTH):
        raise Invalid("body", _TOO_DEEP)
    return value


def _is_deeper(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(child, levels - 1) for child in children)


def _without_duplicates(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found:
            raise Invalid(ascii(key[:60])[1:-1], Message("http.duplicate_key"))
        found[key] = value
    return found


class _ParsedRequest(Request):
    def __init__(self, request: Request, body: bytes) -> None:
        # `curl -d` labels JSON as a form. With bearer keys, the label protects nothing.
        headers = [pair for pair in request.scope["headers"] if pair[0] != b"content-type"]
        request.scope["headers"] = [*headers, (b"content-type", b"application/json")]
        super().__init__(request.scope, request.receive)
        self._raw = body
        self._value = parse_json(body) if body else None

    async def body(self) -> bytes:
        return self._raw

    async def json(self) -> object:
        return self._value


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def read_then_handle(request: Request) -> Response:
            # PostgreSQL cannot store or compare text with a NUL.
            if "\0" in request.scope["path"] or b"%00" in request.scope["query_string"]:
                raise Invalid("url", Message("http.nul_in_url"))
            if self.body_field is None:
                return await handle(request)
            limit_bytes = request.app.state.platform.settings.max_body_bytes
            body = b"".join([chunk async for chunk in limited(request, limit_bytes)])
            return await handle(_ParsedRequest(request, body))

        return read_then_handle
