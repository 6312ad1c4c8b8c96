"""A person's own name, password and second factor."""

import segno
from pydantic import BaseModel
from starlette.responses import Response

from gardu.spec.fields import Name
from gardu_server.core.platform import Tx
from gardu_server.identity import users
from gardu_server.identity.login import passwords, sign_in, two_factor
from gardu_server.web.context import PageContext
from gardu_server.web.routing import Audience, PageData, page


class _Named(BaseModel):
    name: Name


@page("/account", "customer/account", Audience.SIGNED_IN)
def account(ctx: PageContext, tx: Tx) -> PageData:
    seed = ctx.field("_seed")[:32] or two_factor.new_seed()
    picture = segno.make(two_factor.app_address(seed, ctx.person, ctx.settings.seller_name))
    return {
        "has_password": passwords.hash_of(tx, ctx.person.id) is not None,
        "needs_sso": sign_in.needs_sso(tx, ctx.person.email),
        "has_totp": two_factor.is_on(tx, ctx.person.id),
        "seed": seed,
        "picture": picture.svg_data_uri(scale=4, light="white"),
    }


@account.on("name")
def rename(ctx: PageContext) -> Response:
    name = _Named.model_validate(ctx.form).name
    if name != ctx.form.get("_shown_name"):  # An old page must not bring an old name back.
        with ctx.platform.write() as tx:
            users.rename(tx, ctx.person.id, name)
    return ctx.redirect(ctx.path, is_done=True)


@account.on("password")
def change_password(ctx: PageContext) -> Response:
    current, new = ctx.field("current_password"), ctx.field("password")
    sign_in.change_password(ctx.platform, ctx.person, current, new, ctx.secret)
    return ctx.redirect(ctx.path, is_done=True)


@account.on("totp_on")
def turn_totp_on(ctx: PageContext) -> None:
    sign_in.require_password(ctx.platform, ctx.person.id, ctx.field("current_password"))
    with ctx.platform.write() as tx:
        recovery = two_factor.turn_on(tx, ctx.person.id, ctx.field("_seed"), ctx.field("code"))
        users.close_sessions(tx, ctx.person.id, keep=ctx.secret)
    ctx.result = {"recovery": recovery}


@account.on("totp_off")
def turn_totp_off(ctx: PageContext) -> Response:
    two_factor.check(ctx.platform, ctx.person.id, ctx.field("code"))
    with ctx.platform.write() as tx:
        two_factor.turn_off(tx, ctx.person.id, ctx.person.id)
    return ctx.redirect(ctx.path, is_done=True)


@account.on("elsewhere")
def sign_out_elsewhere(ctx: PageContext) -> Response:
    with ctx.platform.write() as tx:
        users.close_sessions(tx, ctx.person.id, keep=ctx.secret)
    return ctx.redirect(ctx.path, is_done=True)
