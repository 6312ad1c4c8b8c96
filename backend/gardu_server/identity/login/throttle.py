"""Counts tries in the database, so that the limit holds across API processes."""

import math
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import delete, update

from gardu_server.core.errors import TooMany
from gardu_server.core.ids import hash_secret
from gardu_server.core.platform import Platform, Tx
from gardu_server.identity.login.models import Tries


class Rule(NamedTuple):
    name: str
    most: int
    period: timedelta


PASSWORD = Rule("password", 5, timedelta(minutes=15))  # For an account, from one address.
PASSWORD_ANYWHERE = Rule("account", 50, timedelta(hours=1))
ADDRESS = Rule("address", 100, timedelta(minutes=15))
CODE = Rule("code", 5, timedelta(minutes=15))
MAIL_TO = Rule("mail to", 5, timedelta(hours=1))
MAIL_FROM = Rule("mail from", 100, timedelta(hours=1))


def count(platform: Platform, *tries: tuple[Rule, str]) -> None:
    """Before the try and on its own, so that many at once cannot pass and a failure is kept."""
    with platform.write() as tx:
        for rule, subject in tries:
            take(tx, rule, subject)


def take(tx: Tx, rule: Rule, subject: str) -> None:
    key = _key(rule, subject)
    tx.insert_if_absent(Tries, subject_hash=key, count=0, ends_at=tx.now + rule.period)
    row = tx.get_one(Tries, key, with_for_update=True)
    if row.ends_at <= tx.now:
        row.count, row.ends_at = 0, tx.now + rule.period
    if row.count >= rule.most:
        minutes = math.ceil((row.ends_at - tx.now) / timedelta(minutes=1))
        raise TooMany(f"Too many tries. Try again in {minutes} min.")
    row.count += 1


def forgive(tx: Tx, *tries: tuple[Rule, str]) -> None:
    """A try that succeeded does not count."""
    for rule, subject in tries:
        counted = update(Tries).filter_by(subject_hash=_key(rule, subject)).where(Tries.count > 0)
        tx.change(counted.values(count=Tries.count - 1))


def forget_old(tx: Tx) -> None:
    tx.change(delete(Tries).where(Tries.ends_at < tx.now - timedelta(days=1)))


def _key(rule: Rule, subject: str) -> str:
    return hash_secret(f"{rule.name} {subject}")  # People type passwords into the wrong field.
