"""Applies the address limit and the key's rate limit to every request and WebSocket of the API."""

from collections.abc import Collection
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gardu.protocol.agent import UNKNOWN_NODE_CLOSE_CODE
from gardu_server.core.errors import RateLimited
from gardu_server.core.platform import Tx
from gardu_server.core.translation import translate
from gardu_server.fleet import joining
from gardu_server.http import bearer, problems
from gardu_server.http.limits import AddressLimit, RateLimit
from gardu_server.identity import keys
from gardu_server.serving.gateway.app import PREFIX, respond_rate_limited

_API, _AGENTS, _GATEWAY = "/v1/", "/v1/agent/", f"{PREFIX}/"
# A header says nothing about these, so only their failures are limited here.
_SECRET_IN_BODY = "/v1/agent/join", "/v1/gateways/midtrans/notifications"


def valid_hashes(tx: Tx, secret_hashes: Collection[str]) -> set[str]:
    """Those of API keys, nodes' credentials and join tokens."""
    return {*keys.holders(tx, secret_hashes), *joining.known_secrets(tx, secret_hashes)}


@dataclass
class LimitsMiddleware:
    app: ASGIApp
    rate_limit: RateLimit
    address_limit: AddressLimit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        if not path.startswith((_API, _GATEWAY)):
            return await self.app(scope, receive, send)
        token = bearer.token_of(scope)
        try:
            if path not in _SECRET_IN_BODY:
                await self.address_limit.screen(scope, token)
            if token and path.startswith(_GATEWAY):
                self.rate_limit.count_without_waiting(token)
            elif token and not path.startswith(_AGENTS):
                await self.rate_limit.count(token)
        except RateLimited as error:
            return await _refuse(error, scope, receive, send)
        has_answered = is_replaced = False

        async def send_counting_failures(message: Message) -> None:
            nonlocal has_answered, is_replaced
            if _rejects_token(message, has_answered):
                refusal = self.address_limit.count_failure(scope, token)
                if refusal and scope["type"] == "http":
                    is_replaced = True
                    await _refuse(refusal, scope, receive, send)
            has_answered = True
            if not is_replaced:
                await send(message)

        return await self.app(scope, receive, send_counting_failures)


def _rejects_token(message: Message, has_answered: bool) -> bool:
    if message["type"] == "websocket.close":
        return not has_answered or message.get("code") == UNKNOWN_NODE_CLOSE_CODE
    return message.get("status") == 401


async def _refuse(error: RateLimited, scope: Scope, receive: Receive, send: Send) -> None:
    """In the shape that the route's own errors have."""
    if scope["type"] == "http" and scope["path"].startswith(_GATEWAY):
        await respond_rate_limited(send, translate(error.message))
    else:
        await problems.of_refusal(error)(scope, receive, send)
