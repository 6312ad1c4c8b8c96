"""Runs a job as the agent's own user, with no isolation. For trusted users only."""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from gardu_agent.runtimes.base import CommandSpec, Runtime, search_paths
from gardu_agent.supervisor.client import Launch

SYSTEM_PATH = "/usr/local/cuda/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# These describe the machine. Everything else in the agent's environment stays out of the job's.
_INHERITED = ("LD_LIBRARY_PATH", "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "TZ")


def host_environment() -> dict[str, str]:
    """For a job that runs the agent's own software."""
    env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    return env | {"PATH": f"{Path(sys.executable).parent}:{SYSTEM_PATH}"}


def argv_of(command: str | list[str]) -> list[str]:
    if isinstance(command, list):
        return command
    # With a bare name as $0, `cd "$(dirname "$0")"` stays in the job's folder.
    return [shutil.which("bash", path=SYSTEM_PATH) or "/bin/sh", "-c", command, "command"]


class ProcessRuntime(Runtime):
    name = "process"
    is_isolated = False

    def inherited(self, spec: CommandSpec) -> dict[str, str]:
        return host_environment()

    def launch(self, spec: CommandSpec, env: Mapping[str, str], packages: Path | None) -> Launch:
        whole = host_environment() | dict(env)
        for name, folder in search_paths(packages, spec.shims).items():
            whole[name] = f"{folder}:{whole[name]}" if whole.get(name) else folder
        return Launch(argv_of(spec.command), whole)
