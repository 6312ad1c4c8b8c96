"""The API of jobs, one module for each subject."""

from gardu_server.jobs.agents import file_routes
from gardu_server.jobs.agents import routes as agents
from gardu_server.jobs.planner import routes as planner
from gardu_server.jobs.reservations import routes as reservations
from gardu_server.jobs.routes import jobs, logs, outputs, quotas, sweeps, volumes

ROUTERS = (
    *(subject.router for subject in (jobs, sweeps, logs, outputs, volumes)),
    *(subject.router for subject in (reservations, planner, quotas, agents, file_routes)),
    *(subject.admin for subject in (jobs, reservations, quotas)),
    outputs.agents,
)
