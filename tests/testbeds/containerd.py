"""The container runtime under both Docker and Kubernetes."""

from tests.support.processes import program

SOCKET = "/run/containerd/containerd.sock"


def start(testbed, cri_settings=None):
    program("containerd", "containerd")
    testbed.protect_kernel_settings()
    # Both plugins would write outside the testbed's folder, unless the second is told where to.
    disabled = ["io.containerd.internal.v1.opt"]
    if cri_settings is None:
        disabled.append("io.containerd.grpc.v1.cri")
    settings = f"version = 2\ndisabled_plugins = {disabled}\n{cri_settings or ''}"
    config = testbed.write("containerd.toml", settings)
    testbed.start(
        "containerd", "containerd", "--config", config, "--root", testbed.folder / "containerd"
    )
    testbed.until("test", "-S", SOCKET)
