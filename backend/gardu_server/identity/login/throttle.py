"""Counts tries in the database, so that the limit holds across API processes."""

import math
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import delete, update

from gardu.messages import Message
from gardu_server.core.errors import TooMany
from gardu_server.core.ids import hash_secret
from gardu_server.core.platform import Platform, Tx
from gardu_server.identity.models import ThrottleCounter


class Rule(NamedTuple):
    name: str
    limit: int
    period: timedelta


PASSWORD = Rule("password", 5, timedelta(minutes=15))  # For an account, from one address.
PASSWORD_ANYWHERE = Rule("account", 50, timedelta(hours=1))
ADDRESS = Rule("address", 100, timedelta(minutes=15))
CODE = Rule("code", 5, timedelta(minutes=15))
MAIL_TO = Rule("mail to", 5, timedelta(hours=1))
MAIL_FROM = Rule("mail from", 100, timedelta(hours=1))


def count(platform: Platform, *tries: tuple[Rule, str]) -> None:
    """Call it before the try. It commits by itself, so parallel and failed tries all count."""
    with platform.write() as tx:
        for rule, subject in tries:
            count_in(tx, rule, subject)


def count_in(tx: Tx, rule: Rule, subject: str) -> None:
    key = _key(rule, subject)
    tx.insert_if_absent(ThrottleCounter, subject_hash=key, count=0, ends_at=tx.now + rule.period)
    row = tx.get_one(ThrottleCounter, key, with_for_update=True)
    if row.ends_at <= tx.now:
        row.count, row.ends_at = 0, tx.now + rule.period
    if row.count >= rule.limit:
        minutes = math.ceil((row.ends_at - tx.now) / timedelta(minutes=1))
        raise TooMany(Message("identity.too_many_tries", minutes=minutes))
    row.count += 1


def refund(tx: Tx, *tries: tuple[Rule, str]) -> None:
    """A try that succeeded does not count."""
    for rule, subject in tries:
        counted = (
            update(ThrottleCounter)
            .filter_by(subject_hash=_key(rule, subject))
            .where(ThrottleCounter.count > 0)
        )
        tx.change(counted.values(count=ThrottleCounter.count - 1))


def delete_expired(tx: Tx) -> None:
    tx.change(delete(ThrottleCounter).where(ThrottleCounter.ends_at < tx.now - timedelta(days=1)))


def _key(rule: Rule, subject: str) -> str:
    return hash_secret(f"{rule.name} {subject}")  # Users type passwords into the wrong field.
