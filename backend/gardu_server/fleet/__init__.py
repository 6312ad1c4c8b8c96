"""Pools, nodes, their health and telemetry, and the GPUs that attempts have claimed."""

PUBLIC_MODULES = (
    "allocations",
    "availability",
    "capacity",
    "feasibility",
    "inventory",
    "joining",
    "node_admin",
    "nodes",
    "pending_erasures",
    "pools",
    "provisioning",
    "routes",
    "scaling",
    "telemetry.advice",
    "telemetry.service",
    "topology",
    "wheel",
)
