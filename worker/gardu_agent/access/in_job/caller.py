"""The process that has called one of the job's tools: its variables, and its standard streams."""

import asyncio
import os
import select
import shutil
import signal
import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import NoReturn

PIECE_BYTES = 256 * 1024
SIGNAL_EXIT_CODES = 128  # A shell adds the signal's number to this.


class ToolError(Exception):
    pass


def exit_status(returncode: int) -> int:
    """As a shell gives it. Python's is negative after a signal."""
    return returncode if returncode >= 0 else SIGNAL_EXIT_CODES - returncode


def environment() -> dict[str, str]:
    """Not `os.environ`, to which Python has added a locale."""
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    env = dict(os.fsdecode(entry).partition("=")[::2] for entry in entries if entry)
    if preloaded := env.pop("GARDU_PRELOAD", None):  # See `agent_python.PRELOAD_ASIDE`.
        env["LD_PRELOAD"] = preloaded
    return env


def of_the_image(tool: str) -> str | None:
    # Another node's shims may be on PATH too, where the two share a machine.
    folders = [f for f in os.get_exec_path() if not os.path.exists(f"{f}/../launch_in_job.py")]
    return shutil.which(tool, path=os.pathsep.join(folders))


def leave_to_the_images(tool: str, arguments: list[str]) -> None:
    """Returns only if the image has no such program."""
    if real := of_the_image(tool):
        become(real, [tool, *arguments])


def become(program: str, argv: list[str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them.
        signal.signal(number, signal.SIG_DFL)
    os.execve(program, argv, environment())


def run(tool: str, work: Coroutine[None, None, int], failure_code: int) -> NoReturn:
    """Exit with the work's status, and without waiting for a thread that reads the input."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        code = asyncio.new_event_loop().run_until_complete(work)
    except BrokenPipeError:
        code = SIGNAL_EXIT_CODES + signal.SIGPIPE
    except (ToolError, OSError) as error:
        print(f"[gardu] {tool}: {error}", file=sys.stderr, flush=True)
        code = failure_code
    os._exit(code)


async def read_input() -> bytes:
    def read() -> bytes:
        select.select([0], [], [])  # The caller may have made it non-blocking.
        return os.read(0, PIECE_BYTES)

    return await asyncio.to_thread(read)


def write(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
