"""Inside a single-use pod, which Kubernetes isolates: the job is another user than the agent."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from gardu_agent.runtimes.base import Cell, Launch, Runtime, Unusable, as_user, gpu_files
from gardu_agent.runtimes.process import SYSTEM_PATH, argv_of


class PodRuntime(Runtime):
    name = "pod"
    hides_gpus = False
    is_single_use = True

    def probe(self) -> None:
        if "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise Unusable("the pod runtime is the kubernetes provider's own", "choose another")
        if not (self.job_user and shutil.which("setpriv", path=SYSTEM_PATH)):
            raise Unusable("the pod needs root and setpriv", "build from deploy/job.Dockerfile")

    def inherited(self, cell: Cell) -> dict[str, str]:
        return {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("GARDU_", "KUBERNETES_"))
        }

    def launch(self, cell: Cell, env: Mapping[str, str], packages: Path | None) -> Launch:
        self._write_env(cell, env, packages)
        become = as_user(self.job_user or (0, 0), gpu_files(cell))
        enter = ["/bin/sh", "-c", '. "$0"; exec "$@"', str(cell.env_file)]
        return Launch([*become, *enter, *argv_of(cell.command)], self.inherited(cell))
