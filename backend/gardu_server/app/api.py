"""Assembles the ASGI application: middleware, the model gateway, the API and the dashboard."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib.metadata import version
from operator import attrgetter

from anyio import CapacityLimiter
from fastapi import APIRouter, FastAPI
from sqlalchemy import select
from starlette.middleware import Middleware
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.routing import BaseRoute

from gardu.messages import Message
from gardu_server.access import routes as access
from gardu_server.access.links import Links
from gardu_server.access.sites.front import SitesMiddleware
from gardu_server.app import limits, openapi
from gardu_server.billing import routes as billing
from gardu_server.core.errors import Unavailable
from gardu_server.core.platform import Platform
from gardu_server.finance import routes as finance
from gardu_server.fleet import routes as fleet
from gardu_server.http import problems
from gardu_server.http.language import LanguageMiddleware
from gardu_server.http.limits import AddressLimit, RateLimit
from gardu_server.http.tracing import TracingMiddleware
from gardu_server.identity import routes as accounts
from gardu_server.jobs import routes as jobs
from gardu_server.jobs.agents.watchdog import Watchdog
from gardu_server.notifications import routes as notifications
from gardu_server.ops import routes as ops
from gardu_server.serving import routes as serving
from gardu_server.serving import stored_files
from gardu_server.serving.gateway.app import PREFIX, Gateway
from gardu_server.storage import routes as storage
from gardu_server.web import site

_AGENT_THREADS = 8
_operation_id = attrgetter("name")
# A path is tried against them in this order, so the busiest come first.
_ROUTERS = (
    *jobs.ROUTERS,
    *(serving.router, storage.router, storage.volumes, notifications.router),
    *billing.ROUTERS,
    *finance.ROUTERS,
    *accounts.ROUTERS,
    *(serving.keys_router, access.router, stored_files.router),
    *(fleet.admin, serving.admin, storage.admin, ops.admin),
)


@cache
def _routes() -> list[BaseRoute]:
    """Shared by a process's applications, since FastAPI takes a second to work them out."""
    router = APIRouter(generate_unique_id_function=_operation_id)
    for part in _ROUTERS:
        router.include_router(part)
    return router.routes


def _middleware(
    platform: Platform, links: Links, gateway: Gateway, address_limit: AddressLimit
) -> list[Middleware]:
    """Outermost first."""
    rate_limit = RateLimit(platform.settings) if platform.settings.rate_limit_per_second else None
    stack = [
        Middleware(TracingMiddleware),
        Middleware(
            SitesMiddleware, platform, links, gateway.serve_service, rate_limit, address_limit
        ),
        Middleware(LanguageMiddleware),
        # FastAPI's own stands outside all of these, so its 500 would have no id or language.
        Middleware(ServerErrorMiddleware, handler=problems.of_unexpected),
    ]
    if rate_limit:
        stack.append(Middleware(limits.LimitsMiddleware, rate_limit, address_limit))
    return stack


def create_app(platform: Platform, has_started: Callable[[], bool]) -> FastAPI:
    links = Links()
    watchdog, gateway = Watchdog(platform), Gateway(platform, links)
    address_limit = AddressLimit(
        platform.settings.rate_limit_per_second, partial(platform.read_async, limits.valid_hashes)
    )

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.agent_threads = CapacityLimiter(_AGENT_THREADS)
        following = asyncio.create_task(watchdog.follow_event_loop())
        async with gateway.state.running():
            yield
        following.cancel()

    app = FastAPI(
        title="Gardu",
        summary="GPU jobs, billed by the second in Rupiah.",
        version=version("gardu"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=_operation_id,
        middleware=_middleware(platform, links, gateway, address_limit),
    )
    app.state.platform, app.state.watchdog, app.state.gateway = platform, watchdog, gateway
    app.state.address_limit, app.state.links = address_limit, links
    app.openapi = partial(openapi.document, app)  # type: ignore[method-assign]
    problems.install(app)
    app.mount(PREFIX, gateway)  # First, so that a call to a model is matched against no other.
    app.router.routes += _routes()

    @app.get("/healthz", tags=["health"])
    async def check_health() -> dict[str, str]:
        """The process is up."""
        return {"status": "ok"}

    @app.get("/readyz", tags=["health"], responses=problems.PROBLEM_RESPONSES)
    def check_readiness() -> dict[str, str]:
        """The database answers. Redis is not asked: without it Gardu is slower, but right."""
        if not has_started():
            raise Unavailable(Message("http.starting"))
        if gateway.state.is_closing:
            raise Unavailable(Message("http.stopping"))
        with platform.read() as tx:
            tx.execute(select(1))
        return {"status": "ok"}

    site.install(app)
    return app
