"""Runs a job as the agent's own user, with no isolation. For trusted users only."""

import os
import shutil
import sys
from pathlib import Path

_SYSTEM_PATH = "/usr/local/cuda/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# These describe the machine. Everything else in the agent's environment stays out of the job's.
_INHERITED = (
    "LD_LIBRARY_PATH",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "REQUESTS_CA_BUNDLE",
    "TZ",
    "NCCL_",
)


class ProcessRuntime:
    def __init__(self) -> None:
        self._shell = shutil.which("bash", path=_SYSTEM_PATH) or "/bin/sh"
        self._env = {
            name: value for name, value in os.environ.items() if name.startswith(_INHERITED)
        }
        self._env["PATH"] = f"{Path(sys.executable).parent}:{_SYSTEM_PATH}"

    def wrap(
        self, command: str | list[str], env: dict[str, str]
    ) -> tuple[list[str], dict[str, str]]:
        argv = [self._shell, "-c", command] if isinstance(command, str) else command
        return argv, self._env | env
