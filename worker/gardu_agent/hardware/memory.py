"""The memory test, seen from the agent, which a faulty GPU must not hang or crash."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

from gardu.messages import Message, message_of
from gardu_agent.hardware import child, memory_patterns
from gardu_agent.hardware.vendor import Gpu

PROGRAM = Path(__file__).with_name("memory_patterns.py")
_UNIFIED_LIMIT_MIB = 2048  # Filling memory that the host shares would starve the host.
_START_SECONDS = 60
_SECONDS_PER_GIB = 2  # Enough for reading everything back twice at 1 GiB/s.


def fault(gpu: Gpu, api: Literal["cuda", "hip"], environment: dict[str, str]) -> Message | None:
    limit_mib = gpu.memory_mib or _UNIFIED_LIMIT_MIB
    try:
        child.output_of(
            [sys.executable, "-I", str(PROGRAM), api, str(limit_mib)],
            _START_SECONDS + _SECONDS_PER_GIB * limit_mib // 1024,
            os.environ | environment,
        )
    except child.ChildFailed as error:
        return problem_of(error)
    return None


def problem_of(error: child.ChildFailed) -> Message:
    """Why the program failed."""
    message = message_of(error)
    if error.exit_code == memory_patterns.REFUSED_EXIT_CODE:
        with suppress(KeyError, TypeError, ValueError):  # The driver may have printed last.
            why, params = json.loads(message.params["text"])
            return Message(f"agent.probe_{why}", **params)
    return message
