"""Routers, and what their routes ask for."""

from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Query
from fastapi.requests import HTTPConnection
from pydantic import BaseModel

from gardu.models import Page
from gardu_server.core.paging import PageRequest, Rows
from gardu_server.core.platform import Platform
from gardu_server.http.bodies import JsonRoute
from gardu_server.http.problems import PROBLEM_RESPONSES

_Answer = TypeVar("_Answer", bound=BaseModel)


async def _platform(connection: HTTPConnection) -> Platform:
    platform: Platform = connection.app.state.platform
    return platform


CurrentPlatform = Annotated[Platform, Depends(_platform)]


async def _page_request(
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
    cursor: Annotated[str | None, Query(description="The last page's `next_cursor`.")] = None,
) -> PageRequest:
    return PageRequest(limit, cursor)


Paging = Annotated[PageRequest, Depends(_page_request)]


def new_router(prefix: str, tag: str, *guards: Any) -> APIRouter:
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
