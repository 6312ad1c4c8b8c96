"""Gives each request an id, a line in the log and a place in the metrics."""

import re
import secrets
import time

import structlog
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gardu import service_log
from gardu_server.core import metrics

log = structlog.get_logger()

_HEADER = b"x-request-id"
_USABLE_ID = re.compile(rb"[A-Za-z0-9._-]{8,64}")
_METHODS = {"GET", "HEAD", "POST", "PUT", "DELETE"}
_UNLOGGED = {"/healthz", "/readyz", "/static"}


async def traced(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    # The dashboard hands this state on, so that its own call of the API is not counted twice.
    if (state := scope.setdefault("state", {})).get("is_traced"):
        return await app(scope, receive, send)
    state["is_traced"] = True
    given = next((value for name, value in scope["headers"] if name == _HEADER), b"")
    request_id = given.decode() if _USABLE_ID.fullmatch(given) else secrets.token_hex(12)
    # Each request is a task with a context of its own, so nothing needs undoing.
    structlog.contextvars.bind_contextvars(request_id=request_id)
    began = time.perf_counter()

    async def noting(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message.get("headers", ()), (_HEADER, request_id.encode())]
            _note(scope, message["status"], time.perf_counter() - began)
        await send(message)

    return await app(scope, receive, noting)


def _note(scope: Scope, status: int, seconds: float) -> None:
    # The route's pattern and never the path, which can hold a sign-in link or a customer's text.
    route = scope.get("pattern") or getattr(scope.get("route"), "path", "unknown")
    method = scope["method"] if scope["method"] in _METHODS else "other"
    metrics.REQUESTS.labels(method, route, status).inc()
    metrics.REQUEST_SECONDS.labels(route).observe(seconds)
    if route not in _UNLOGGED or status >= 400:
        facts = dict(scope.get("caller_ids", ()))
        if re.fullmatch(r"job_\w{24}", job_id := scope.get("path_params", {}).get("job_id", "")):
            facts["job_id"] = job_id
        duration_ms = round(seconds * 1000, 1)
        facts |= {"method": method, "route": route, "status": status, "duration_ms": duration_ms}
        log.info(service_log.REQUEST, **facts)
