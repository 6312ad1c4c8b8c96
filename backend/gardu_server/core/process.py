"""What each long-running server process does around its services."""

import gc
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def tune_the_interpreter() -> None:
    # Imports and a long queue's snapshot make many objects, and next to no cycles.
    gc.set_threshold(50_000)
    # After each SQL statement, a request waits this long to get the GIL from a busy thread.
    sys.setswitchinterval(0.001)


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """An event that SIGTERM, SIGINT or SIGHUP sets. A second such signal ends the process."""
    requested = threading.Event()

    def request_stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        requested.set()

    # A signal that is ignored, as under nohup, stays ignored.
    numbers = [n for n in (signal.SIGINT, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, request_stop) for number in (signal.SIGTERM, *numbers)}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def idle_until(stop: threading.Event, log_line: str | None = None) -> None:
    import structlog  # The CLI imports this module without the extras.

    if log_line:
        structlog.get_logger().info(log_line)
    gc.freeze()  # A full collection of everything imported would pause requests for 100 ms.
    while not stop.wait(0.5):  # A signal that lands on another thread does not end a plain wait.
        pass
