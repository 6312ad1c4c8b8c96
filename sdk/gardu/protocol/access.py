"""What a stream into a job may ask for. See docs/internals/access.md."""

from enum import Enum

# For people.
SSH = "/ssh"
SERVICE = "/service"  # A replica's engine, or JupyterLab, which is accepted with its token.
STACKS = "/stacks"  # The agent writes a `Stacks`, of inspection.py, and ends the stream.
USAGE = "/usage"  # The same, with a `Usage`.
_PORT = "/port/"

# For the API alone.
PEERS = "/peers"  # It writes the ids of all API processes on a line, whenever they change.
REPLICA = "/replica"  # The agent writes a `ReplicaState`, whenever it changes.
CHECK_HEALTH = b"?"  # On that stream: a request has failed. The agent answers with the state.

DEV_WORK_FOLDER = "work"  # In a dev machine's home. Its sessions start there.

PROCESS_HEADER = "Gardu-Process"  # The id of the API process that an agent has reached.
CONNECTED_HEADER = "Gardu-Connected"  # Those that it has reached already.


class ReplicaState(Enum):
    READY = b"R"
    PAUSED = b"P"
    LEAVING = b"L"  # Paused for good. The gateway closes the stream after its last request.


def port_target(port: int) -> str:
    return f"{_PORT}{port}"


def port_of(target: str) -> int | None:
    digits = target.removeprefix(_PORT) if target.startswith(_PORT) else ""
    is_port = digits.isascii() and digits.isdigit() and len(digits) <= 5 and 0 < int(digits) < 2**16
    return int(digits) if is_port else None


def is_for_people(target: str) -> bool:
    return target in (SSH, SERVICE, STACKS, USAGE) or port_of(target) is not None
