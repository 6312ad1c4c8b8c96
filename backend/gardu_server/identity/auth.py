"""What a route asks for to learn who is calling, and the routers that require a key."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response

from gardu.messages import Message
from gardu_server.core.errors import Unauthenticated
from gardu_server.http import bearer
from gardu_server.http.routing import new_router
from gardu_server.identity import keys
from gardu_server.identity.idempotency import IdempotentRequest, KeyHeader
from gardu_server.identity.permissions import Caller


# These dependencies take the platform and the key from the request, not from dependencies of their
# own, which FastAPI would walk again at each use.
def _caller(request: Request) -> Caller:
    api_key = bearer.token_of(request.scope)
    if not api_key:
        raise Unauthenticated(Message("identity.key_missing"))
    with request.app.state.platform.read() as tx:
        caller = keys.authenticate(tx, api_key)
    request.scope["caller_ids"] = caller.ids
    return caller


CurrentCaller = Annotated[Caller, Depends(_caller)]


async def _idempotency(
    request: Request, response: Response, caller: CurrentCaller, key: KeyHeader = None
) -> IdempotentRequest:
    return IdempotentRequest(request, response, caller, key)


IdempotencyKey = Annotated[IdempotentRequest, Depends(_idempotency)]


async def _admin_only(caller: CurrentCaller) -> None:
    caller.require_admin()


def customer_router(tag: str) -> APIRouter:
    return new_router("/v1", tag, bearer.SCHEME, Depends(_caller))


def admin_router() -> APIRouter:
    return new_router("/v1/admin", "admin", bearer.SCHEME, Depends(_admin_only))
