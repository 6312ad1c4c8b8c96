"""Tells the user which extra a command needs."""

from importlib.util import find_spec

from gardu.errors import GarduError

_MODULES = {
    "agent": ("psutil", "pynvml", "structlog", "websockets"),
    "server": ("alembic", "celery", "fastapi", "pynvml", "sqlalchemy", "uvicorn"),
    "train": ("torch",),
}


def require(*extras: str) -> None:
    if any(find_spec(module) is None for extra in extras for module in _MODULES[extra]):
        raise GarduError(
            f"this command needs more than the client; install gardu[{','.join(extras)}] "
            "from the wheel, folder or git URL that gardu came from"
        )
