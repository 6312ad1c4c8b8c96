"""One request for a page: who is viewing it, in which language, and what they typed."""

import json
import re
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlencode

from pydantic import BaseModel, ValidationError
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from gardu.errors import ApiError, FieldError, InputError
from gardu.messages import message_of
from gardu.models import Language
from gardu.spec.fields import explain
from gardu_server.core.errors import Forbidden, Invalid
from gardu_server.core.ids import new_secret
from gardu_server.core.paging import PageRequest
from gardu_server.core.platform import Platform
from gardu_server.core.translation import translate
from gardu_server.http.language import negotiate
from gardu_server.identity import users
from gardu_server.identity.permissions import Caller, Permission
from gardu_server.web import cookies
from gardu_server.web.i18n import error_text

current = ContextVar["PageContext"]("page_context")
FLASH = "_flash"  # In the query: the name of a form's result that waits to be shown.
_Input = TypeVar("_Input", bound=BaseModel)


class Problem(NamedTuple):
    status: int
    by_field: Mapping[str, str]  # The empty name is for what belongs to no field.


FAILURES = ApiError, InputError, ValidationError


def problem_of(error: Exception) -> Problem:
    if isinstance(error, ValidationError):
        explained = map(explain, error.errors())
        return Problem(422, {".".join(path): translate(problem) for path, problem in explained})
    if isinstance(error, Invalid | FieldError):
        return Problem(422, {error.field: translate(error.problem)})
    status = error.status if isinstance(error, ApiError) else 422
    return Problem(status, {"": translate(message_of(error))})


class PageContext:
    def __init__(self, request: Request) -> None:
        self.request, self.query = request, request.query_params
        self.platform: Platform = request.app.state.platform
        self.settings, self.path = self.platform.settings, request.url.path
        self.secret = cookies.read(request, cookies.SESSION)
        self.browser_secret = cookies.read(request, cookies.BROWSER) or new_secret("browser")
        self.own_secret = self.secret or self.browser_secret
        self.csrf_token = cookies.csrf_token(self.own_secret)
        self.language = language_of(request)
        theme = cookies.read(request, cookies.THEME)
        self.theme = theme if theme in ("light", "dark") else "auto"
        self.is_done = bool(cookies.read(request, cookies.DONE))
        self.session: users.Session | None = None
        self.is_admin_page = self.path.split("/")[1] == "admin"
        self.is_preview = "_preview" in self.query
        self.form: Mapping[str, str] = {}  # What was submitted, to show again after an error.
        self.problem: Problem | None = None
        self.result: Any = None  # What a form gave that can be shown only once.
        self.placed_errors: set[str] = set()
        self.defaults: dict[str, dict[str, str]] = {}  # Of each form that was rendered, by field.
        self._form_name, self._field_count = "", 0

    @property
    def caller(self) -> Caller:
        session = self.session
        caller = session and (session.admin if self.is_admin_page else session.member)
        if caller is None:
            raise Forbidden(error_text("This page is not for your role."))
        return caller

    @property
    def member(self) -> Caller | None:
        return self.session.member if self.session else None

    @property
    def org_id(self) -> str:
        return self.caller.require(Permission.SEE_ACCOUNT)

    @property
    def person(self) -> users.Person:
        if self.session is None:
            raise Forbidden(error_text("This page is not for your role."))
        return self.session.person

    @property
    def address(self) -> str:
        return self.request.client.host if self.request.client else ""

    @property
    def url(self) -> str:
        return self.url_with()

    @property
    def site_url(self) -> str:
        return self.settings.public_url or str(self.request.base_url).rstrip("/")

    def field(self, name: str) -> str:
        return self.form.get(name, "")

    def may(self, action: str) -> bool:
        return bool(self.member and self.member.may(Permission[action]))

    def may_change(self, member_id: str | None) -> bool:
        """A job or an endpoint may be changed by its creator, and by an owner."""
        is_own = bool(self.member and self.member.member_id == member_id)
        return self.may("MANAGE") or (is_own and self.may("RUN_JOBS"))

    def paging(self, name: str = "cursor", limit: int = 25) -> PageRequest:
        return PageRequest(limit, self.query.get(name) or None)

    def url_with(self, **changes: object) -> str:
        wanted = {**self.query, FLASH: None, **changes}
        query = {key: value for key, value in wanted.items() if value is not None}
        return f"{self.path}?{urlencode(query)}" if query else self.path

    def parse_query(self, model: type[_Input], **defaults: str) -> _Input:
        """Validate the query string, and show it in the page's GET form."""
        self.form = {**defaults, **self.query, "_form": "query"}
        given = {k: v for k, v in self.form.items() if v.strip() and k in model.model_fields}
        return model.model_validate(given)

    def redirect(self, path: str, *, next_url: str = "/", is_done: bool = False) -> Response:
        """Only ever within this site. A sign-in page goes on to `next_url`."""
        if next_url != "/":
            path += f"?{urlencode({'next': next_url})}"
        is_local = re.fullmatch(r"/(?![/\\])[^\\\x00-\x20]*", path)
        response = RedirectResponse(path if is_local else "/", 303)
        if is_done:
            cookies.write(self.request, response, cookies.DONE, "1", 60)
        return response

    def open_form(self, name: str) -> str:
        """The fields that a template renders next are this form's."""
        self._form_name, self.defaults[name] = name, {}
        return ""

    def edit_fields(self, do: str | None) -> dict[str, str]:
        """The hidden fields that `forms.Edit` reads, for a form that PUTs an existing object."""
        if not do or not do.startswith("PUT ") or "{" in do:
            return {}
        if self.was_sent(self._form_name) and "_shown" in self.form:
            return {name: self.field(name) for name in ("_shown", "_conflicts")}
        return {"_shown": json.dumps(self.defaults[self._form_name])}

    def was_sent(self, form: str) -> bool:
        return self.form.get("_form") == form

    def value(self, name: str, default: object) -> str:
        text = "" if default is None else str(default)
        if type(default) is float:  # 1.125 would be refused, as it may mean thousands.
            text = re.sub(r"(\.\d{3})$", r"\g<1>0", f"{default:.15g}")
        self.defaults.setdefault(self._form_name, {})[name] = text
        return self.field(name) if self.was_sent(self._form_name) else text

    def error(self, name: str) -> str | None:
        """The error of this field, or of a key within it."""
        if not (self.problem and self.was_sent(self._form_name)):
            return None
        field = name.partition(":")[0].lstrip("_")
        for path, message in self.problem.by_field.items():
            if path and f"{path}.".startswith(f"{field}."):
                self.placed_errors.add(path)
                return message
        return None

    def new_field_id(self) -> str:
        self._field_count += 1
        return f"f{self._field_count}"


def language_of(request: Request) -> Language:
    """The viewer's choice, or else the browser's, or else Indonesian."""
    chosen = cookies.read(request, cookies.LANGUAGE)
    asked = chosen if chosen in ("id", "en") else request.headers.get("Accept-Language", "")
    return negotiate(asked, default="id")
