"""`/openai/v1`, as bare ASGI: a framework's work for each request would be most of its cost."""

import time
from contextlib import suppress

import structlog
from pydantic_core import to_json
from starlette.types import Message, Receive, Scope, Send

from gardu.units import format_bytes
from gardu_server.access.links import Links
from gardu_server.access.sites.proxy import Exchange
from gardu_server.core.platform import Platform
from gardu_server.http import bearer
from gardu_server.identity.keys import Holder
from gardu_server.serving.gateway import errors, parameters
from gardu_server.serving.gateway.admission import Admission
from gardu_server.serving.gateway.engines import ROUTES
from gardu_server.serving.gateway.errors import ClientLeft, OpenAiError
from gardu_server.serving.gateway.proxy import ProxiedRequest, respond
from gardu_server.serving.gateway.routing_table import Target
from gardu_server.serving.gateway.services import Services
from gardu_server.serving.gateway.state import GatewayState

log = structlog.get_logger()

PREFIX = "/openai"
_MODELS = "/v1/models"
_DRAIN_SECONDS = 25


class Gateway:
    def __init__(self, platform: Platform, links: Links) -> None:
        self.state = GatewayState(platform, links)
        self._admission = Admission(self.state, platform.clock)
        self._services = Services(platform, self.state, self._admission)
        self._limit_bytes = platform.settings.max_prompt_bytes
        self._open_requests = 0

    def drain(self) -> None:
        """From another thread: refuse new requests, and give those in flight time to end."""
        self.state.is_closing, deadline = True, time.monotonic() + _DRAIN_SECONDS
        while self._open_requests and time.monotonic() < deadline:
            time.sleep(0.02)

    async def serve_service(self, key_hash: str, endpoint: str, exchange: Exchange) -> None:
        is_awaited = not exchange.is_websocket  # By `drain`. A WebSocket would not end by itself.
        self._open_requests += is_awaited
        try:
            await self._services.serve(key_hash, endpoint, exchange)
        finally:
            self._open_requests -= is_awaited

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
            return
        self._open_requests += 1
        try:
            with suppress(ClientLeft):
                await self._route(scope, receive, send)
        except OpenAiError as error:
            await respond(send, error.status, error.body(), *error.headers)
        except Exception:
            log.exception("the gateway failed")
            failure = OpenAiError(500, "internal", "The gateway failed. Tell the operator.")
            await respond(send, 500, failure.body())
        finally:
            self._open_requests -= 1

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.state.is_closing:
            raise errors.restarting()
        headers = dict(scope["headers"])
        token = bearer.token_of(scope)
        if not token:
            message = "Send your API key in the header 'Authorization: Bearer KEY'."
            raise OpenAiError(401, "invalid_api_key", message)
        holder = await self._admission.holder_of(token)
        method, path = scope["method"], scope["path"].removeprefix(PREFIX).rstrip("/")
        if method == "POST" and path in ROUTES:
            body = await self._read(receive, int(headers.get(b"content-length", 0)))
            await self._proxy(holder, path, body, receive, send)
        elif method == "GET" and path == _MODELS:
            found = sorted(self._admission.targets_of(holder).items())
            listing = {"object": "list", "data": [_model_entry(*pair) for pair in found]}
            await respond(send, 200, to_json(listing))
        elif method == "GET" and path.startswith(f"{_MODELS}/"):
            name = path.removeprefix(f"{_MODELS}/")
            target = await self._admission.target_of(holder, name)
            await respond(send, 200, to_json(_model_entry(name, target)))
        else:
            known = ", ".join([f"GET {_MODELS}", *(f"POST {route}" for route in ROUTES)])
            status = 405 if path in (_MODELS, *ROUTES) else 404
            raise OpenAiError(status, "unknown_url", f"Under {PREFIX} there are only {known}.")

    async def _read(self, receive: Receive, declared_bytes: int) -> bytes:
        pieces: list[Message] = []
        size_bytes = 0
        while max(declared_bytes, size_bytes) <= self._limit_bytes:
            if pieces and not pieces[-1].get("more_body"):
                return b"".join([piece.get("body", b"") for piece in pieces])
            message = await receive()
            pieces.append(message)
            if message["type"] != "http.request":
                raise ClientLeft
            size_bytes += len(message.get("body", b""))
        limit = format_bytes(self._limit_bytes)
        raise OpenAiError(413, "too_large", f"The body is over the limit of {limit}. Send less.")

    async def _proxy(
        self, holder: Holder, route: str, body: bytes, receive: Receive, send: Send
    ) -> None:
        params = parameters.parse(body, route)
        target = await self._admission.target_of(holder, params["model"])
        request = ProxiedRequest(route, params, target, holder.org_id)
        entry = holder.caller.actor, request
        self.state.open_by_key.add(entry)
        try:
            parameters.check_for(target, params)
            await self._admission.admit(holder, target)
            with self._admission.reserving(holder, target, params, len(body)):
                pool = self.state.pools[target.endpoint_id]
                if not pool.replicas:
                    self.state.sync_soon()  # So that the cold start begins now.
                await request.run(pool, receive, send)
        except OpenAiError as error:
            request.counts["errors" if error.status >= 500 else "refused"] = 1
            raise
        finally:
            self.state.open_by_key.remove(entry)
            self._admission.count(holder, target, request.counts)


async def respond_rate_limited(send: Send, message: str) -> None:
    """For the platform's own rate limits, which are applied before the gateway."""
    error = OpenAiError(429, "rate_limit_exceeded", message, retry_seconds=1)
    await respond(send, error.status, error.body(), *error.headers)


def _model_entry(name: str, target: Target) -> dict[str, object]:
    owner = "operator" if target.tariff else "organization"
    return {"id": name, "object": "model", "created": target.created_s, "owned_by": owner}
