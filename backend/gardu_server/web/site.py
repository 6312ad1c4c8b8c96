"""Puts the dashboard, and the API's own page, into the application."""

from importlib import import_module
from importlib.resources import files
from pkgutil import iter_modules

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.staticfiles import StaticFiles

from gardu_server.web import api_proxy, pages, routing, templating

# Swagger UI writes styles into its page.
_DOCS_POLICY = routing.HEADERS["Content-Security-Policy"].replace(
    "style-src 'self'", "style-src 'self' 'unsafe-inline'"
)


def load_pages() -> None:
    """Importing a module of `pages` registers its pages."""
    for module in iter_modules(pages.__path__, f"{pages.__name__}."):
        import_module(module.name)


def install(app: FastAPI) -> None:
    load_pages()
    for page in routing.PAGES:
        app.add_route(page.path, page.serve, ["GET", "POST"], include_in_schema=False)
    app.add_route("/docs", _docs, include_in_schema=False)
    app.mount(api_proxy.PREFIX, api_proxy.pass_through)
    app.mount("/static/swagger", StaticFiles(directory=str(files("fastapi_offline") / "static")))
    app.mount("/static", StaticFiles(directory=templating.STATIC))
    as_json = app.exception_handlers[HTTPException]

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        wants_html = "text/html" in request.headers.get("Accept", "")
        if wants_html and error.status_code == 404 and not request.url.path.startswith("/v1"):
            return await routing.serve_not_found(request)
        return await as_json(request, error)  # type: ignore[misc,no-any-return]


async def _docs(_: Request) -> Response:
    """From this server alone: a script from elsewhere would share the dashboard's origin."""
    html = templating.environment().get_template("public/docs.html").render()
    return HTMLResponse(html, headers=routing.HEADERS | {"Content-Security-Policy": _DOCS_POLICY})
