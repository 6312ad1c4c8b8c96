"""Says in words why a command ended badly."""

import signal

from gardu.protocol import Failure
from gardu_agent.supervision import Status

SHUTDOWN = Failure(code="node_lost", message="the node is shutting down.", platform_fault=True)
VANISHED = Failure(
    code="node_lost",
    message="the job's processes vanished; the node may have restarted.",
    platform_fault=True,
)
DISK_FULL = Failure(
    code="disk_full", message="the disk is full. Write less, or clean up as you go."
)


def diagnose(status: Status) -> Failure | None:
    if status.ended_ns is None:
        return VANISHED
    if status.trouble:
        return DISK_FULL if status.trouble == "disk_full" else SHUTDOWN
    if status.interrupted or not status.exit_code:
        return None
    message = f"the command exited with code {status.exit_code}"
    if status.exit_code - 128 in set(signal.Signals):
        message += f" ({signal.Signals(status.exit_code - 128).name})"
    return Failure(code="job_failed", message=f"{message}.")
