"""All that an attempt asks of its workload. A kind overrides what differs from these defaults."""

import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gardu.protocol.agent import Failure
from gardu.protocol.splicing import Channel, SocketChannel
from gardu.protocol.streams import Refused, Stream
from gardu_agent.context import AttemptContext


@dataclass(frozen=True)
class Program:
    """What to run."""

    command: str | list[str]
    shims: Path | None = None  # The folder to put first on PATH.
    expands_variables: bool = False  # In an argv list, which no shell reads.
    has_slurm: bool = False  # It gets Slurm's variables.
    secrets: dict[str, str] = field(default_factory=dict, repr=False)  # Masked in the log.


class Workload:
    may_idle = False  # Or it counts as hung once it shows no activity.
    is_service = False  # Nothing but its agent should reach its ports.
    survives_limits = False  # Or it is stopped when a limit costs it one of its processes.
    saves_checkpoints = True
    downloads = True  # While it runs, so it gets its organisation's downloads.
    brings_engine = False  # The server has added an inference engine to its requirements.

    def __init__(self, context: AttemptContext) -> None:
        self._context = context

    @classmethod
    def of(cls, context: AttemptContext) -> "Workload | None":
        """None if the assignment is of another kind."""
        return cls(context)

    async def stage(self) -> None:
        """Fetch its own files, before the folders pass to the job's user."""

    async def prepare(self) -> Program:
        """The last step before the meter starts. It may add mounts and variables to the context."""
        return Program(self._context.assignment.command)

    async def run_beside(self, fail: Callable[[Failure], None]) -> None:
        """Runs in the agent until the command ends, also in an agent that has taken over."""

    @property
    def needs_links(self) -> bool:
        """From its start. Otherwise the node dials only once somebody asks to get in."""
        return False

    def lasting_folder(self) -> Path | None:
        """Where what it installs outlives it, as it sees that. Asked once its volumes are there."""
        return None

    def channel_to(self, connected: socket.socket) -> Channel:
        """For a stream to one of its ports, or to its SSH server."""
        return SocketChannel(connected)

    async def serve_stream(self, stream: Stream) -> None:
        """One that asks for neither a port nor a session."""
        raise Refused("this job has no such way in")

    @property
    def is_serving(self) -> bool:
        return False

    def follow_assignment(self) -> None:
        """The server has sent the assignment again, perhaps changed."""

    def stop(self, grace_seconds: float) -> None:
        self._context.supervisor.stop(grace_seconds)

    def failed_lines(self) -> list[tuple[int, str]]:
        """After a failure: the number and text of the script's line, then of its caller's."""
        return []
