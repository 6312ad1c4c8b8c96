"""What a customer is told when a job passes a limit."""

import signal

from gardu.messages import Message
from gardu.protocol.agent import Failure

_KILLED = 128 + signal.SIGKILL


def of_limit(controller: str, limit: int) -> Failure:
    """For what `cgroup.passed_limit` has found."""
    if controller == "pids":
        return Failure(code="process_limit", message=Message("agent.process_limit", limit=limit))
    if controller == "memory":
        message = Message("agent.memory_limit", limit_bytes=limit)
        return Failure(code="out_of_memory", message=message, exit_code=_KILLED)
    message = Message("agent.node_out_of_memory", limit_bytes=limit)
    return Failure(code="node_error", message=message, platform_fault=True)
