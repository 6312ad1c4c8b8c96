"""A background loop that runs when woken, and on a timer in case a wake-up was lost."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import structlog
from sqlalchemy.exc import OperationalError

from gardu_server.core.platform import Platform

log = structlog.get_logger()


@contextmanager
def running_loop(
    platform: Platform, name: str, step: Callable[[], float | None], period_seconds: float
) -> Iterator[None]:
    """Run `step` in a thread, woken by the topic `name`. It may return a shorter pause."""
    woken, stopped = threading.Event(), threading.Event()

    def run() -> None:
        while not stopped.is_set():
            woken.clear()
            pause_seconds = None
            with surviving(name):
                pause_seconds = step()
            if not stopped.is_set():
                woken.wait(
                    period_seconds if pause_seconds is None else min(pause_seconds, period_seconds)
                )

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
def surviving(work: str, **subject: str) -> Iterator[None]:
    """Log a failure and go on, so that one bad row cannot stall everyone else's work."""
    try:
        yield
    except OperationalError as error:
        log.warning("the database is away", work=work, error=str(error.orig).partition("\n")[0])
    except Exception:
        log.exception("background work failed", work=work, **subject)
