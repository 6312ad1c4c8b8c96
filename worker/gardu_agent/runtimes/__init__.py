"""A runtime decides how far a job is kept apart from its node. One file a runtime."""

from typing import Protocol

from gardu.errors import InputError
from gardu_agent.runtimes.process import ProcessRuntime


class Runtime(Protocol):
    def wrap(
        self, command: str | list[str], env: dict[str, str]
    ) -> tuple[list[str], dict[str, str]]:
        """The argv and the whole environment that the supervisor is to start."""


def by_name(name: str) -> Runtime:
    if name != "process":
        raise InputError(f"--runtime: this agent has no '{name}' runtime, only 'process'")
    return ProcessRuntime()
