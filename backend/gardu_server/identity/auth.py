"""Who is calling: the one place that reads `Authorization`."""

from typing import Annotated

from fastapi import APIRouter, Depends
from fastapi.requests import HTTPConnection
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from gardu_server.core.errors import Unauthenticated
from gardu_server.http.routing import Server, new_router
from gardu_server.identity import keys
from gardu_server.identity.permissions import Caller


async def _secret(
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
) -> str:
    if bearer is None:
        raise Unauthenticated("Send your API key in the header 'Authorization: Bearer KEY'.")
    return bearer.credentials


Secret = Annotated[str, Depends(_secret)]


def _caller(connection: HTTPConnection, server: Server, secret: Secret) -> Caller:
    connection.app.state.rate_limit.count(secret, [connection.scope])
    with server.read() as tx:
        caller = keys.authenticate(tx, secret)
    connection.scope["caller_ids"] = caller.ids
    return caller


CurrentCaller = Annotated[Caller, Depends(_caller)]


async def _admin_only(caller: CurrentCaller) -> None:
    caller.require_admin()


def customer_router(tag: str) -> APIRouter:
    return new_router("/v1", tag, Depends(_caller))


def admin_router() -> APIRouter:
    return new_router("/v1/admin", "admin", Depends(_admin_only))
