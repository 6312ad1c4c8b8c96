"""Runs a program that talks to a GPU's driver, and so may never come back."""

import subprocess
from collections.abc import Mapping
from contextlib import suppress

from gardu.errors import GarduError
from gardu.messages import Message, message_of, verbatim


class ChildFailed(GarduError):
    """Its text is the program's last line, or else how it ended."""

    def __init__(self, message: Message, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code  # Negative for a signal.


class NoAnswer(ChildFailed):
    pass


def output_of(argv: list[str], timeout_seconds: float, env: Mapping[str, str] | None = None) -> str:
    try:
        process = subprocess.Popen(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise ChildFailed(message_of(error)) from None
    try:
        output, complaints = process.communicate(timeout=timeout_seconds)
    except subprocess.TimeoutExpired:
        process.kill()
        # subprocess.run would wait for ever here: a process stuck in a driver outlives SIGKILL.
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=1)
        raise NoAnswer(Message("agent.no_answer", seconds=timeout_seconds)) from None
    code = process.returncode
    if code < 0:
        raise ChildFailed(Message("agent.killed_by_signal", signal=-code), code)
    if code:
        last_line = complaints.strip().rpartition("\n")[2] or " ".join(output.split())
        exited = Message("agent.exit_code", exit_code=code)
        raise ChildFailed(verbatim(last_line[:300]) if last_line else exited, code)
    return output
