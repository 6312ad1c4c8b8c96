"""What happens around every page: signing in, the form that was posted, and the drawing."""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from anyio import to_thread
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from gardu_server.core.errors import Conflict, Forbidden, Invalid
from gardu_server.core.platform import Tx
from gardu_server.http.bodies import limited
from gardu_server.identity import users
from gardu_server.identity.login import flashes
from gardu_server.identity.permissions import Permission
from gardu_server.web import api_proxy, cookies, edits, forms, templating
from gardu_server.web.context import FAILURES, FLASH, Problem, Visit, current, problem_of

Shown = dict[str, Any] | Response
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


class For(Enum):
    ANYONE = auto()
    PEOPLE = auto()
    ADMINS = auto()


@dataclass
class Page:
    path: str
    template: str
    audience: For | Permission
    read: Callable[..., Shown]
    handlers: dict[str, Callable[..., Response | None]] = field(default_factory=dict)

    def on(self, form: str) -> Callable[[_Handler], _Handler]:
        """For a form that has no route in the API. It returns a response, or sets `answer`."""

        def add(handler: _Handler) -> _Handler:
            self.handlers[form] = handler
            return handler

        return add

    async def serve(self, request: Request) -> Response:
        visit = await _arrive(request)
        try:
            response = self._turn_away(visit)
        except FAILURES as error:
            response = await to_thread.run_sync(refusal_page, visit, error)
        if response is None and request.method == "POST":
            try:
                response = await self._take_form(visit)
                if visit.answer is not None:
                    response = await to_thread.run_sync(_flash, visit)
            except FAILURES as error:
                visit.problem = problem_of(error)
        return _finished(visit, response or await to_thread.run_sync(self._draw, visit))

    def _turn_away(self, visit: Visit) -> Response | None:
        if "\0" in visit.request.scope["path"] or b"%00" in visit.request.scope["query_string"]:
            raise Invalid("url", "holds a NUL character")
        if self.audience is For.ANYONE:
            return None
        if visit.session is None:
            return visit.go(
                "/sign-in" + f"?{urlencode({'next': visit.here})}" * (visit.here != "/")
            )
        if visit.path == "/" and visit.member is None:
            return visit.go("/admin")
        if self.audience is For.ADMINS:
            visit.caller.require_admin()
        elif isinstance(self.audience, Permission):
            visit.caller.require(self.audience)
        return None

    async def _take_form(self, visit: Visit) -> Response | None:
        request = visit.request
        pieces = [piece async for piece in limited(request, visit.settings.max_body_bytes)]
        form = forms.parse(b"".join(pieces))
        if request.headers.get("Sec-Fetch-Site") in (None, "same-origin"):
            visit.typed = form
        if not cookies.is_genuine(request, form.get("_csrf", "")):
            raise Forbidden("This page is out of date. Check it, and send it again.")
        if "_preview" in form:
            return None
        if handler := self.handlers.get(form.get("_form", "")):
            return await to_thread.run_sync(lambda: handler(visit, **request.path_params))
        if "_do" not in form:
            raise Invalid("_do", "is required")
        body = await to_thread.run_sync(forms.body_of, form)
        if "_shown" in form:
            body = await to_thread.run_sync(self._edited, visit, form, body)
            if visit.problem:
                return None
        method, route = forms.route_of(form, body)
        answer, visit.problem = await api_proxy.call(
            request, method, route, body, form.get("_once")
        )
        if visit.problem:
            return None
        if _SHOWN_ONCE & answer.keys():
            visit.answer = answer
            return None
        following = re.sub(
            r"\{(\w+)\}", lambda key: quote(str(answer.get(key[1]))), form.get("_next", "")
        )
        return visit.go(following or visit.here, is_done="{" not in form.get("_next", ""))

    def _edited(self, visit: Visit, form: dict[str, str], body: dict[str, Any]) -> dict[str, Any]:
        """The page is drawn anew, unseen, to learn what the form would show now."""
        fresh = Visit(visit.request)
        fresh.session = visit.session
        current.set(fresh)  # Only in this thread's copy of the context.
        self._draw(fresh)
        if (now := fresh.defaults.get(form.get("_form", ""))) is None:
            raise Conflict("This page is out of date. Check it, and send it again.")
        edit = edits.Edit(form)
        body = edit.applied(body, now)
        if edit.conflicts:
            visit.typed = form | {"_told": edit.told}
            said = {name: edits.describe_conflict(value) for name, value in edit.conflicts.items()}
            visit.problem = Problem(Conflict.STATUS, said)
        return body

    def _draw(self, visit: Visit) -> Response:
        try:
            if visit.request.method == "GET" and FLASH in visit.query:
                name = f"{visit.path} {visit.query[FLASH]}"
                visit.answer = flashes.take(visit.platform, visit.own_secret, name)
            with visit.platform.read() as tx:
                shown = self.read(visit, tx, **visit.request.path_params)
                if isinstance(shown, Response):
                    return shown
                return _drawn(visit, tx, self.template, shown)
        except FAILURES as error:
            return refusal_page(visit, error)


PAGES: list[Page] = []


def page(
    path: str, template: str, audience: For | Permission
) -> Callable[[Callable[..., Shown]], Page]:
    def add(read: Callable[..., Shown]) -> Page:
        PAGES.append(Page(path, f"{template}.html", audience, read))
        return PAGES[-1]

    return add


def refusal_page(visit: Visit, error: Exception) -> Response:
    visit.problem = problem_of(error)
    with visit.platform.read() as tx:
        return _drawn(visit, tx, "public/refusal.html", {})


async def page_of_error(request: Request, error: Exception) -> Response:
    visit = await _arrive(request)
    return _finished(visit, await to_thread.run_sync(refusal_page, visit, error))


async def _arrive(request: Request) -> Visit:
    current.set(visit := Visit(request))  # Each request is a task, with a context of its own.
    if visit.secret:
        visit.session = await visit.platform.read_async(users.session_of, visit.secret)
    return visit


def _flash(visit: Visit) -> Response:
    """By way of a redirect, so that a reload neither sends the form again nor shows its answer."""
    once = visit.typed.get("_once") or secrets.token_hex(16)
    with visit.platform.write() as tx:
        flashes.keep(tx, visit.own_secret, f"{visit.path} {once}", visit.answer)
    return visit.go(visit.url_with(**{FLASH: once}))


def _drawn(visit: Visit, tx: Tx, template: str, shown: dict[str, Any]) -> Response:
    places = users.memberships(tx, visit.person.id) if visit.session else []
    html = templating.environment().get_template(template).render(shown, memberships=places)
    return HTMLResponse(
        html, visit.problem.status if visit.problem and not visit.is_preview else 200
    )


def _finished(visit: Visit, response: Response) -> Response:
    response.headers.update(HEADERS)
    if not cookies.read(visit.request, cookies.BROWSER):
        secret = visit.browser_secret
        cookies.write(visit.request, response, cookies.BROWSER, secret, cookies.YEAR_SECONDS)
    if visit.is_done and response.status_code != 303:
        cookies.write(visit.request, response, cookies.DONE, "", 0)
    return response
