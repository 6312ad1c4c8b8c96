"""Runs the command, and turns its errors into exit codes."""

import atexit
import gc
import io
import os
import sys

from gardu.errors import ApiError, GarduError, InputError, ServerUnreachable
from gardu.terminal import plain

_EXIT_CODES = {400: 2, 413: 2, 422: 2, 401: 3, 403: 3, 404: 4, 402: 5}


def exit_code_of(error: Exception) -> int:
    if isinstance(error, ApiError) and error.code in ("quota_exceeded", "suspended"):
        return 5
    if isinstance(error, ApiError):
        return _EXIT_CODES.get(error.status, 1)
    if isinstance(error, ServerUnreachable):
        return 6
    return 2 if isinstance(error, InputError) else 1


def main() -> None:
    # Imports make many objects and no garbage. Scanning them takes a quarter of a short command.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    from gardu.cli.tree import build

    for stream in (sys.stdout, sys.stderr):
        # Logs and JSON are UTF-8, whatever the locale says.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        build(sys.argv[1] if sys.argv[1:] else None)(prog_name="gardu")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (GarduError, OSError) as error:
        print(f"error: {plain(str(error))}", file=sys.stderr)
        sys.exit(exit_code_of(error))
