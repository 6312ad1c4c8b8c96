"""The API of jobs, one module for each subject."""

from gardu_server.jobs.agents import file_routes
from gardu_server.jobs.agents import routes as agents
from gardu_server.jobs.reservations import routes as reservations
from gardu_server.jobs.routes import (
    comparison,
    dev_machines,
    jobs,
    network,
    outputs,
    planner,
    quotas,
    transfers,
    volumes,
)
from gardu_server.jobs.schedules import routes as schedules

_SUBJECTS = jobs, outputs, volumes, reservations, planner, quotas, network, agents, file_routes
ROUTERS = [subject.router for subject in _SUBJECTS]
ROUTERS += [comparison.router, transfers.router, schedules.router, dev_machines.router]
ROUTERS += [jobs.admin, reservations.admin, quotas.admin, network.admin, outputs.agents]
