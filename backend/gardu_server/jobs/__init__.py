"""A job's life, one sub-package a step: submission, scheduling, launching, reporting, ending.

`states` has the transition table, and `workloads` has what differs between kinds of job.
"""

PUBLIC_MODULES = (
    "agents.watchdog",
    "attempts",
    "cleanup",
    "comparison.service",
    "ending.repairs",
    "launching.launch",
    "logs",
    "network",
    "planner",
    "replicas",
    "reporting.metering",
    "reporting.pod_times",
    "reservations.earning",
    "reservations.service",
    "routes",
    "schedules.firing",
    "schedules.service",
    "schedules.time_zones",
    "scheduling.service",
    "scheduling.simulator.cli",
    "service",
    "stored_files",
    "submission.admission",
    "sweeps",
    "views",
)
