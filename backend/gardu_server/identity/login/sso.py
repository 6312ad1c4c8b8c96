"""OpenID Connect's authorization code flow, with PKCE."""

import hashlib
import hmac
from typing import Any

import httpx
import structlog
from authlib.oauth2.rfc6749.parameters import prepare_grant_uri
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from joserfc import jwt
from joserfc.errors import JoseError
from joserfc.jwk import KeySet
from pydantic import TypeAdapter
from sqlalchemy import select

from gardu.messages import Message
from gardu.spec.fields import Email, Name
from gardu_server.core.errors import Forbidden, NotFound, Unauthenticated, Unavailable
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.settings import Settings
from gardu_server.identity import users
from gardu_server.identity.login import invitations, links, passwords, sign_in
from gardu_server.identity.models import Credential

log = structlog.get_logger()

_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "ES256", "ES384"]
_TIMEOUT_SECONDS = 10
_FAILURES = httpx.HTTPError, JoseError, ValueError, KeyError, TypeError


def authorization_url(settings: Settings, browser_secret: str) -> str:
    """The state, the nonce and the verifier all follow from a secret in the browser's cookie."""
    try:
        with httpx.Client(timeout=_TIMEOUT_SECONDS) as http:
            endpoint = _provider(http, settings)["authorization_endpoint"]
    except _FAILURES as error:
        log.warning("the identity provider is away", error=repr(error))
        raise Unavailable(Message("identity.sso_provider_away")) from None
    url: str = prepare_grant_uri(
        endpoint,
        str(settings.oidc_client_id),
        "code",
        _callback(settings),
        "openid email profile",
        _derived(browser_secret, "state"),
        nonce=_derived(browser_secret, "nonce"),
        code_challenge=create_s256_code_challenge(_derived(browser_secret, "verifier")),
        code_challenge_method="S256",
    )
    return url


def finish(
    platform: Platform, browser_secret: str, state: str, code: str, invitation_token: str
) -> sign_in.Result:
    refusal = Unauthenticated(Message("identity.sso_failed"))
    expected = _derived(browser_secret, "state")
    if not (browser_secret and code and hmac.compare_digest(state.encode(), expected.encode())):
        raise refusal
    try:
        claims = _claims(platform, browser_secret, code)
    except _FAILURES as error:
        log.warning("single sign-on failed", error=repr(error))
        raise refusal from None
    identity = f"{claims['iss']} {claims['sub']}"
    with platform.write() as tx:
        user_id = tx.scalar(select(Credential.user_id).filter_by(oidc_identity=identity))
        person = users.get(tx, user_id) if user_id else _link_account(tx, claims, identity)
        # Any owner can invite any address, so only a newcomer joins without choosing a link.
        must_choose = invitation_token or users.has_access(tx, person.id)
        only_token = invitation_token if must_choose else None
        invited = links.redeem_invitations(tx, person.email, only_token) if person.email else []
        org_ids = [invitations.accept(tx, person, grant) for grant in invited]
        if tx.settings.sign_up and not users.has_access(tx, person.id):
            sign_in.create_own_org(tx, person, person.name)
        return sign_in.after_first_factor(tx, person.id, org_ids[-1] if org_ids else None)


def _link_account(tx: Tx, claims: dict[str, Any], identity: str) -> users.Person:
    """Only an address that the provider vouches for may open an account or an invitation."""
    try:
        email = TypeAdapter[str](Email).validate_python(claims.get("email"))
        name = TypeAdapter[str](Name).validate_python(str(claims.get("name") or email)[:100])
    except ValueError:
        email = name = ""
    if not email or str(claims.get("email_verified")).lower() != "true":
        raise Forbidden(Message("identity.sso_email_unverified"))
    person = users.find_or_add(tx, email, name)
    credential = passwords.credential_to_change(tx, person.id)
    if (credential.oidc_identity or "").startswith(f"{claims['iss']} "):
        raise Forbidden(Message("identity.sso_email_taken"))
    credential.oidc_identity = identity
    return person


def _claims(platform: Platform, browser_secret: str, code: str) -> dict[str, Any]:
    settings, client_id = platform.settings, str(platform.settings.oidc_client_id)
    form = {"grant_type": "authorization_code", "code": code, "redirect_uri": _callback(settings)}
    form["code_verifier"] = _derived(browser_secret, "verifier")
    with httpx.Client(timeout=_TIMEOUT_SECONDS) as http:
        provider, secret = _provider(http, settings), settings.oidc_client_secret
        auth_methods = provider.get("token_endpoint_auth_methods_supported", ())
        if secret and "client_secret_post" not in auth_methods:
            answer = http.post(provider["token_endpoint"], data=form, auth=(client_id, secret))
        else:
            form |= {"client_id": client_id} | ({"client_secret": secret} if secret else {})
            answer = http.post(provider["token_endpoint"], data=form)
        tokens = answer.raise_for_status().json()
        keys = KeySet.import_key_set(http.get(provider["jwks_uri"]).raise_for_status().json())
        claims = jwt.decode(tokens["id_token"], keys, _ALGORITHMS).claims
        jwt.JWTClaimsRegistry(
            now=int(platform.clock().timestamp()),
            leeway=120,
            iss={"essential": True, "value": provider["issuer"]},
            aud={"essential": True, "value": client_id},
            nonce={"essential": True, "value": _derived(browser_secret, "nonce")},
            sub={"essential": True},
            exp={"essential": True},
        ).validate(claims)
        if claims.get("azp", client_id) != client_id:
            raise ValueError("the token was issued to another client")
        if "email" in claims or "userinfo_endpoint" not in provider:
            return claims
        bearer = {"Authorization": f"Bearer {tokens['access_token']}"}
        more = http.get(provider["userinfo_endpoint"], headers=bearer).raise_for_status().json()
        return {**more, **claims} if more["sub"] == claims["sub"] else claims


def _provider(http: httpx.Client, settings: Settings) -> dict[str, Any]:
    if settings.oidc_issuer is None:
        raise NotFound(Message("identity.noun_page"))
    issuer = settings.oidc_issuer.rstrip("/")
    found = dict(http.get(f"{issuer}/.well-known/openid-configuration").raise_for_status().json())
    if str(found["issuer"]).rstrip("/") != issuer:
        raise ValueError(f"it calls itself {found['issuer']!r}")
    return found


def _callback(settings: Settings) -> str:
    return f"{links.public_url(settings)}/sso/callback"


def _derived(browser_secret: str, use: str) -> str:
    return hashlib.sha256(f"{use} {browser_secret}".encode()).hexdigest()
