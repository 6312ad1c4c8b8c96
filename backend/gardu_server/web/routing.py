"""What happens around every page: signing in, the form that was posted, and rendering."""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, TypeVar
from urllib.parse import quote

from anyio import to_thread
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from gardu.messages import Message
from gardu_server.core.errors import Conflict, Forbidden, Invalid, NotFound
from gardu_server.core.platform import Tx
from gardu_server.core.translation import current_language
from gardu_server.http.bodies import limited
from gardu_server.identity import users
from gardu_server.identity.login import flashes
from gardu_server.identity.permissions import Permission
from gardu_server.web import api_proxy, cookies, forms, templating
from gardu_server.web.context import FAILURES, FLASH, PageContext, Problem, current, problem_of
from gardu_server.web.i18n import error_text

PageData = dict[str, Any] | Response
_Handler = TypeVar("_Handler", bound=Callable[..., Response | None])
_SHOWN_ONCE = {"api_key", "secret", "token"}
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Audience(Enum):
    ANYONE = auto()
    SIGNED_IN = auto()
    ADMINS = auto()


@dataclass
class Page:
    path: str
    template: str
    audience: Audience | Permission
    read: Callable[..., PageData]
    handlers: dict[str, Callable[..., Response | None]] = field(default_factory=dict)

    def on(self, form: str) -> Callable[[_Handler], _Handler]:
        """For a form that has no route in the API. It returns a response, or sets `ctx.result`."""

        def add(handler: _Handler) -> _Handler:
            self.handlers[form] = handler
            return handler

        return add

    async def serve(self, request: Request) -> Response:
        ctx = await _new_context(request)
        try:
            response = self._check_access(ctx)
        except FAILURES as error:
            response = await to_thread.run_sync(error_page, ctx, error)
        if response is None and request.method == "POST":
            try:
                response = await self._handle_form(ctx)
                if ctx.result is not None:
                    response = await to_thread.run_sync(_flash, ctx)
            except FAILURES as error:
                ctx.problem = problem_of(error)
        return _with_headers(ctx, response or await to_thread.run_sync(self._render, ctx))

    def _check_access(self, ctx: PageContext) -> Response | None:
        if "\0" in ctx.request.scope["path"] or b"%00" in ctx.request.scope["query_string"]:
            raise Invalid("url", error_text("holds a NUL character"))
        if self.audience is Audience.ANYONE:
            return None
        if ctx.session is None:
            return ctx.redirect("/sign-in", next_url=ctx.url)
        if ctx.path == "/" and ctx.member is None:
            return ctx.redirect("/admin")
        if self.audience is Audience.ADMINS:
            ctx.caller.require_admin()
        elif isinstance(self.audience, Permission):
            ctx.caller.require(self.audience)
        return None

    async def _handle_form(self, ctx: PageContext) -> Response | None:
        request = ctx.request
        pieces = [piece async for piece in limited(request, ctx.settings.max_body_bytes)]
        form = forms.parse(b"".join(pieces))
        is_genuine = cookies.is_genuine(request, form.get("_csrf", ""))
        # An expired page gets its text back, but another site must not fill a form in.
        if is_genuine or request.headers.get("Sec-Fetch-Site") in (None, "same-origin"):
            ctx.form = form
        if not is_genuine:
            raise Forbidden(error_text("This page is out of date. Check it, and send it again."))
        if "_preview" in form:
            return None
        if handler := self.handlers.get(form.get("_form", "")):
            return await to_thread.run_sync(lambda: handler(ctx, **request.path_params))
        if "_do" not in form:
            raise Invalid("_do", Message("spec.required"))
        body = await to_thread.run_sync(forms.body_of, form)
        if "_shown" in form:
            body = await to_thread.run_sync(self._merge_edits, ctx, body)
            if ctx.problem:
                return None
        method, route = forms.route_of(form, body)
        key = ctx.field("_idempotency_key")
        answer, ctx.problem = await api_proxy.call(request, method, route, body, key)
        if ctx.problem:
            return None
        if _SHOWN_ONCE & answer.keys():
            ctx.result = answer
            return None
        next_url = form.get("_next", "")  # It may name the answer's fields, as in /jobs/{id}.
        filled = re.sub(r"\{(\w+)\}", lambda name: quote(str(answer.get(name[1]))), next_url)
        return ctx.redirect(filled or ctx.url, is_done="{" not in next_url)

    def _merge_edits(self, ctx: PageContext, body: dict[str, Any]) -> dict[str, Any]:
        """The page is rendered again, unseen, to learn what the form would show now."""
        fresh = PageContext(ctx.request)
        fresh.session = ctx.session
        current.set(fresh)  # Only in this thread's copy of the context.
        self._render(fresh)
        now = fresh.defaults.get(ctx.field("_form"))
        if now is None:
            raise Conflict(error_text("This page is out of date. Check it, and send it again."))
        edit = forms.Edit(ctx.form)
        body = edit.merge(body, now)
        if edit.conflicts:
            ctx.form = {**ctx.form, "_conflicts": edit.conflicts_field}
            ctx.problem = Problem(Conflict.STATUS, edit.errors())
        return body

    def _render(self, ctx: PageContext) -> Response:
        try:
            if ctx.request.method == "GET" and FLASH in ctx.query:
                name = f"{ctx.path} {ctx.query[FLASH]}"
                ctx.result = flashes.take(ctx.platform, ctx.own_secret, name)
            with ctx.platform.read() as tx:
                data = self.read(ctx, tx, **ctx.request.path_params)
                if isinstance(data, Response):
                    return data
                return _render_template(ctx, tx, self.template, data)
        except FAILURES as error:
            return error_page(ctx, error)


PAGES: list[Page] = []


def page(
    path: str, template: str, audience: Audience | Permission
) -> Callable[[Callable[..., PageData]], Page]:
    def add(read: Callable[..., PageData]) -> Page:
        PAGES.append(Page(path, f"{template}.html", audience, read))
        return PAGES[-1]

    return add


def error_page(ctx: PageContext, error: Exception) -> Response:
    ctx.problem = problem_of(error)
    with ctx.platform.read() as tx:
        return _render_template(ctx, tx, "public/error.html", {})


async def serve_not_found(request: Request) -> Response:
    ctx = await _new_context(request)
    error = NotFound(error_text("page"))
    return _with_headers(ctx, await to_thread.run_sync(error_page, ctx, error))


async def _new_context(request: Request) -> PageContext:
    ctx = PageContext(request)
    current.set(ctx)  # Each request is a task, with context variables of its own.
    current_language.set(ctx.language)
    if ctx.secret:
        ctx.session = await ctx.platform.read_async(users.session_of, ctx.secret)
    return ctx


def _flash(ctx: PageContext) -> Response:
    """By way of a redirect, so that a reload neither sends the form again nor shows its result."""
    key = ctx.field("_idempotency_key") or secrets.token_hex(16)
    with ctx.platform.write() as tx:
        flashes.keep(tx, ctx.own_secret, f"{ctx.path} {key}", ctx.result)
    return ctx.redirect(ctx.url_with(**{FLASH: key}))


def _render_template(ctx: PageContext, tx: Tx, template: str, data: dict[str, Any]) -> Response:
    memberships = users.memberships(tx, ctx.person.id) if ctx.session else []
    html = templating.environment().get_template(template).render(data, memberships=memberships)
    return HTMLResponse(html, ctx.problem.status if ctx.problem and not ctx.is_preview else 200)


def _with_headers(ctx: PageContext, response: Response) -> Response:
    response.headers.update(HEADERS)
    if not cookies.read(ctx.request, cookies.BROWSER):
        secret = ctx.browser_secret
        cookies.write(ctx.request, response, cookies.BROWSER, secret, cookies.YEAR_SECONDS)
    if ctx.is_done and response.status_code != 303:
        cookies.write(ctx.request, response, cookies.DONE, "", 0)
    return response
