"""A job's life, one sub-package a step: submission, scheduling, launching, reporting, ending.

`states` has the transition table, and `workloads` has what differs between kinds of job.
"""

PUBLIC_MODULES = (
    "agents.watchdog",
    "attempts",
    "ending.repairs",
    "ending.undelivered",
    "launching.launch",
    "logs",
    "logs.archive",
    "logs.reading",
    "planner",
    "quota_overview",
    "replicas",
    "reporting.curves",
    "reporting.metering",
    "reservations.earning",
    "reservations.service",
    "routes",
    "scheduling.calendar",
    "scheduling.queue",
    "scheduling.service",
    "scheduling.simulator.cli",
    "service",
    "submission.admission",
    "sweeps",
    "views",
    "volumes",
)
