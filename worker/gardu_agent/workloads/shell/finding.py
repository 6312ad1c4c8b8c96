"""What a check of a command can find."""

from dataclasses import dataclass

from gardu_agent.workloads.shell.scripts import Script


class Unrunnable(ValueError):
    """Why a command cannot do what it says, and what to write instead."""


@dataclass(frozen=True)
class Finding:
    cause: Unrunnable
    script: Script
    position: int | None = None
    unless: str | None = None  # A shell test, for what only the job's own environment can tell.
    exit_code: int | None = None  # What running it would have ended with, where that is known.
