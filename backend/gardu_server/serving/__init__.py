"""Endpoints: their replicas, scaling, gateway, metrics and token billing."""

PUBLIC_MODULES = (
    "controller",
    "gateway.app",
    "metrics",
    "routes",
    "service",
    "shared_models",
    "stored_files",
    "tokens",
    "traffic",
)
