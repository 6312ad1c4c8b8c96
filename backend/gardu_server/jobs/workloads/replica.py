"""A replica of an endpoint: the customer's own server, or a model that Gardu serves."""

from pydantic import Field

from gardu.models import Job
from gardu.protocol.agent import Milestones, Service
from gardu.spec.job import JobSpec
from gardu.spec.recipes.serve import Serve
from gardu_server.jobs.workloads.base import Program, Workload
from gardu_server.jobs.workloads.recipe import RecipeRun


class ReplicaSpec(JobSpec):
    recipe: Serve | None = None  # type: ignore[assignment]
    service: Service | None = Field(None, exclude=True)  # Stored in a column of its own.


class Replica(Workload):
    spec: ReplicaSpec
    emits_events = False  # Its endpoint does.
    can_run_again = False
    serves_requests = True
    is_hung_when_quiet = False

    @classmethod
    def matches(cls, spec: JobSpec) -> bool:
        return isinstance(spec, ReplicaSpec)

    def program(self) -> Program:
        return super().program()._replace(service=self.spec.service, outputs=[])

    def useful_work(self, reported: Milestones, serving_ms: int | None, ran_ms: int) -> Milestones:
        """It starts up until it takes requests, and from then on a failure loses nothing."""
        if serving_ms is None:
            return Milestones(first_step_ms=ran_ms)
        return Milestones(first_step_ms=serving_ms, snapshot_ms=ran_ms)

    def figures(self, job: Job) -> tuple[None, None]:
        return None, None


class ModelReplica(Replica, RecipeRun):
    @classmethod
    def matches(cls, spec: JobSpec) -> bool:
        return Replica.matches(spec) and RecipeRun.matches(spec)
