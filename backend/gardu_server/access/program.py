"""What a node runs for a job of the kind `notebook`."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from gardu.protocol.agent import SOCKET_NAME


def command(idle_seconds: int) -> list[str]:
    return ["python3", "-c", _source(), SOCKET_NAME, str(idle_seconds)]


def requirements(own: Sequence[str]) -> list[str]:
    """pip downloads nothing if the node or the image has JupyterLab already."""
    is_named = any(re.match(r"jupyterlab(?![\w.-])", line, re.IGNORECASE) for line in own)
    return [*own] if is_named else [*own, "jupyterlab>=4"]


@cache
def _source() -> str:
    return Path(__file__).with_name("lab.py").read_text()
