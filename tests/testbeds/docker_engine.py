"""A real Docker engine in a testbed."""

import os
import shutil
from pathlib import Path

from tests.support.processes import program
from tests.testbeds import containerd
from tests.testbeds.cache import CACHE, link_tree
from tests.testbeds.commands import SBIN, run, unavailable


def _copy_images(source, target):
    target.mkdir(exist_ok=True)
    run("cp", "--archive", source / "image", target)
    for driver in (source / "image").iterdir():
        link_tree(source / driver.name, target / driver.name)


class DockerEngine:
    def __init__(self, testbed, image_store=None):
        program("dockerd", "docker.io", SBIN)
        program("iptables", "iptables", SBIN)
        self.testbed = testbed
        self._data = testbed.folder / "docker"
        if image_store:
            _copy_images(image_store, self._data)
        host = f"unix://{testbed.folder}/docker.sock"
        testbed.variables |= {
            "DOCKER_HOST": host,
            "DOCKER_CONFIG": str(testbed.write("client/config.json", {}).parent),
            "DOCKER_BUILDKIT": "0",  # Debian 12 has no buildx.
        }
        settings = {
            "containerd": containerd.SOCKET,
            "data-root": str(self._data),
            "deprecated-key-path": str(testbed.folder / "key.json"),
            "dns": ["127.0.0.1"],  # A name server that is never there, in place of the machine's.
            "hosts": [host],
        }
        containerd.start(testbed)
        testbed.start("dockerd", "dockerd", "--config-file", testbed.write("daemon.json", settings))
        testbed.until("docker", "version")

    def docker(self, *arguments, **options):
        return run("docker", *arguments, env=self.testbed.env, **options)

    def copy_images_to(self, folder):
        """Fills the folder so that another engine can start with these images and build cache."""
        _copy_images(self._data, folder)

    def add_compose(self):
        folders = [CACHE / "compose/bin", Path.home() / ".docker/cli-plugins"]
        folders += Path("/usr").glob("lib*/docker/cli-plugins")
        compose = shutil.which("docker-compose", path=os.pathsep.join(map(str, folders)))
        if not compose:
            unavailable(
                "Docker Compose 2 or newer is missing; install it with "
                f"'micromamba create -p {CACHE}/compose -c conda-forge docker-compose'"
            )
        plugins = Path(self.testbed.variables["DOCKER_CONFIG"], "cli-plugins")
        plugins.mkdir()
        (plugins / "docker-compose").symlink_to(compose)
