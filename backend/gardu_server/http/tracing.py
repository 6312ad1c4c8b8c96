"""Gives each request an id, a line in the log and a place in the metrics."""

import re
import secrets
import time
from dataclasses import dataclass

import structlog
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gardu import service_log
from gardu_server.core import metrics

log = structlog.get_logger()

_HEADER = b"x-request-id"
_USABLE_ID = re.compile(rb"[A-Za-z0-9._-]{8,64}")
_METHODS = {"GET", "HEAD", "POST", "PUT", "DELETE"}
_UNLOGGED = {"/healthz", "/readyz", "/static"}


@dataclass
class TracingMiddleware:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The dashboard hands this state on, so that its own call of the API is not counted twice.
        if scope["type"] != "http" or scope.setdefault("state", {}).get("is_traced"):
            return await self.app(scope, receive, send)
        scope["state"]["is_traced"] = True
        given = dict(scope["headers"]).get(_HEADER, b"")
        request_id = given.decode() if _USABLE_ID.fullmatch(given) else secrets.token_hex(12)
        # Each request is a task with a context of its own, so nothing needs undoing.
        structlog.contextvars.bind_contextvars(request_id=request_id)
        began = time.perf_counter()

        async def send_traced(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (_HEADER, request_id.encode())]
                _record(scope, message["status"], time.perf_counter() - began)
            await send(message)

        return await self.app(scope, receive, send_traced)


def _record(scope: Scope, status: int, seconds: float) -> None:
    # The route's pattern and never the path, which can hold a sign-in link or a customer's text.
    mount = scope.get("root_path")  # Such as the gateway's, which has no routes.
    route = getattr(scope.get("route"), "path", mount or "unknown")
    method = scope["method"] if scope["method"] in _METHODS else "other"
    metrics.REQUESTS.labels(method, route, status).inc()
    metrics.REQUEST_SECONDS.labels(route).observe(seconds)
    if route in _UNLOGGED and status < 400:
        return
    ids = dict(scope.get("caller_ids", ()))
    job_id = scope.get("path_params", {}).get("job_id", "")
    if re.fullmatch(r"job_\w{24}", job_id):
        ids["job_id"] = job_id
    facts = {"method": method, "route": route, "status": status}
    log.info(service_log.REQUEST, **ids, **facts, duration_ms=round(seconds * 1000, 1))
