"""Settings that keep a rootful Podman within a testbed."""

import resource

from tests.support.processes import program


def configure(testbed):
    program("podman", "podman netavark aardvark-dns catatonit")
    testbed.keep_writes_private("/var/lib")  # Its cache of digests has a fixed place.
    testbed.run("mount", "--types=tmpfs", "tmpfs", "/dev/shm")  # So have its locks.
    # Its defaults are above the hard limits, which not every root may raise.
    kinds = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
    hard = {name: resource.getrlimit(kind)[1] for name, kind in kinds.items()}
    settings = f"""
[containers]
default_ulimits = {[f"{name}={limit}:{limit}" for name, limit in hard.items()]}
dns_servers = ["127.0.0.1"]
log_driver = "k8s-file"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
[network]
network_backend = "netavark"
network_config_dir = "{testbed.folder}/podman/networks"
"""
    storage = f"""
[storage]
driver = "overlay"
graphroot = "{testbed.folder}/podman/storage"
runroot = "/run/containers/storage"
"""
    testbed.variables |= {
        "CONTAINERS_CONF": str(testbed.write("podman/containers.conf", settings)),
        "CONTAINERS_STORAGE_CONF": str(testbed.write("podman/storage.conf", storage)),
    }
