"""A person's own name, password and second factor."""

import segno
from pydantic import BaseModel
from starlette.responses import Response

from gardu.spec.fields import Name
from gardu_server.core.platform import Tx
from gardu_server.identity import users
from gardu_server.identity.login import passwords, sign_in, two_factor
from gardu_server.web.context import Visit
from gardu_server.web.routing import For, Shown, page


class _Named(BaseModel):
    name: Name


@page("/account", "customer/account", For.PEOPLE)
def account(v: Visit, tx: Tx) -> Shown:
    seed = v.typed.get("_seed", "")[:32] or two_factor.new_seed()
    picture = segno.make(two_factor.app_address(seed, v.person, v.settings.seller_name))
    return {
        "has_password": passwords.hash_of(tx, v.person.id) is not None,
        "needs_sso": sign_in.needs_sso(tx, v.person.email),
        "has_totp": two_factor.is_on(tx, v.person.id),
        "seed": seed,
        "picture": picture.svg_data_uri(scale=4, light="white"),
    }


@account.on("name")
def rename(v: Visit) -> Response:
    name = _Named.model_validate(v.typed).name
    if name != v.typed.get("_shown_name"):  # An old page must not bring an old name back.
        with v.platform.write() as tx:
            users.rename(tx, v.person.id, name)
    return v.go(v.path, is_done=True)


@account.on("password")
def change_password(v: Visit) -> Response:
    current, new = v.typed.get("current_password", ""), v.typed.get("password", "")
    sign_in.change_password(v.platform, v.person, current, new, v.secret)
    return v.go(v.path, is_done=True)


@account.on("totp_on")
def turn_totp_on(v: Visit) -> None:
    sign_in.require_password(v.platform, v.person.id, v.typed.get("current_password", ""))
    with v.platform.write() as tx:
        recovery = two_factor.turn_on(
            tx, v.person.id, v.typed.get("_seed", ""), v.typed.get("code", "")
        )
        users.close_sessions(tx, v.person.id, keep=v.secret)
    v.answer = {"recovery": recovery}


@account.on("totp_off")
def turn_totp_off(v: Visit) -> Response:
    two_factor.check(v.platform, v.person.id, v.typed.get("code", ""))
    with v.platform.write() as tx:
        two_factor.turn_off(tx, v.person.id, v.person.id)
    return v.go(v.path, is_done=True)


@account.on("elsewhere")
def sign_out_elsewhere(v: Visit) -> Response:
    with v.platform.write() as tx:
        users.close_sessions(tx, v.person.id, keep=v.secret)
    return v.go(v.path, is_done=True)
