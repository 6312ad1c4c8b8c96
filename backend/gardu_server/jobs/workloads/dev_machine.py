"""A machine to work on. Its first volume is its home, and its agent stops it when it is idle."""

from gardu.spec.job import JobSpec
from gardu_server.core.platform import Tx
from gardu_server.jobs.workloads.base import Program, Workload

_DEFAULT_IDLE_SECONDS = 1800
# An agent that knows this kind has its own command. An older one would bill it for ever.
_ON_AN_OLDER_AGENT = "echo 'The agent of this node is too old to run a dev machine.'; exit 1"


class DevMachine(Workload):
    ends_by_cancel = True
    can_hang = False
    gpu_idle_seconds = None

    @classmethod
    def matches(cls, spec: JobSpec) -> bool:
        return spec.kind == "dev"

    def filled(self, tx: Tx, org_id: str) -> JobSpec:
        idle_seconds = self.spec.idle_timeout or _DEFAULT_IDLE_SECONDS
        return self.spec.model_copy(update={"idle_timeout": idle_seconds})

    def program(self) -> Program:
        spec = self.spec
        return Program(
            _ON_AN_OLDER_AGENT, spec.requirements, spec.outputs, dev_idle_seconds=spec.idle_timeout
        )
