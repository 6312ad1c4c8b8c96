"""The second factor: an authenticator app's codes, and recovery codes for when it is lost."""

import hmac
import re
import secrets

import pyotp

from gardu.messages import Message
from gardu_server.core import vault
from gardu_server.core.errors import Conflict, Invalid
from gardu_server.core.ids import hash_secret
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.recovery import journal
from gardu_server.identity import audit, users
from gardu_server.identity.login import passwords, throttle
from gardu_server.identity.models import Credential

_STEP_SECONDS, _RECOVERY_CODES = 30, 8


def is_on(tx: Tx, user_id: str) -> bool:
    credential = tx.get(Credential, user_id)
    return bool(credential and credential.sealed_totp)


def new_seed() -> str:
    return pyotp.random_base32()


def app_address(seed: str, person: users.Person, issuer: str) -> str:
    return pyotp.TOTP(seed).provisioning_uri(name=person.email or person.name, issuer_name=issuer)


def turn_on(tx: Tx, user_id: str, seed: str, code: str) -> list[str]:
    """Returns the recovery codes."""
    credential = passwords.credential_to_change(tx, user_id)
    if credential.sealed_totp:
        raise Conflict(Message("identity.two_factor_on_already"))
    step = _step_of(tx, seed, _normalised(code), 0) if re.fullmatch("[A-Z2-7]{32}", seed) else None
    if step is None:
        raise Invalid("code", Message("identity.code_wrong"))
    recovery = [secrets.token_hex(8) for _ in range(_RECOVERY_CODES)]
    credential.sealed_totp = vault.seal(tx.settings, user_id, {"seed": seed})
    credential.last_totp_step = step
    credential.recovery_hashes = list(map(hash_secret, recovery))
    audit.record(tx, user_id, "user.totp_on", None, user_id)
    return ["-".join(re.findall("....", text)) for text in recovery]


def turn_off(tx: Tx, actor: str, user_id: str) -> None:
    credential = passwords.credential_to_change(tx, user_id)
    credential.sealed_totp, credential.recovery_hashes = None, []
    audit.record(tx, actor, "user.totp_off", None, user_id)


def check(platform: Platform, user_id: str, code: str) -> None:
    """Each code works once."""
    throttle.count(platform, (throttle.CODE, user_id))
    with platform.write() as tx:
        credential, code = passwords.credential_to_change(tx, user_id), _normalised(code)
        sealed = credential.sealed_totp
        seed = vault.unseal(tx.settings, user_id, sealed)["seed"] if sealed else new_seed()
        used = hash_secret(code)
        if used in credential.recovery_hashes:
            credential.recovery_hashes = [h for h in credential.recovery_hashes if h != used]
            journal.record(tx, "recovery_code.used", f"{user_id}/{used}")
        elif step := _step_of(tx, seed, code, credential.last_totp_step):
            credential.last_totp_step = step
        else:
            raise Invalid("code", Message("identity.code_wrong"))
        throttle.refund(tx, (throttle.CODE, user_id))


def _normalised(code: str) -> str:
    return re.sub(r"[^0-9a-z]", "", code.lower())


def _step_of(tx: Tx, seed: str, code: str, last_step: int) -> int | None:
    """The time step whose code this is. A phone's clock may be a step off."""
    now = int(tx.now.timestamp()) // _STEP_SECONDS
    steps = range(max(now - 1, last_step + 1), now + 2)
    return next((s for s in steps if hmac.compare_digest(pyotp.HOTP(seed).at(s), code)), None)
