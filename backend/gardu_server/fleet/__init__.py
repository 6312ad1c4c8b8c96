"""Pools, nodes, their health and telemetry, and the GPUs that attempts have claimed."""

PUBLIC_MODULES = (
    "allocations",
    "capacity",
    "feasibility",
    "inventory",
    "joining",
    "machines",
    "mounts",
    "node_admin",
    "nodes",
    "outbound",
    "pool_networks",
    "pools",
    "provisioning",
    "routes",
    "scaling",
    "spare",
    "telemetry.advice",
    "telemetry.service",
    "topology",
)
