"""Signing in by password or link. All but the operator's own link ask for the second factor."""

from typing import NamedTuple

from pydantic import TypeAdapter

from gardu.messages import Message
from gardu.models import Language
from gardu.spec.fields import Email
from gardu_server.core import smtp
from gardu_server.core.errors import Forbidden, Invalid, Unauthenticated
from gardu_server.core.platform import Platform, Tx
from gardu_server.identity import accounts, audit, users
from gardu_server.identity.login import invitations, links, passwords, throttle, two_factor
from gardu_server.identity.login.links import Grant, Purpose
from gardu_server.identity.permissions import SYSTEM, Caller


class Result(NamedTuple):
    """A session, or else the token with which to give the second factor."""

    session_secret: str | None = None
    second_factor_token: str | None = None


class AccountForm(NamedTuple):
    name: str | None = None
    password: str = ""
    org_name: str | None = None


def with_password(platform: Platform, email: str, password: str, address: str) -> Result:
    with platform.read() as tx:
        person = users.with_email(tx, email)
        stored = passwords.hash_of(tx, person.id) if person else None
    # Guesses count against one password, so a new one ends the lockout at every address.
    # A stranger's guesses lock out their own address long before the account itself.
    tries = (
        (throttle.ADDRESS, address),
        (throttle.PASSWORD_ANYWHERE, f"{email} {stored}"),
        (throttle.PASSWORD, f"{address} {email} {stored}"),
    )
    throttle.count(platform, *tries)
    refusal = Unauthenticated(Message("identity.wrong_credentials"))
    if not (passwords.matches(stored, password) and person):
        raise refusal
    with platform.write() as tx:
        throttle.refund(tx, *tries)
        result = after_first_factor(tx, person.id)
        if passwords.credential_to_change(tx, person.id).password_hash != stored:
            raise refusal  # It was reset meanwhile.
        return result


def with_code(platform: Platform, token: str, code: str) -> Result:
    with platform.read() as tx:
        grant = links.find(tx, token)
    if grant.purpose != Purpose.SECOND_FACTOR or grant.user_id is None:
        raise links.Expired
    two_factor.check(platform, grant.user_id, code)
    with platform.write() as tx:
        links.redeem(tx, token)
        return _open_session(tx, grant.user_id, grant.org_id)


def after_first_factor(tx: Tx, user_id: str, org_id: str | None = None) -> Result:
    if two_factor.is_on(tx, user_id):
        grant = Grant(Purpose.SECOND_FACTOR, user_id=user_id, org_id=org_id)
        return Result(second_factor_token=links.issue(tx, grant))
    return _open_session(tx, user_id, org_id)


def ask_for_link(
    platform: Platform, email: str, address: str, language: Language, *, may_sign_up: bool
) -> None:
    """Email a reset or sign-up link. The answer never says whether the address has an account."""
    links.public_url(platform.settings)
    smtp.require_deliverable(email)
    if may_sign_up and not platform.settings.sign_up:
        raise Forbidden(Message("identity.sign_up_closed"))
    throttle.count(platform, (throttle.MAIL_FROM, address), (throttle.MAIL_TO, email))
    with platform.write() as tx:
        person = users.with_email(tx, email)
        if needs_sso(tx, email) or not (person or may_sign_up):
            return
        # Someone who was removed from their last organisation starts again, as a newcomer does.
        if person is None or (tx.settings.sign_up and not users.has_access(tx, person.id)):
            links.queue_email(tx, Grant(Purpose.SIGN_UP, email), language)
        else:
            links.queue_email(tx, Grant(Purpose.RESET, email, person.id), language)


def needs_sso(tx: Tx, email: str | None) -> bool:
    """An emailed link would let someone in whom their identity provider has shut out."""
    person = users.with_email(tx, email) if email and tx.settings.oidc_issuer else None
    return bool(person and passwords.uses_only_sso(tx, person.id))


def needs_password(tx: Tx, grant: Grant) -> bool:
    """An invitation never changes the password of an account that exists."""
    is_new = grant.user_id is None and users.with_email(tx, grant.email) is None
    return is_new or grant.purpose in (Purpose.RESET, Purpose.SIGN_UP)


def with_link(platform: Platform, token: str, form: AccountForm) -> Result:
    with platform.read() as tx:
        grant = links.find(tx, token)
        if grant.purpose != Purpose.SIGN_IN and needs_sso(tx, grant.email):
            raise Forbidden(Message("identity.sso_only"))
        sets_password = needs_password(tx, grant)
    is_closed = grant.purpose == Purpose.SIGN_UP and not platform.settings.sign_up
    if is_closed or grant.purpose == Purpose.SECOND_FACTOR:
        raise links.Expired
    if sets_password and grant.user_id is None and not form.name:
        raise Invalid("name", Message("spec.required"))
    if grant.purpose == Purpose.SIGN_UP and not form.org_name:
        raise Invalid("org_name", Message("spec.required"))
    new_hash = passwords.hashed(form.password, grant.email) if sets_password else None
    with platform.write() as tx:
        links.redeem(tx, token)
        if grant.purpose == Purpose.SIGN_IN:
            return _open_session(tx, str(grant.user_id), grant.org_id)
        person, org_id = users.find_or_add(tx, grant.email, form.name or ""), None
        if grant.purpose == Purpose.SIGN_UP:
            person = person._replace(name=str(form.name))
            users.rename(tx, person.id, person.name)
            org_id = create_own_org(tx, person, str(form.org_name))
        elif grant.purpose in links.INVITATIONS:
            org_id = invitations.accept(tx, person, grant)
            if grant.member_id and not org_id:
                raise links.Expired
        result = after_first_factor(tx, person.id, org_id)
        if new_hash:
            _set_password(tx, person.id, new_hash, result.session_secret)
        return result


def create_own_org(tx: Tx, person: users.Person, name: str) -> str | None:
    owner = accounts.add_org(tx, Caller(person.id, "owner"), name, person.name, person.email)
    return users.join(tx, person, owner.id)


def require_password(platform: Platform, user_id: str, password: str) -> None:
    """Before a change to how someone signs in, if they have a password at all."""
    with platform.read() as tx:
        stored = passwords.hash_of(tx, user_id)
    if stored:
        guess = throttle.PASSWORD, f"{user_id} {stored}"
        throttle.count(platform, guess)
        if not passwords.matches(stored, password):
            raise Invalid("current_password", Message("identity.password_wrong"))
        with platform.write() as tx:
            throttle.refund(tx, guess)


def change_password(
    platform: Platform, person: users.Person, current: str, new: str, session_secret: str
) -> None:
    with platform.read() as tx:
        if passwords.hash_of(tx, person.id) is None:  # Or a stolen session could give itself one.
            raise Forbidden(Message("identity.no_password_yet"))
    require_password(platform, person.id, current)
    new_hash = passwords.hashed(new, person.email)
    with platform.write() as tx:
        _set_password(tx, person.id, new_hash, session_secret)
        links.withdraw(tx, user_id=person.id, purpose=Purpose.SECOND_FACTOR)


def operators_link(tx: Tx, email: str | None, *, org_id: str | None = None, as_admin: bool) -> str:
    """For whoever can open the database. Returns the token."""
    if not as_admin and users.with_email(tx, email) is None:
        raise Invalid("email", Message("identity.unknown_user"))
    person = users.find_or_add(tx, email, (email or "Operator").partition("@")[0])
    if org_id:
        users.join(tx, person, accounts.first_owner(tx, SYSTEM, org_id).id)
    if as_admin:
        users.set_admin(tx, SYSTEM.actor, person.id, is_admin=True)
    return links.issue(tx, Grant(Purpose.SIGN_IN, email, person.id, org_id=org_id))


def operators_link_by_email(tx: Tx, typed_email: str, *, as_admin: bool, drops_totp: bool) -> str:
    try:
        email = TypeAdapter[str](Email).validate_python(typed_email)
    except ValueError:
        raise Invalid("email", Message("core.not_an_email_address")) from None
    token = operators_link(tx, email, as_admin=as_admin)
    if drops_totp:
        two_factor.turn_off(tx, SYSTEM.actor, users.find_or_add(tx, email, email).id)
    return token


def delete_expired(tx: Tx) -> None:
    links.delete_expired(tx)
    throttle.delete_expired(tx)


def _set_password(tx: Tx, user_id: str, new_hash: str, session_secret: str | None) -> None:
    """Every other browser is signed out."""
    passwords.credential_to_change(tx, user_id).password_hash = new_hash
    users.close_sessions(tx, user_id, keep=session_secret or "")
    links.withdraw(tx, user_id=user_id, purpose=Purpose.RESET)
    links.withdraw(tx, email=users.get(tx, user_id).email, purpose=Purpose.SIGN_UP)
    audit.record(tx, user_id, "user.password_set", None, user_id)


def _open_session(tx: Tx, user_id: str, org_id: str | None) -> Result:
    secret = users.open_session(tx, user_id, org_id)
    audit.record(tx, user_id, "user.signed_in", None, user_id)
    return Result(secret)
