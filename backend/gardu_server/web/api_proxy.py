"""Hands a browser's request to the API in this process, with its session as the key.

So the API's own checks of roles, input and idempotency are the only ones that there are.
"""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import anyio
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Message, Receive, Scope, Send

from gardu_server.core.translation import current_language
from gardu_server.identity import users
from gardu_server.web import cookies
from gardu_server.web.context import Problem, language_of
from gardu_server.web.i18n import gettext

PREFIX = "/ui"
_CHAT = "/openai/v1/chat/completions"
_CONNECTION_KEYS = "type", "asgi", "http_version", "scheme", "server", "client", "state"
_FORWARDED_HEADERS = b"host", b"content-length"


async def call(
    request: Request, method: str, route: str, body: Mapping[str, Any], idempotency_key: str
) -> tuple[Any, Problem | None]:
    data, answer, status = json.dumps(body).encode(), bytearray(), 500
    headers = [(b"host", request.headers.get("host", "").encode("latin-1"))]
    headers += [(b"idempotency-key", idempotency_key.encode())] if idempotency_key else []
    unread: list[Message] = [{"type": "http.request", "body": data}]

    async def receive() -> Message:
        if not unread:
            await anyio.sleep_forever()
        return unread.pop()

    async def send(message: Message) -> None:
        nonlocal status
        status = message.get("status", status)
        answer.extend(message.get("body", b""))

    await request.app(_scope(request, method, unquote(route), b"", headers), receive, send)
    parsed = json.loads(answer or b"{}")
    if status < 400:
        return parsed, None
    by_field = {error["field"]: error["message"] for error in parsed.get("errors", ())}
    return None, Problem(status, by_field or {"": parsed.get("detail", "")})


async def pass_through(scope: Scope, receive: Receive, send: Send) -> None:
    """For downloads, and for the script's uploads and streams."""
    if scope["type"] != "http":
        return await send({"type": "websocket.close"})
    request, route = Request(scope), scope["path"].removeprefix(PREFIX)
    current_language.set(language_of(request))
    is_allowed = route.startswith("/v1/") or route == _CHAT
    if request.method != "GET":
        is_allowed &= cookies.is_genuine(request, request.headers.get("X-CSRF-Token", ""))
    if not is_allowed:
        detail = gettext("This page is out of date. Load it again.")
        return await _plain_error(403, detail)(scope, receive, send)
    status, problem = 200, bytearray()

    async def guarded(message: Message) -> None:
        nonlocal status
        status = message.get("status", status)
        if status >= 400:
            return problem.extend(message.get("body", b""))
        if message["type"] == "http.response.start":  # A job's output is never a page of this site.
            more = (b"content-security-policy", b"sandbox"), (b"cache-control", b"no-store")
            message["headers"] = [*message["headers"], *more]
        return await send(message)

    headers = [pair for pair in scope["headers"] if pair[0] in _FORWARDED_HEADERS]
    inner = _scope(request, request.method, route, scope["query_string"], headers)
    await request.app(inner, receive, guarded)
    if status >= 400:
        parsed = json.loads(problem)
        detail = parsed.get("detail") or parsed["error"]["message"]
        refusal = _plain_error(status, detail)
        refusal.headers["X-Problem-Code"] = parsed.get("code", "")
        await refusal(scope, receive, send)
    return None


def _plain_error(status: int, detail: str) -> Response:
    return PlainTextResponse(detail, status, {"X-Content-Type-Options": "nosniff"})


def _scope(
    request: Request, method: str, route: str, query: bytes, headers: list[tuple[bytes, bytes]]
) -> Scope:
    secret = cookies.read(request, cookies.SESSION)
    secret = users.admin_secret(secret) if route.startswith("/v1/admin/") else secret
    authorization = b"authorization", f"Bearer {secret}".encode()
    language = b"accept-language", current_language.get().encode()
    return {key: request.scope[key] for key in _CONNECTION_KEYS if key in request.scope} | {
        "method": method,
        "path": route,
        "root_path": "",
        "query_string": query,
        "headers": [*headers, authorization, language],
    }
