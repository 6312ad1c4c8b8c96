"""A background loop that runs when woken, and on a timer in case a wake-up was lost."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import structlog
from sqlalchemy.exc import OperationalError

from gardu_server.core import metrics
from gardu_server.core.platform import Platform

log = structlog.get_logger()

_STUCK_SECONDS = 900
_pass_started_at: dict[str, float] = {}


def stuck() -> list[str]:
    """The loops of this process that have been in one pass for too long."""
    long_ago = time.monotonic() - _STUCK_SECONDS
    return sorted(name for name, since in list(_pass_started_at.items()) if since < long_ago)


@contextmanager
def running_loop(
    platform: Platform, name: str, step: Callable[[], float | None], period_seconds: float
) -> Iterator[None]:
    """Run `step` in a thread, woken by the topic `name`. It may return a shorter pause."""
    woken, stopped = threading.Event(), threading.Event()

    def run() -> None:
        while not stopped.is_set():
            woken.clear()
            pause_seconds = period_seconds
            _pass_started_at[name] = began = time.monotonic()
            with suppress_and_log(name):
                wanted_seconds = step()
                if wanted_seconds is not None:
                    pause_seconds = min(wanted_seconds, period_seconds)
                metrics.LOOP_SUCCEEDED_AT.labels(name).set_to_current_time()
            _pass_started_at.pop(name, None)
            metrics.LOOP_SECONDS.labels(name).observe(time.monotonic() - began)
            if not stopped.is_set():
                woken.wait(pause_seconds)

    # Set at the start, so that a loop which never succeeds shows as stale.
    metrics.LOOP_SUCCEEDED_AT.labels(name).set_to_current_time()
    thread = threading.Thread(target=run, name=name, daemon=True)
    with platform.bus.listen(name, woken.set):
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            woken.set()
            thread.join(10)


@contextmanager
def suppress_and_log(work: str, **subject: str) -> Iterator[None]:
    """Log a failure and go on, so that one bad row cannot stall everyone else's work."""
    try:
        yield
    except OperationalError as error:
        log.warning("the database is away", work=work, error=str(error.orig).partition("\n")[0])
    except Exception:
        metrics.FAILURES.labels(work).inc()
        log.exception("background work failed", work=work, **subject)
