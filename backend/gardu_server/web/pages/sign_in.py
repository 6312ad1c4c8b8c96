"""Signing in and out. See `identity/login/` for the rules."""

from urllib.parse import quote, unquote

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
from gardu_server.web.context import PageContext
from gardu_server.web.i18n import error_text
from gardu_server.web.routing import Audience, PageData, page

_SSO_SECONDS = 600


class _Address(BaseModel):
    email: Email


class _Names(BaseModel):
    name: Name | None = None
    org_name: Name | None = None


@page("/sign-in", "public/sign_in", Audience.ANYONE)
def sign_in(ctx: PageContext, tx: Tx) -> PageData:
    return ctx.redirect(ctx.query.get("next", "/")) if ctx.session and not ctx.problem else {}


@sign_in.on("password")
def with_password(ctx: PageContext) -> Response:
    email, password = _Address.model_validate(ctx.form).email, ctx.field("password")
    return _signed_in(ctx, signing_in.with_password(ctx.platform, email, password, ctx.address))


@page("/sign-in/code", "public/code", Audience.ANYONE)
def second_factor(ctx: PageContext, tx: Tx) -> PageData:
    return {} if cookies.read(ctx.request, cookies.SECOND_FACTOR) else ctx.redirect("/sign-in")


@second_factor.on("code")
def with_code(ctx: PageContext) -> Response:
    token = cookies.read(ctx.request, cookies.SECOND_FACTOR)
    return _signed_in(ctx, signing_in.with_code(ctx.platform, token, ctx.field("code")))


@page("/forgot", "public/ask_for_link", Audience.ANYONE)
def forgot(ctx: PageContext, tx: Tx) -> PageData:
    return {"is_sign_up": False}


@page("/sign-up", "public/ask_for_link", Audience.ANYONE)
def sign_up(ctx: PageContext, tx: Tx) -> PageData:
    return {"is_sign_up": True}


@forgot.on("link")
@sign_up.on("link")
def ask_for_link(ctx: PageContext) -> None:
    email, is_sign_up = _Address.model_validate(ctx.form).email, ctx.path == sign_up.path
    signing_in.ask_for_link(ctx.platform, email, ctx.address, ctx.language, may_sign_up=is_sign_up)
    ctx.result = {"email": email}


@page("/link/{token}", "public/link", Audience.ANYONE)
def link(ctx: PageContext, tx: Tx, token: str) -> PageData:
    """An emailed link waits for a button, since mail scanners open links."""
    grant = links.find(tx, token)
    if grant.purpose == Purpose.SIGN_IN and ctx.request.method == "GET":
        tx.close()
        return follow_link(ctx, token)
    place = accounts.org_name(tx, grant.org_id) if grant.org_id else ctx.settings.seller_name
    return {
        "grant": grant,
        "place": place,
        "needs_password": signing_in.needs_password(tx, grant),
        "needs_sso": signing_in.needs_sso(tx, grant.email),
    }


@link.on("accept")
def follow_link(ctx: PageContext, token: str) -> Response:
    names = _Names.model_validate({key: text for key, text in ctx.form.items() if text.strip()})
    given = signing_in.AccountForm(names.name, ctx.field("password"), names.org_name)
    return _signed_in(ctx, signing_in.with_link(ctx.platform, token, given))


@page("/sso", "public/error", Audience.ANYONE)
def begin_sso(ctx: PageContext, tx: Tx) -> PageData:
    secret = new_secret("sso")
    response = RedirectResponse(sso.authorization_url(ctx.settings, secret), 303)
    cookies.write(ctx.request, response, cookies.SSO, secret, _SSO_SECONDS)
    next_url = quote(ctx.query.get("next", "/"), safe="")
    cookies.write(ctx.request, response, cookies.AFTER_SSO, next_url, _SSO_SECONDS)
    return response


@page("/sso/callback", "public/error", Audience.ANYONE)
def finish_sso(ctx: PageContext, tx: Tx) -> PageData:
    secret, state = cookies.read(ctx.request, cookies.SSO), ctx.query.get("state", "")
    next_url, token = unquote(cookies.read(ctx.request, cookies.AFTER_SSO)), ""
    if next_url.startswith("/link/"):
        next_url, token = "/", next_url.removeprefix("/link/")
    result = sso.finish(ctx.platform, secret, state, ctx.query.get("code", ""), token)
    response = _signed_in(ctx, result, next_url)
    for name in cookies.SSO, cookies.AFTER_SSO:
        cookies.write(ctx.request, response, name, "", 0)
    return response


@page("/preferences", "public/error", Audience.ANYONE)
def preferences(ctx: PageContext, tx: Tx) -> PageData:
    if ctx.problem is None:
        raise NotFound(error_text("page"))
    return {}


@preferences.on("appearance")
def choose_appearance(ctx: PageContext) -> Response:
    response = ctx.redirect(ctx.form.get("_next", "/"))
    for name in cookies.LANGUAGE, cookies.THEME:
        if ctx.form.get(name) in ("id", "en", "light", "dark", "auto"):
            cookies.write(ctx.request, response, name, ctx.form[name], cookies.YEAR_SECONDS)
    return response


@preferences.on("organisation")
def choose_organisation(ctx: PageContext) -> Response:
    with ctx.platform.write() as tx:
        secret = users.open_session(tx, ctx.person.id, ctx.form.get("org_id"), since=ctx.secret)
    return _with_session(ctx, ctx.redirect("/"), secret)


@preferences.on("sign_out")
def sign_out(ctx: PageContext) -> Response:
    with ctx.platform.write() as tx:
        users.close_session(tx, ctx.secret)
    return _with_session(ctx, ctx.redirect("/sign-in"), "")


def _signed_in(ctx: PageContext, result: signing_in.Result, next_url: str = "") -> Response:
    next_url = next_url or ctx.query.get("next", "/")
    if result.session_secret:
        if ctx.secret:
            with ctx.platform.write() as tx:
                users.close_session(tx, ctx.secret)
        response = _with_session(ctx, ctx.redirect(next_url), result.session_secret)
    else:
        response = ctx.redirect(second_factor.path, next_url=next_url)
    token = result.second_factor_token or ""
    seconds = links.LIFETIMES[Purpose.SECOND_FACTOR].seconds if token else 0
    cookies.write(ctx.request, response, cookies.SECOND_FACTOR, token, seconds)
    return response


def _with_session(ctx: PageContext, response: Response, secret: str) -> Response:
    seconds = ctx.settings.session_seconds if secret else 0
    cookies.write(ctx.request, response, cookies.SESSION, secret, seconds)
    return response
