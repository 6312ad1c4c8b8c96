"""What the server may ask of a job, in the order of its life, with the usual answers."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from gardu.models import Job, RunFigures
from gardu.protocol.agent import Milestones, Service
from gardu.spec.job import JobSpec
from gardu.spec.job_folder import JobFolder
from gardu.spec.recipes.base import Place
from gardu_server.core.platform import Tx


class Program(NamedTuple):
    """The fields of a node's `Assignment` that depend on the kind of job."""

    command: str | list[str] | None
    requirements: list[str]
    outputs: list[str] | None
    recipe: str | None = None
    prepare_command: list[str] | None = None
    hub_model: str | None = None
    reads_outputs: bool = False
    service: Service | None = None
    is_notebook: bool = False
    dev_idle_seconds: int | None = None


class Workload(ABC):
    emits_events = True  # To webhooks and mail.
    can_run_again = True  # Its spec may be submitted as a new job.
    serves_requests = False  # For an endpoint.
    open_command = "gardu ssh"  # With the job's id, how its people get in.
    has_site = False  # The dashboard opens it in a browser.
    ends_by_cancel = False  # That is its usual end, so its files still get all the time they need.
    can_hang = True
    is_hung_when_quiet = True  # Even if it has never reported a step.

    def __init__(self, spec: JobSpec) -> None:
        self.spec = spec

    @classmethod
    @abstractmethod
    def matches(cls, spec: JobSpec) -> bool: ...

    def filled(self, tx: Tx, org_id: str) -> JobSpec:
        """The spec with this kind's defaults, once its GPUs are known. May raise `Invalid`."""
        return self.spec

    def input_places(self) -> dict[str, Place]:
        """What it reads from its code or from volumes, by the field of the spec that names it."""
        return {}

    def job_folders(self) -> list[JobFolder]:
        """What it reads of other jobs' outputs and checkpoints, apart from those it resumes."""
        return self.spec.output_folders

    def program(self) -> Program:
        return Program(self.spec.command, self.spec.requirements, self.spec.outputs)

    @property
    def key_unknown_to_old_agents(self) -> str | None:
        if self.spec.launch == "head":
            return "launch"
        keys = "setup", "python", "keep_on_failure"
        return next((key for key in keys if getattr(self.spec, key)), None)

    @property
    def gpu_idle_seconds(self) -> int | None:
        """The server stops it once its GPUs have been idle for this long."""
        return self.spec.idle_timeout

    @property
    def runs_in_lockstep(self) -> bool:
        """Whether one slow GPU holds up the others."""
        return self.spec.kind == "training"

    def useful_work(self, reported: Milestones, serving_ms: int | None, ran_ms: int) -> Milestones:
        """When an attempt's work began, and up to when a failure would not lose it."""
        return reported

    def figures(self, job: Job) -> tuple[RunFigures | None, RunFigures | None]:
        """The planner's prediction, and what the run measured."""
        return None, None
