"""Inside a single-use pod, which Kubernetes isolates: the job is another user than the agent."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from gardu.messages import Message
from gardu_agent.runtimes.base import SYSTEM_PATH, CommandSpec, Runtime, Unusable, as_user
from gardu_agent.runtimes.process import argv_of
from gardu_agent.supervisor.client import Launch


class PodRuntime(Runtime):
    name = "pod"
    hides_gpus = False
    is_single_use = True

    def probe(self) -> None:
        if "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise Unusable(Message("agent.not_in_a_pod"), Message("agent.choose_another_runtime"))
        if not (self.job_user and shutil.which("setpriv", path=SYSTEM_PATH)):
            raise Unusable(Message("agent.pod_needs_root"), Message("agent.build_the_job_image"))

    def inherited(self, spec: CommandSpec) -> dict[str, str]:
        return {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("GARDU_", "KUBERNETES_"))
        }

    def launch(self, spec: CommandSpec, env: Mapping[str, str], packages: Path | None) -> Launch:
        self._write_env(spec, env, packages)
        become = as_user(self.job_user or (0, 0), spec.gpu_files)
        enter = ["/bin/sh", "-c", '. "$0"; exec "$@"', str(spec.env_file)]
        return Launch([*become, *enter, *argv_of(spec.command)], self.inherited(spec))
