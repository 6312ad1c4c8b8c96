"""Inside a single-use pod, which Kubernetes isolates: the job is another user than the agent."""

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from gardu.messages import Message
from gardu.protocol.agent import Assignment, Failure, MissingProtection, Protection
from gardu_agent.hardware.vendor import Gpu
from gardu_agent.runtimes.base import SYSTEM_PATH, CommandSpec, Runtime, Unusable, as_user, files_of
from gardu_agent.runtimes.isolation import account_lines
from gardu_agent.runtimes.process import argv_of
from gardu_agent.supervisor.client import Launch


class PodRuntime(Runtime):
    name = "pod"
    hides_gpus = False
    is_single_use = True
    # The kubelet kills a pod that is over its disk limit 2 seconds after SIGTERM. An agent that
    # reported a shutdown meanwhile would have that refunded.
    leaving_delay_seconds = 3

    def probe(self) -> None:
        if "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise Unusable(Message("agent.not_in_a_pod"), Message("agent.choose_another_runtime"))
        if not (self.job_user and shutil.which("setpriv", path=SYSTEM_PATH)):
            raise Unusable(Message("agent.pod_needs_root"), Message("agent.build_the_job_image"))

    def missing_protections(self) -> list[MissingProtection]:
        """Kubernetes gives them, and the worker has tried whether its network does."""
        if not os.environ.get("GARDU_POD_NETWORK_IS_OPEN"):
            return []
        reason, fix = Message("agent.pod_network_is_open"), Message("agent.see_the_pool")
        lacking = Protection.NETWORK, Protection.GANG_NETWORK
        return [MissingProtection(protection=one, reason=reason, fix=fix) for one in lacking]

    def name_nodes(self, job: Assignment) -> None:
        """The kubelet has made this file for the pod alone, also on the host's network."""
        with open("/etc/hosts", "a") as hosts:
            for rank, address in enumerate(job.node_addresses or ["127.0.0.1"]):
                hosts.write(f"\n{ip_address(address)} node-{rank}\n")

    def name_user(self, spec: CommandSpec) -> None:
        """In the pod's own copy of its image's files. A later command may have another home."""
        if not (self.job_user and spec.home):
            return
        for name, line in account_lines(self.job_user, spec.home).items():
            file = Path("/etc", name)
            with suppress(OSError):  # A cluster may make the image read-only. Most jobs still run.
                file.write_bytes(line.encode() + file.read_bytes())

    def with_memory_limit(self, failure: Failure) -> Failure:
        """For a process that the kernel has killed. Under cgroup v1 the agent outlives it."""
        limit = os.environ.get("GARDU_POD_MEMORY_LIMIT")
        message = Message("agent.over_pod_memory", limit=limit, failure=failure.message)
        return failure.model_copy(update={"message": message}) if limit else failure

    def inherited(self, spec: CommandSpec) -> dict[str, str]:
        return {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("GARDU_", "KUBERNETES_"))
        }

    def launch(self, spec: CommandSpec, env: Mapping[str, str], layers: Sequence[Path]) -> Launch:
        self._write_env(spec, env, layers)
        become = as_user(self.job_user or (0, 0), spec.gpu_files)
        enter = ["/bin/sh", "-c", '. "$0"; exec "$@"', str(spec.env_file)]
        return Launch([*become, *enter, *argv_of(spec.command)], self.inherited(spec))

    def module_argv(self, module: str, job: Assignment, gpus: Sequence[Gpu]) -> list[str]:
        become = as_user(self.job_user or (0, 0), files_of(gpus))
        return [*become, *super().module_argv(module, job, gpus)]
