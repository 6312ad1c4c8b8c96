"""The container runtime under both Docker and Kubernetes."""

import shutil

from tests.support.processes import program
from tests.testbeds.cache import link_tree

SOCKET = "/run/containerd/containerd.sock"


def copy_store(source, target):
    """From one bed's folder, or the cache's, to another."""
    link_tree(source / "containerd", target / "containerd")
    for database in target.glob("containerd/*/*.db"):  # Only these change in place.
        database.unlink()
        shutil.copy(source / database.relative_to(target), database)


def start(bed, cri_settings=None):
    program("containerd", "containerd")
    bed.protect_kernel_settings()
    # Both plugins would write outside the bed's folder, unless the second is told where to.
    disabled = ["io.containerd.internal.v1.opt"]
    if cri_settings is None:
        disabled.append("io.containerd.grpc.v1.cri")
    settings = f"version = 2\ndisabled_plugins = {disabled}\n{cri_settings or ''}"
    config = bed.write("containerd.toml", settings)
    bed.start("containerd", "containerd", "--config", config, "--root", bed.folder / "containerd")
    bed.until("test", "-S", SOCKET)
