"""What `prepare` leaves for the engine, and where the engine listens."""

import logging
import os
import socket
from pathlib import Path

from pydantic import Field

from gardu.protocol.agent import SOCKET_NAME
from gardu.train._recipes.prepared import Plan


class ServingPlan(Plan):
    adapters: dict[str, Path] = Field({})  # By the name that requests give.
    highest_rank: int = 0


def bound_socket() -> socket.socket:
    """In the job's own folder, so that only its agent can connect."""
    logging.getLogger("uvicorn.access").addFilter(lambda _: False)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(Path(os.environ["TMPDIR"], SOCKET_NAME)))
    return listener
