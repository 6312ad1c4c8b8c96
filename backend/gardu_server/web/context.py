"""One request for a page: who is looking, in which language, and what they typed."""

import json
import re
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlencode

from pydantic import BaseModel, ValidationError
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from gardu.errors import ApiError, InputError
from gardu.models import Language
from gardu.spec.fields import explain
from gardu_server.core.errors import Forbidden, Invalid
from gardu_server.core.ids import new_secret
from gardu_server.core.paging import PageRequest
from gardu_server.core.platform import Platform
from gardu_server.identity import users
from gardu_server.identity.permissions import Caller, Permission
from gardu_server.web import cookies

current = ContextVar["Visit"]("visit")
FLASH = "_flash"  # In the query: the name of an answer that waits to be shown.
_Input = TypeVar("_Input", bound=BaseModel)


class Problem(NamedTuple):
    status: int
    by_field: Mapping[str, str]  # The empty name is for what belongs to no field.


FAILURES = ApiError, InputError, ValidationError


def problem_of(error: Exception) -> Problem:
    if isinstance(error, ValidationError):
        return Problem(
            422, {".".join(path): str(text) for path, text in map(explain, error.errors())}
        )
    if field := getattr(error, "field", None):
        text = str(error.problem) if isinstance(error, Invalid) else str(error).partition(": ")[2]
        return Problem(422, {field: text})
    return Problem(error.status if isinstance(error, ApiError) else 422, {"": str(error)})


class Visit:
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
        self.is_operators = self.path.split("/")[1] == "admin"
        self.is_preview = "_preview" in self.query
        self.typed: Mapping[str, str] = {}
        self.problem: Problem | None = None
        self.answer: Any = None  # What a form gave that can be shown only once.
        self.placed_errors: set[str] = set()
        self.defaults: dict[str, dict[str, str]] = {}  # Of each form that was drawn, by field.
        self._form, self._fields = "", 0

    @property
    def caller(self) -> Caller:
        session = self.session
        caller = session and (session.admin if self.is_operators else session.member)
        if caller is None:
            raise Forbidden("This page is not for your role.")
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
            raise Forbidden("This page is not for your role.")
        return self.session.person

    @property
    def address(self) -> str:
        return self.request.client.host if self.request.client else ""

    @property
    def here(self) -> str:
        return self.url_with()

    @property
    def site_url(self) -> str:
        return self.settings.public_url or str(self.request.base_url).rstrip("/")

    def may(self, action: str) -> bool:
        return bool(self.member and self.member.may(Permission[action]))

    def may_change(self, member_id: str | None) -> bool:
        """A job or an endpoint is its maker's, and the owners'."""
        is_own = bool(self.member and self.member.member_id == member_id)
        return self.may("MANAGE") or (is_own and self.may("RUN_JOBS"))

    def paging(self, name: str = "cursor", limit: int = 25) -> PageRequest:
        return PageRequest(limit, self.query.get(name) or None)

    def url_with(self, **changes: object) -> str:
        wanted = {**self.query, FLASH: None, **changes}
        query = {key: value for key, value in wanted.items() if value is not None}
        return f"{self.path}?{urlencode(query)}" if query else self.path

    def asked(self, model: type[_Input], **defaults: str) -> _Input:
        """The query string, as a form that only reads."""
        self.typed = {**defaults, **self.query, "_form": "query"}
        given = {k: v for k, v in self.typed.items() if v.strip() and k in model.model_fields}
        return model.model_validate(given)

    def go(self, path: str, *, is_done: bool = False) -> Response:
        """Only ever within this site."""
        is_local = re.fullmatch(r"/(?![/\\])[^\\\x00-\x20]*", path)
        response = RedirectResponse(path if is_local else "/", 303)
        if is_done:
            cookies.write(self.request, response, cookies.DONE, "1", 60)
        return response

    def open_form(self, name: str) -> str:
        """The fields that a template draws next are this form's."""
        self._form, self.defaults[name] = name, {}
        return ""

    def edit_fields(self, do: str | None) -> dict[str, str]:
        """Hidden ones, for a form that replaces a known thing. `edits` reads them."""
        if not do or not do.startswith("PUT ") or "{" in do:
            return {}
        if self.was_sent(self._form) and "_shown" in self.typed:
            return {name: self.typed.get(name, "") for name in ("_shown", "_told")}
        return {"_shown": json.dumps(self.defaults[self._form])}

    def was_sent(self, form: str) -> bool:
        return self.typed.get("_form") == form

    def value(self, name: str, default: object) -> str:
        text = "" if default is None else str(default)
        if type(default) is float:  # 1.125 would be refused, as it may mean thousands.
            text = re.sub(r"(\.\d{3})$", r"\g<1>0", f"{default:.15g}")
        self.defaults.setdefault(self._form, {})[name] = text
        return self.typed.get(name, "") if self.was_sent(self._form) else text

    def error(self, name: str) -> str | None:
        plain = name.partition(":")[0].lstrip("_")
        errors = self.problem.by_field if self.problem and self.was_sent(self._form) else {}
        if found := next((k for k in errors if k and f"{k}.".startswith(f"{plain}.")), None):
            self.placed_errors.add(found)
        return errors[found] if found else None

    def new_field_id(self) -> str:
        self._fields += 1
        return f"f{self._fields}"


def language_of(request: Request) -> Language:
    wishes = (
        f"{cookies.read(request, cookies.LANGUAGE)},{request.headers.get('Accept-Language', '')}"
    )
    found = re.search(r"(?:^|,)\s*(id|en)\b", wishes.lower())
    return "en" if found and found[1] == "en" else "id"
