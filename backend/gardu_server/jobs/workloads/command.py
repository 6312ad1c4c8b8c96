"""The customer's own shell line or argv."""

from gardu.spec.job import JobSpec
from gardu_server.jobs.workloads.base import Workload


class Command(Workload):
    @classmethod
    def matches(cls, spec: JobSpec) -> bool:
        return spec.command is not None
