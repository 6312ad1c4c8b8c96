"""Runs `hardware/memory_patterns.py` on a GPU, in a child that a faulty one may hang or crash.

Nothing of any job takes part, so no customer can sway the verdict.
"""

import json
import os
import signal
import sys
import time
from contextlib import suppress

from gardu.messages import Message, message_of
from gardu_agent.hardware import child, memory_patterns
from gardu_agent.hardware.vendor import Gpu, Vendor
from gardu_agent.runtimes.base import Runtime, probe_launch

_UNIFIED_LIMIT_MIB = 2048  # Filling memory that the host shares would starve the host.
_SECONDS_PER_GIB = 2  # Enough for reading everything back twice at 1 GiB/s.
_START_SECONDS = 60
_PAUSE_SECONDS = 2  # The driver may still be freeing what the last job held.
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)
_DRIVER_EXIT_CODES = {
    memory_patterns.REFUSED_EXIT_CODE,
    *(-number for number in _CRASHES),
    *(128 + number for number in _CRASHES),  # As a container's shell reports them.
}


def start_problem(runtime: Runtime, vendor: Vendor, gpu: Gpu) -> Message | None:
    """Why CUDA or HIP does not start as it would for a job. `OSError` if it cannot be tried."""
    if _try_once(runtime, vendor, gpu) is None:
        return None
    time.sleep(_PAUSE_SECONDS)
    return _try_once(runtime, vendor, gpu)


def _try_once(runtime: Runtime, vendor: Vendor, gpu: Gpu) -> Message | None:
    command = [sys.executable, "-I", "-S", memory_patterns.__file__, vendor.api]
    try:
        with probe_launch(runtime, command, vendor, [gpu]) as (launch, _):
            child.output_of(launch.argv, _START_SECONDS, launch.env)
    except child.ChildFailed as error:
        if isinstance(error, child.NoAnswer) or error.exit_code in _DRIVER_EXIT_CODES:
            return _problem_of(error)
        raise OSError(None, str(error)) from None
    return None


def memory_problem(vendor: Vendor, gpu: Gpu) -> Message | None:
    """Fill the GPU's memory and read it back."""
    limit_mib = gpu.memory_mib or _UNIFIED_LIMIT_MIB
    command = [sys.executable, "-I", memory_patterns.__file__, vendor.api, str(limit_mib)]
    timeout_seconds = _START_SECONDS + _SECONDS_PER_GIB * limit_mib // 1024
    try:
        child.output_of(command, timeout_seconds, os.environ | vendor.environment([gpu]))
    except child.ChildFailed as error:
        return _problem_of(error)
    return None


def _problem_of(error: child.ChildFailed) -> Message:
    message = message_of(error)
    if error.exit_code == memory_patterns.REFUSED_EXIT_CODE:
        with suppress(KeyError, TypeError, ValueError):  # The driver may have printed last.
            text = message.params["text"]  # A container's is its whole output, in one line.
            why, params = json.loads(text[text.rindex('["') :])
            return Message(f"agent.probe_{why}", **params)
    return message
