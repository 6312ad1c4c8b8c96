"""How a step ends an attempt early."""

from gardu.messages import Message
from gardu.protocol.agent import Failure


class AttemptError(Exception):
    """The attempt fails, and the job's own `retries` would only fail in the same way."""

    def __init__(self, code: str, message: Message, *, platform_fault: bool = False) -> None:
        super().__init__(message)
        self.failure = Failure(
            code=code, message=message, platform_fault=platform_fault, retriable=False
        )


class NodeError(AttemptError):
    """It is not the job's fault, so the job is tried on another node."""

    def __init__(self, message: Message) -> None:
        super().__init__("node_error", message, platform_fault=True)


class Abandoned(Exception):
    """The attempt was stopped or replaced meanwhile."""


def agent_failure(error: Exception) -> Failure:
    message = Message("agent.agent_failed", error=type(error).__name__)
    return Failure(code="node_error", message=message, platform_fault=True)
