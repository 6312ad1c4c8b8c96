"""The metering service: charges running attempts, and stops those that reach a limit."""

from collections.abc import Iterator
from contextlib import contextmanager

from gardu_server.billing import credits
from gardu_server.billing.metering import meters, runway
from gardu_server.core import bus
from gardu_server.core.loop import running_loop, suppress_and_log
from gardu_server.core.platform import Platform
from gardu_server.finance.invoicing import sales, statements
from gardu_server.fleet import capacity
from gardu_server.jobs import attempts, outcomes
from gardu_server.serving.tokens import collect_due
from gardu_server.storage.volumes.billing import charge_due

_BATCH = 500


@contextmanager
def running(platform: Platform) -> Iterator[None]:
    with (
        running_loop(platform, bus.METERING, lambda: meter_due(platform), period_seconds=1),
        running_loop(platform, "storage bill", lambda: charge_due(platform), period_seconds=5),
        running_loop(platform, "token bill", lambda: collect_due(platform), period_seconds=2),
        running_loop(platform, "accounts", lambda: keep_accounts(platform), period_seconds=5),
    ):
        yield


def keep_accounts(platform: Platform) -> None:
    """Do what the passing of time has made due."""
    for chore in (
        credits.expire_due,
        runway.warn_due,
        statements.close_due,
        sales.remind_due,
        capacity.record,
    ):
        with suppress_and_log(chore.__name__):
            chore(platform)


def meter_due(platform: Platform) -> float | None:
    """Advance each meter that is due, and return the seconds until the next one is.

    Any number of processes may do this at once: a meter only ever moves forward, under a lock.
    """
    with platform.read() as tx:
        upcoming = meters.next_due(tx, _BATCH)
    advanced = False
    for attempt_id, due_at in upcoming:
        if (wait_seconds := (due_at - platform.clock()).total_seconds()) > 0:
            return 0 if advanced else wait_seconds
        with suppress_and_log("metering", attempt_id=attempt_id):
            advance(platform, attempt_id)
            advanced = True
    return 0 if advanced else None


def advance(platform: Platform, attempt_id: str) -> None:
    with platform.write() as tx:
        attempt = attempts.lock(tx, attempt_id)
        if limit := meters.advance(tx, attempt_id, attempt.heard_ms):
            attempts.stop(tx, attempt, outcomes.limit_reached(limit))
