"""Stores, uploaded code, jobs' outputs, and volumes."""

PUBLIC_MODULES = (
    "blobs",
    "code",
    "outputs",
    "routes",
    "stores",
    "volumes.access",
    "volumes.billing",
    "volumes.checkpoints",
    "volumes.chunks",
    "volumes.files",
    "volumes.service",
)
