"""Charges running attempts, and stops those that reach a limit."""

from gardu_server.billing.metering import meters
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform
from gardu_server.jobs import attempts, outcomes
from gardu_server.jobs.ending import stopping

_BATCH = 500


def meter_due(platform: Platform) -> float | None:
    """Advance each meter that is due, and return the seconds until the next one is.

    Any number of processes may do this at once: a meter only ever moves forward, under a lock.
    """
    with platform.read() as tx:
        upcoming = meters.next_due(tx, _BATCH)
    advanced = False
    for attempt_id, due_at in upcoming:
        wait_seconds = (due_at - platform.clock()).total_seconds()
        if wait_seconds > 0:
            return 0 if advanced else wait_seconds
        with suppress_and_log("metering", attempt_id=attempt_id):
            advance(platform, attempt_id)
            advanced = True
    return 0 if advanced else None


def advance(platform: Platform, attempt_id: str) -> None:
    with platform.write() as tx:
        attempt = attempts.lock(tx, attempt_id)
        if limit := meters.advance(tx, attempt_id, attempt.billed_ms):
            stopping.stop(tx, attempt, outcomes.limit_reached(limit))
