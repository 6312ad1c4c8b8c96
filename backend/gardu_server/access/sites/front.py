"""Takes every request for a site before the API can see it, and learns whose it is."""

import html
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlencode

from anyio import to_thread
from sqlalchemy.exc import OperationalError
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from gardu.messages import Message
from gardu_server.access.links import Links
from gardu_server.access.sites import cookies, notebooks, passes
from gardu_server.access.sites.crossing import Crossing
from gardu_server.access.sites.proxy import Exchange, SiteFailed
from gardu_server.core import origins
from gardu_server.core.errors import Forbidden, NotFound, Refusal, Unauthenticated, Unavailable
from gardu_server.core.ids import hash_secret
from gardu_server.core.platform import Platform
from gardu_server.core.translation import current_language, translate
from gardu_server.http import bearer, problems
from gardu_server.http.language import negotiate
from gardu_server.http.limits import AddressLimit, RateLimit

PREFIX = "/services"
_OWN_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",  # Or the site would be told the ticket.
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
}
_URL_CHARACTERS = "/?%:@!$&()*+,;=[]"
# Called with a key's hash, and an endpoint's id or, below the prefix, its name.
ServiceHandler = Callable[[str, str, Exchange], Awaitable[None]]


@dataclass
class SitesMiddleware:
    app: ASGIApp
    platform: Platform
    links: Links
    serve_service: ServiceHandler
    rate_limit: RateLimit | None
    address_limit: AddressLimit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        host = dict(scope["headers"]).get(b"host", b"").decode("latin-1")
        site = origins.site_id_at(self.platform.settings, host)
        if site is None and not scope["path"].startswith(f"{PREFIX}/"):
            return await self.app(scope, receive, send)
        exchange = Exchange(self._crossing(scope, is_below_prefix=site is None), receive, send)
        scope["root_path"] = PREFIX if site is None else "site"  # Its name in the log and metrics.
        current_language.set(
            negotiate(exchange.crossing.request.headers.get("accept-language", ""))
        )
        try:
            await (
                self._below_prefix(exchange) if site is None else self._at_origin(site, exchange)
            )
        except Refusal as error:
            await _refuse(exchange, error)
        except OperationalError:
            await _refuse(exchange, Unavailable(Message("http.database_away")))
        except OSError:
            await _refuse(exchange, SiteFailed(Message("access.site_broke_off")))
        return None

    def _crossing(self, scope: Scope, *, is_below_prefix: bool) -> Crossing:
        request, prefix = HTTPConnection(scope), ""
        path, query = (scope[part].decode("latin-1") for part in ("raw_path", "query_string"))
        if is_below_prefix:
            name, _, rest = path.removeprefix(f"{PREFIX}/").partition("/")
            prefix, path = f"{PREFIX}/{name}", f"/{rest}"
        public_url = self.platform.settings.public_url or ""
        is_secure = scope["scheme"] in ("https", "wss") or public_url.startswith("https:")
        sent = cookies.Cookies("; ".join(request.headers.getlist("cookie")), is_secure=is_secure)
        return Crossing(request, f"{path}?{query}" if query else path, sent, is_secure, prefix)

    async def _below_prefix(self, exchange: Exchange) -> None:
        """No cookie counts here, and a browser cannot add a key to a page that it opens."""
        name = unquote(exchange.crossing.prefix.removeprefix(f"{PREFIX}/"))
        await self._with_key(name, exchange)

    async def _at_origin(self, site_id: str, exchange: Exchange) -> None:
        crossing, settings = exchange.crossing, self.platform.settings
        request = crossing.request
        if not site_id:
            raise NotFound(Message("access.noun_site"))
        if "service-worker" in request.headers:  # It would be handed the next ticket.
            raise Forbidden(Message("access.no_service_workers"))
        if request.scope["path"] == passes.ENTRY_PATH:
            return await self._enter(site_id, exchange)
        site_pass = crossing.cookies.read(cookies.PASS)
        is_own = _is_from(origins.origin_of(settings, site_id), request)
        key_hash = is_own and site_pass and passes.key_hash_in(settings, site_id, site_pass)
        try:
            if key_hash:
                crossing.is_browser = True
                await self._with_pass(key_hash, site_id, exchange)
            elif site_id.startswith(origins.ENDPOINT_PREFIX):
                await self._with_key(site_id, exchange)
            else:
                raise Unauthenticated(Message("access.open_from_dashboard"))
        except Unauthenticated:
            if exchange.status or not _opens_a_page(request):
                raise
            if site_pass and "sec-fetch-site" not in request.headers:  # It would only come back.
                raise Forbidden(Message("access.browser_too_old")) from None
            query = urlencode({"path": crossing.target})
            there = f"{settings.public_url}/open/{site_id}?{query}"
            await exchange.end_with(RedirectResponse(there, 303, _OWN_HEADERS))
        return None

    async def _with_pass(self, key_hash: str, site_id: str, exchange: Exchange) -> None:
        if self.rate_limit:
            self.rate_limit.count_without_waiting(key_hash)
        if site_id.startswith(origins.JOB_PREFIX):
            await notebooks.serve(self.platform, self.links, key_hash, site_id, exchange)
        else:
            await self.serve_service(key_hash, site_id, exchange)

    async def _with_key(self, endpoint: str, exchange: Exchange) -> None:
        scope = exchange.crossing.request.scope
        if not (key := bearer.token_of(scope)):
            raise Unauthenticated(Message("identity.key_missing"))
        await self.address_limit.screen(scope, key)
        if self.rate_limit:
            self.rate_limit.count_without_waiting(key)
        try:
            await self.serve_service(hash_secret(key), endpoint, exchange)
        except Unauthenticated:
            self.address_limit.count_failure(scope, key)
            raise

    async def _enter(self, site_id: str, exchange: Exchange) -> None:
        crossing = exchange.crossing
        ticket = crossing.request.query_params.get("ticket", "")
        await self.address_limit.screen(crossing.request.scope)
        try:
            entry = await to_thread.run_sync(passes.redeem, self.platform, site_id, ticket)
        except Unauthenticated:
            self.address_limit.count_failure(crossing.request.scope, ticket)
            raise
        path = entry.path if entry.path.startswith("/") else "/"
        there = (
            f"{origins.origin_of(self.platform.settings, site_id)}{quote(path, _URL_CHARACTERS)}"
        )
        # A page and not a redirect, so that the next request comes from the site's own origin.
        text = html.escape(translate(Message("access.opening")))
        page = f"<!doctype html><title>Gardu</title><p>{text}"
        lifetime = f"Max-Age={self.platform.settings.session_seconds}"
        headers = {
            "Refresh": f"0; url={there}",
            "Set-Cookie": crossing.cookies.own(cookies.PASS, entry.site_pass, lifetime),
        }
        await exchange.end_with(HTMLResponse(page, headers=_OWN_HEADERS | headers))


def _is_from(origin: str | None, request: HTTPConnection) -> bool:
    """SameSite does not tell sites apart, since they share a domain. These headers do.

    A typed address is no proof, since a browser says the same of wherever that one redirects to.
    """
    if sender := request.headers.get("sec-fetch-site"):
        return sender == "same-origin"
    return request.headers.get("origin") == origin  # A WebSocket has only this one.


def _opens_a_page(request: HTTPConnection) -> bool:
    is_document = request.headers.get("sec-fetch-dest", "document") == "document"
    wants_html = "text/html" in request.headers.get("accept", "")
    return request.scope.get("method") == "GET" and is_document and wants_html


async def _refuse(exchange: Exchange, error: Refusal) -> None:
    response: Response = problems.of_refusal(error)
    if _opens_a_page(exchange.crossing.request):
        response = PlainTextResponse(translate(error.message), error.status)
        if isinstance(error, notebooks.Starting):
            response.headers["Refresh"] = str(error.RETRY_SECONDS)
    response.headers.update(_OWN_HEADERS)
    await exchange.end_with(response, is_site_at_fault=error.status >= 500)
