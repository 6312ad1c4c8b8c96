"""Starts CUDA, or AMD's HIP, on a GPU as a job would: through the node's runtime, as its user.

Nothing of any job takes part, so no customer can sway the verdict.
"""

import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from gardu_agent.hardware import child, memory, memory_patterns
from gardu_agent.hardware.vendor import Gpu, Vendor
from gardu_agent.runtimes.base import Cell, Mount, Runtime
from gardu_agent.storage.workspace import INSIDE

_TIMEOUT_SECONDS = 60
_PAUSE_SECONDS = 2  # The driver may still be freeing what the last job held.
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)
_DRIVERS_DOING = {
    memory_patterns.REFUSED_EXIT_CODE,
    *(-number for number in _CRASHES),
    *(128 + number for number in _CRASHES),  # As a container's shell reports them.
}


def problem(runtime: Runtime, vendor: Vendor, gpu: Gpu) -> str | None:
    """Why it does not start. Raise `OSError` if the runtime could not even try."""
    if _try_once(runtime, vendor, gpu) is None:
        return None
    time.sleep(_PAUSE_SECONDS)
    return _try_once(runtime, vendor, gpu)


def _try_once(runtime: Runtime, vendor: Vendor, gpu: Gpu) -> str | None:
    with tempfile.TemporaryDirectory(prefix="gardu-probe-") as scratch:
        work, env_file = Path(scratch, "work"), Path(scratch, "env")
        work.mkdir()
        env_file.touch()
        if user := runtime.job_user:
            os.chmod(scratch, 0o711)
            os.chown(work, *user)
            os.chown(env_file, *user)
        cell = Cell(
            name=Path(scratch).name,
            command=[sys.executable, "-I", "-S", str(memory.PROGRAM), vendor.api],
            cwd=work,
            env_file=env_file,
            mounts=[Mount(work, INSIDE / "work", True)],
            share=1,
            gpus=[gpu],
            vendor=vendor,
        )
        try:
            runtime.create(cell)
            launch = runtime.launch(cell, vendor.environment([gpu]), None)
            child.output_of(launch.argv, _TIMEOUT_SECONDS, launch.env)
        except child.NoAnswer as error:
            return str(error)
        except child.ChildFailed as error:
            if error.exit_code not in _DRIVERS_DOING:
                raise OSError(None, str(error)) from None
            return str(error)
        finally:
            runtime.clean(cell.name)
    return None
