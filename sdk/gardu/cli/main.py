"""Chooses how much of the program a command needs, and turns errors into exit codes."""

import io
import os
import sys
from importlib import import_module

from gardu.cli.terminal import plain
from gardu.errors import ApiError, GarduError, InputError, ServerUnreachable

_EXIT_CODES = {400: 2, 413: 2, 422: 2, 401: 3, 403: 3, 404: 4, 402: 5}


def exit_code_of(error: Exception) -> int:
    if isinstance(error, ApiError):
        return (
            5 if error.code in ("quota_exceeded", "suspended") else _EXIT_CODES.get(error.status, 1)
        )
    if isinstance(error, ServerUnreachable):
        return 6
    return 2 if isinstance(error, InputError) else 1


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        # Logs and JSON are UTF-8, whatever the locale says.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        _run(sys.argv[1:])
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (GarduError, OSError) as error:
        print(f"error: {plain(str(error))}", file=sys.stderr)
        sys.exit(exit_code_of(error))


def _run(arguments: list[str]) -> None:
    from gardu.cli import glance

    if glance.ps(arguments):
        return
    # httpx would load a command line of its own, with Rich and Pygments.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    if arguments[:1] == ["agent"]:  # It stays for months, so it loads no other command.
        import typer

        app = typer.Typer(pretty_exceptions_enable=False)
        import_module("gardu_agent.cli").register(app, app)
    else:
        app = import_module("gardu.cli.tree").build()
    app(prog_name="gardu")
