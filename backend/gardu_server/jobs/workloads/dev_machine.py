"""A machine to work on. Its first volume is its home, and its agent stops it when it is idle."""

from gardu.spec.job import JobSpec
from gardu_server.core.platform import Tx
from gardu_server.jobs.workloads.base import Program, Workload

_DEFAULT_IDLE_SECONDS = 1800


class DevMachine(Workload):
    ends_by_cancel = True
    can_hang = False
    gpu_idle_seconds = None
    key_unknown_to_old_agents = "kind: dev"

    @classmethod
    def matches(cls, spec: JobSpec) -> bool:
        return spec.kind == "dev"

    def filled(self, tx: Tx, org_id: str) -> JobSpec:
        idle_seconds = self.spec.idle_timeout or _DEFAULT_IDLE_SECONDS
        return self.spec.model_copy(update={"idle_timeout": idle_seconds})

    def program(self) -> Program:
        """Its agent supplies the command."""
        spec = self.spec
        return Program("", spec.requirements, spec.outputs, dev_idle_seconds=spec.idle_timeout)
