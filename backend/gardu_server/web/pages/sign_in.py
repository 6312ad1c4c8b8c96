"""Signing in and out. See `people/` for the rules."""

from urllib.parse import quote, unquote, urlencode

from pydantic import BaseModel
from starlette.responses import RedirectResponse, Response

from gardu.spec.fields import Email, Name
from gardu_server.core.errors import NotFound
from gardu_server.core.ids import new_secret
from gardu_server.core.platform import Tx
from gardu_server.identity import accounts, users
from gardu_server.identity.login import links, sso
from gardu_server.identity.login import sign_in as signing_in
from gardu_server.identity.login.links import Purpose
from gardu_server.web import cookies
from gardu_server.web.context import Visit
from gardu_server.web.routing import For, Shown, page

_SSO_SECONDS = 600


class _Address(BaseModel):
    email: Email


class _Names(BaseModel):
    name: Name | None = None
    org_name: Name | None = None


@page("/sign-in", "public/sign_in", For.ANYONE)
def sign_in(v: Visit, _: Tx) -> Shown:
    return v.go(v.query.get("next", "/")) if v.session and not v.problem else {}


@sign_in.on("password")
def with_password(v: Visit) -> Response:
    email, password = _Address.model_validate(v.typed).email, v.typed.get("password", "")
    return _entered(v, signing_in.with_password(v.platform, email, password, v.address))


@page("/sign-in/code", "public/code", For.ANYONE)
def second_factor(v: Visit, _: Tx) -> Shown:
    return {} if cookies.read(v.request, cookies.SECOND_FACTOR) else v.go("/sign-in")


@second_factor.on("code")
def with_code(v: Visit) -> Response:
    token = cookies.read(v.request, cookies.SECOND_FACTOR)
    return _entered(v, signing_in.with_code(v.platform, token, v.typed.get("code", "")))


@page("/forgot", "public/ask_for_link", For.ANYONE)
def forgot(v: Visit, _: Tx) -> Shown:
    return {"is_sign_up": False}


@page("/sign-up", "public/ask_for_link", For.ANYONE)
def sign_up(v: Visit, _: Tx) -> Shown:
    return {"is_sign_up": True}


@forgot.on("link")
@sign_up.on("link")
def ask_for_link(v: Visit) -> None:
    email, is_sign_up = _Address.model_validate(v.typed).email, v.path == sign_up.path
    signing_in.ask_for_link(v.platform, email, v.address, v.language, may_sign_up=is_sign_up)
    v.answer = {"email": email}


@page("/link/{token}", "public/link", For.ANYONE)
def link(v: Visit, tx: Tx, token: str) -> Shown:
    """An emailed one waits for a button, since mail scanners open links."""
    grant = links.look(tx, token)
    if grant.purpose == Purpose.SIGN_IN and v.request.method == "GET":
        tx.close()
        return follow_link(v, token)
    place = accounts.org_name(tx, grant.org_id) if grant.org_id else v.settings.seller_name
    return {
        "grant": grant,
        "place": place,
        "needs_password": signing_in.needs_password(tx, grant),
        "needs_sso": signing_in.needs_sso(tx, grant.email),
    }


@link.on("accept")
def follow_link(v: Visit, token: str) -> Response:
    names = _Names.model_validate({key: text for key, text in v.typed.items() if text.strip()})
    given = signing_in.Newcomer(names.name, v.typed.get("password", ""), names.org_name)
    return _entered(v, signing_in.with_link(v.platform, token, given))


@page("/sso", "public/refusal", For.ANYONE)
def begin_sso(v: Visit, _: Tx) -> Shown:
    secret = new_secret("sso")
    response = RedirectResponse(sso.authorization_url(v.settings, secret), 303)
    cookies.write(v.request, response, cookies.SSO, secret, _SSO_SECONDS)
    following = quote(v.query.get("next", "/"), safe="")
    cookies.write(v.request, response, cookies.AFTER_SSO, following, _SSO_SECONDS)
    return response


@page("/sso/callback", "public/refusal", For.ANYONE)
def finish_sso(v: Visit, _: Tx) -> Shown:
    secret, state = cookies.read(v.request, cookies.SSO), v.query.get("state", "")
    following, token = unquote(cookies.read(v.request, cookies.AFTER_SSO)), ""
    if following.startswith("/link/"):
        following, token = "/", following.removeprefix("/link/")
    entry = sso.finish(v.platform, secret, state, v.query.get("code", ""), token)
    response = _entered(v, entry, following)
    for name in cookies.SSO, cookies.AFTER_SSO:
        cookies.write(v.request, response, name, "", 0)
    return response


@page("/preferences", "public/refusal", For.ANYONE)
def preferences(v: Visit, _: Tx) -> Shown:
    if v.problem is None:
        raise NotFound("page")
    return {}


@preferences.on("looks")
def choose_looks(v: Visit) -> Response:
    response = v.go(v.typed.get("_next", "/"))
    for name in cookies.LANGUAGE, cookies.THEME:
        if v.typed.get(name) in ("id", "en", "light", "dark", "auto"):
            cookies.write(v.request, response, name, v.typed[name], cookies.YEAR_SECONDS)
    return response


@preferences.on("organisation")
def choose_organisation(v: Visit) -> Response:
    with v.platform.write() as tx:
        secret = users.open_session(tx, v.person.id, v.typed.get("org_id"), since=v.secret)
    return _with_session(v, v.go("/"), secret)


@preferences.on("sign_out")
def sign_out(v: Visit) -> Response:
    with v.platform.write() as tx:
        users.close_session(tx, v.secret)
    return _with_session(v, v.go("/sign-in"), "")


def _entered(v: Visit, entry: signing_in.Entry, following: str = "") -> Response:
    following = following or v.query.get("next", "/")
    if entry.session_secret:
        if v.secret:
            with v.platform.write() as tx:
                users.close_session(tx, v.secret)
        response = _with_session(v, v.go(following), entry.session_secret)
    else:
        query = f"?{urlencode({'next': following})}" * (following != "/")
        response = v.go(second_factor.path + query)
    token, lifetime = entry.second_factor_token or "", links.LIFETIMES[Purpose.SECOND_FACTOR]
    cookies.write(v.request, response, cookies.SECOND_FACTOR, token, lifetime.seconds * bool(token))
    return response


def _with_session(v: Visit, response: Response, secret: str) -> Response:
    seconds = v.settings.session_seconds * bool(secret)
    cookies.write(v.request, response, cookies.SESSION, secret, seconds)
    return response
