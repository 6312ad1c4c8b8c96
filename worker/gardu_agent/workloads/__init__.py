"""The kinds of work that an attempt can be. To add one, write its file and list it here."""

from gardu_agent.context import AttemptContext
from gardu_agent.workloads.base import Workload
from gardu_agent.workloads.command import Command
from gardu_agent.workloads.dev_machine import DevMachine
from gardu_agent.workloads.notebook import Notebook
from gardu_agent.workloads.recipe import Recipe
from gardu_agent.workloads.replica import Replica

# The first that takes the assignment wins, and a replica may have a recipe.
_KINDS: tuple[type[Workload], ...] = (Notebook, DevMachine, Replica, Recipe)


def of(context: AttemptContext) -> Workload:
    for kind in _KINDS:
        if workload := kind.of(context):
            return workload
    return Command(context)
