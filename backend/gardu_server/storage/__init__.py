"""Stores, uploaded code, jobs' outputs and checkpoints, volumes, and the bill for them."""

PUBLIC_MODULES = (
    "blobs",
    "code",
    "routes",
    "stores",
    "transfers.requests",
    "transfers.runner",
    "transfers.service",
    "unused_blobs",
    "volumes.access",
    "volumes.billing",
    "volumes.checkpoints",
    "volumes.chunks",
    "volumes.expiry",
    "volumes.files",
    "volumes.manifests",
    "volumes.mirroring",
    "volumes.mounts",
    "volumes.outputs",
    "volumes.service",
    "volumes.writers",
)
