"""Stores, uploaded code, jobs' outputs and checkpoints, volumes, and the bill for them."""

PUBLIC_MODULES = (
    "blobs",
    "code",
    "mounted_checkpoints",
    "outputs",
    "routes",
    "stores",
    "unused_blobs",
    "volumes.access",
    "volumes.billing",
    "volumes.checkpoints",
    "volumes.chunks",
    "volumes.files",
    "volumes.service",
)
