"""The kinds of job. Code elsewhere asks a job's workload, and never tests its kind.

To add a kind, subclass `Workload` in a new file and list it in `_KINDS`.
"""

from typing import Any, get_args

from pydantic import BaseModel

from gardu.protocol.agent import Service
from gardu.spec.job import JobSpec
from gardu.spec.recipes import catalogue
from gardu.spec.recipes.serve import Serve
from gardu_server.jobs.workloads.base import Workload as Workload
from gardu_server.jobs.workloads.command import Command
from gardu_server.jobs.workloads.dev_machine import DevMachine
from gardu_server.jobs.workloads.notebook import Notebook
from gardu_server.jobs.workloads.recipe import RecipeRun
from gardu_server.jobs.workloads.replica import ModelReplica, Replica, ReplicaSpec

# The first that matches a spec is its kind.
_KINDS: tuple[type[Workload], ...] = (
    ModelReplica,
    Replica,
    Notebook,
    DevMachine,
    RecipeRun,
    Command,
)
_RECIPES = catalogue.RECIPES | {"serve": Serve}


def of(spec: JobSpec) -> Workload:
    return next(kind for kind in _KINDS if kind.matches(spec))(spec)


def load(stored_spec: dict[str, Any], service: dict[str, Any] | None) -> Workload:
    """From a job's two columns. A key that an older release did not store takes its default.

    Nothing is validated again: a job that was admitted must run, whatever the rules are today.
    """
    fields = dict(stored_spec)
    if options := fields.get("recipe"):
        fields["recipe"] = _construct(_RECIPES[options["name"]], options)
    if service:
        return of(ReplicaSpec.model_construct(**fields, service=Service(**service)))
    return of(JobSpec.model_construct(**fields))


def _construct(model: type[BaseModel], stored: dict[str, Any]) -> BaseModel:
    """Pydantic's `model_construct` leaves nested models, such as a layout, as dictionaries."""
    fields = dict(stored)
    for name, field in model.model_fields.items():
        if isinstance(fields.get(name), dict):
            for option in (field.annotation, *get_args(field.annotation)):
                if isinstance(option, type) and issubclass(option, BaseModel):
                    fields[name] = _construct(option, stored[name])
    return model.model_construct(**fields)
