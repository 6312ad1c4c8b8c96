"""Log output of the long-running processes: a line of JSON for programs, or text for people."""

import logging
import os
import re
from contextlib import suppress
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

# One for each request and each step of a job. People want them only when they debug.
REQUEST, JOB_MOVED = "request", "job moved"
# Nothing logs a secret on purpose, but an exception's text can hold one.
_SECRETS = re.compile(
    r"(?<=[a-z]_)[0-9a-f]{48}\b|(?<=://)[^\s/@\"]*:[^\s/@\"]+(?=@)|(?<=Bearer )[\w.~+/=-]{8,}"
)


class _Stderr:
    """Drops a line that cannot be written: a full disk must not end a service."""

    def msg(self, line: str) -> None:
        with suppress(OSError):
            os.write(2, f"{_SECRETS.sub('***', line)}\n".encode(errors="replace"))

    debug = info = warning = error = exception = msg


class _FromLibraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        facts: dict[str, Any] = {"exc_info": record.exc_info} if record.exc_info else {}
        level = logging.ERROR if record.levelno > logging.WARNING else logging.WARNING
        try:
            structlog.get_logger().log(level, record.getMessage(), logger=record.name, **facts)
        except Exception:
            self.handleError(record)


def _without_routine(_: object, __: str, event: EventDict) -> EventDict:
    if event["event"] in (REQUEST, JOB_MOVED):
        raise structlog.DropEvent
    return event


def configure(level: str = "info", form: str | None = None) -> None:
    """With no `form`, text on a terminal and JSON elsewhere."""
    logging.basicConfig(level=logging.WARNING, handlers=[_FromLibraries()])
    logging.captureWarnings(True)
    processors: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        # As plain text: a rich traceback would print local variables, keys among them.
        structlog.processors.format_exc_info,
    ]
    if (form or ("text" if os.isatty(2) else "json")).lower() == "json":
        processors.append(structlog.processors.JSONRenderer(default=str))
    else:
        plain = structlog.dev.plain_traceback
        processors.append(structlog.dev.ConsoleRenderer(colors=False, exception_formatter=plain))
        if level.lower() != "debug":
            processors.insert(0, _without_routine)
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _Stderr(),
        cache_logger_on_first_use=True,
    )
