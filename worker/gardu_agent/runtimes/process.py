"""Runs a job as the agent's own user, with no isolation. For trusted users only."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from gardu_agent.runtimes.base import SYSTEM_PATH, CommandSpec, Runtime, search_paths
from gardu_agent.supervisor.client import Launch


def argv_of(command: str | list[str]) -> list[str]:
    if isinstance(command, list):
        return command
    # With a bare name as $0, `cd "$(dirname "$0")"` stays in the job's folder.
    return [shutil.which("bash", path=SYSTEM_PATH) or "/bin/sh", "-c", command, "command"]


class ProcessRuntime(Runtime):
    name = "process"
    is_isolated = False

    def launch(self, spec: CommandSpec, env: Mapping[str, str], layers: Sequence[Path]) -> Launch:
        whole = self.inherited(spec) | dict(env)
        for name, folder in search_paths(layers, spec.shims).items():
            whole[name] = f"{folder}:{whole[name]}" if whole.get(name) else folder
        return Launch(argv_of(spec.command), whole)
