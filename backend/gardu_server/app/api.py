"""The ASGI application."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib.metadata import version
from typing import Any

from anyio import CapacityLimiter
from fastapi import APIRouter, FastAPI
from fastapi.routing import APIRoute
from sqlalchemy import select
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from gardu_server.access import routes as notebooks
from gardu_server.billing import routes as billing
from gardu_server.billing.budgets import routes as budgets
from gardu_server.billing.metering import routes as metering
from gardu_server.billing.quotas import routes as quotas
from gardu_server.core.errors import RateLimited, Unavailable
from gardu_server.core.platform import Platform
from gardu_server.finance.invoicing import routes as invoicing
from gardu_server.finance.payments import routes as payments
from gardu_server.finance.reports import routes as reports
from gardu_server.fleet import routes as fleet
from gardu_server.http import openapi, problems, rate_limit, tracing
from gardu_server.http.address_limit import AddressLimit
from gardu_server.http.rate_limit import RateLimit
from gardu_server.identity import routes as accounts
from gardu_server.identity.audit import routes as audit
from gardu_server.identity.login import routes as people
from gardu_server.identity.secrets import routes as secrets
from gardu_server.jobs import data_routes
from gardu_server.jobs import routes as jobs
from gardu_server.jobs.agents import fetches
from gardu_server.jobs.agents import files as agent_files
from gardu_server.jobs.agents import routes as agents
from gardu_server.jobs.agents.watchdog import Watchdog
from gardu_server.jobs.planner import routes as planner
from gardu_server.jobs.reservations import routes as reservations
from gardu_server.notifications import routes as notifications
from gardu_server.serving import key_routes
from gardu_server.serving import routes as serving
from gardu_server.serving.gateway import tunnels
from gardu_server.serving.gateway.app import PREFIX, Gateway
from gardu_server.storage import routes as storage
from gardu_server.storage.volumes import routes as volumes
from gardu_server.web import site

_AGENT_THREADS = 8


class _App(FastAPI):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = super().__call__
        if scope["type"] == "websocket":
            app = partial(self.state.address_limit.guard, app)
        if scope["type"] != "http":
            return await app(scope, receive, send)
        if scope["path"].startswith(f"{PREFIX}/"):
            app, scope["pattern"] = self._call_gateway, PREFIX
        if scope["path"].startswith(("/v1/", f"{PREFIX}/")):
            app = partial(self.state.address_limit.guard, app)
        return await tracing.traced(app, scope, receive, send)

    async def _call_gateway(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self.state.rate_limit.count_without_waiting(rate_limit.secret_of(scope))
        except RateLimited as error:
            await rate_limit.refuse(error, scope, receive, send)
        else:
            await self.state.gateway(scope, receive, send)

    def openapi(self) -> dict[str, Any]:
        return self.openapi_schema or openapi.finished(super().openapi())


@cache
def _routes() -> list[BaseRoute]:
    """Shared by a process's applications, since FastAPI takes a second to work them out."""
    router = APIRouter(generate_unique_id_function=_operation_id)
    for feature in (
        jobs,
        serving,
        storage,
        volumes,
        data_routes,
        secrets,
        reservations,
        billing,
        payments,
        invoicing,
        budgets,
        metering,
        reports,
        planner,
        notifications,
        quotas,
        people,
        accounts,
        key_routes,
        audit,
        agents,
        agent_files,
        fetches,
        tunnels,
        notebooks,
    ):
        router.include_router(feature.router)
    for feature in (
        accounts,
        billing,
        payments,
        invoicing,
        reports,
        quotas,
        people,
        fleet,
        jobs,
        serving,
        reservations,
        metering,
        audit,
    ):
        router.include_router(feature.admin)
    router.include_router(data_routes.volumes_router)
    router.include_router(payments.public)
    router.include_router(fetches.of_agents)
    return router.routes


def _operation_id(route: APIRoute) -> str:
    return route.name


def create_app(platform: Platform, has_started: Callable[[], bool]) -> FastAPI:
    watchdog, gateway = Watchdog(platform), Gateway(platform)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.agent_threads = CapacityLimiter(_AGENT_THREADS)
        async with gateway.memory.running():
            yield

    app = _App(
        title="Gardu",
        summary="GPU jobs, billed by the second in Rupiah.",
        version=version("gardu"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=_operation_id,
    )
    app.state.platform, app.state.watchdog, app.state.gateway = platform, watchdog, gateway
    app.state.rate_limit = RateLimit(platform.settings)
    app.state.address_limit = AddressLimit(platform)
    problems.install(app)
    app.router.routes += _routes()

    @app.get("/healthz", tags=["health"])
    async def check_health() -> dict[str, str]:
        """The process is up."""
        return {"status": "ok"}

    @app.get("/readyz", tags=["health"], responses=problems.PROBLEM_RESPONSES)
    def check_readiness() -> dict[str, str]:
        """The database answers. Redis is not asked: without it Gardu is slower, but right."""
        if not has_started():
            raise Unavailable("The platform is still starting. Try again shortly.")
        if gateway.memory.is_closing:
            raise Unavailable("This process is stopping. Try another.")
        with platform.read() as tx:
            tx.execute(select(1))
        return {"status": "ok"}

    site.install(app)
    return app
