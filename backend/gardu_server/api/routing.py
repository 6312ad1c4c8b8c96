"""Routers, and what their routes ask for."""

from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Query
from fastapi.requests import HTTPConnection
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel

from gardu.models import Page
from gardu_server.accounts import keys
from gardu_server.accounts.access import Caller
from gardu_server.api.bodies import JsonRoute
from gardu_server.api.problems import PROBLEM_RESPONSES
from gardu_server.core.errors import Unauthenticated
from gardu_server.core.paging import Rows, Window
from gardu_server.core.platform import Platform

_Answer = TypeVar("_Answer", bound=BaseModel)


async def _platform(connection: HTTPConnection) -> Platform:
    platform: Platform = connection.app.state.platform
    return platform


async def _secret(
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
) -> str:
    if bearer is None:
        raise Unauthenticated("Send your API key in the header 'Authorization: Bearer KEY'.")
    return bearer.credentials


Server = Annotated[Platform, Depends(_platform)]
Secret = Annotated[str, Depends(_secret)]


def _caller(connection: HTTPConnection, server: Server, secret: Secret) -> Caller:
    connection.app.state.rate_limit.count(secret, [connection.scope])
    with server.read() as tx:
        caller = keys.authenticate(tx, secret)
    connection.scope["caller_ids"] = caller.ids
    return caller


async def _window(
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
    cursor: Annotated[str | None, Query(description="The last page's `next_cursor`.")] = None,
) -> Window:
    return Window(limit, cursor)


Who = Annotated[Caller, Depends(_caller)]
Paged = Annotated[Window, Depends(_window)]


async def _admin_only(caller: Who) -> None:
    caller.require_admin()


def customer_router(tag: str) -> APIRouter:
    return _router("/v1", tag, Depends(_caller))


def admin_router() -> APIRouter:
    return _router("/v1/admin", "admin", Depends(_admin_only))


def open_router(tag: str) -> APIRouter:
    """For routes that take no key."""
    return _router("/v1", tag)


def _router(prefix: str, tag: str, *guards: Any) -> APIRouter:
    return APIRouter(
        prefix=prefix,
        tags=[tag],
        dependencies=guards,
        responses=PROBLEM_RESPONSES,
        route_class=JsonRoute,
    )


def page(rows: Rows[Any], answer: type[_Answer]) -> Page[_Answer]:
    return Page(
        items=[answer.model_validate(row) for row in rows.items], next_cursor=rows.next_cursor
    )
