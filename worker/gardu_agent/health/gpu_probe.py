"""Starts CUDA, or AMD's HIP, on a GPU as a job would: through the node's runtime, as its user.

Nothing of any job takes part, so no customer can sway the verdict.
"""

import signal
import sys
import time

from gardu.messages import Message
from gardu_agent.hardware import child, memory, memory_patterns
from gardu_agent.hardware.vendor import Gpu, Vendor
from gardu_agent.runtimes.base import Runtime, probe_launch

_TIMEOUT_SECONDS = 60
_PAUSE_SECONDS = 2  # The driver may still be freeing what the last job held.
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)
_DRIVER_EXIT_CODES = {
    memory_patterns.REFUSED_EXIT_CODE,
    *(-number for number in _CRASHES),
    *(128 + number for number in _CRASHES),  # As a container's shell reports them.
}


def problem(runtime: Runtime, vendor: Vendor, gpu: Gpu) -> Message | None:
    """Why it does not start. Raise `OSError` if the runtime could not even try."""
    if _try_once(runtime, vendor, gpu) is None:
        return None
    time.sleep(_PAUSE_SECONDS)
    return _try_once(runtime, vendor, gpu)


def _try_once(runtime: Runtime, vendor: Vendor, gpu: Gpu) -> Message | None:
    command = [sys.executable, "-I", "-S", str(memory.PROGRAM), vendor.api]
    try:
        with probe_launch(runtime, command, vendor, [gpu]) as (launch, _):
            child.output_of(launch.argv, _TIMEOUT_SECONDS, launch.env)
    except child.ChildFailed as error:
        if isinstance(error, child.NoAnswer) or error.exit_code in _DRIVER_EXIT_CODES:
            return memory.problem_of(error)
        raise OSError(None, str(error)) from None
    return None
