"""The sandbox is tested outside the testbeds, and Docker and Podman inside theirs."""

import os
import shutil

import pytest

from tests.support.processes import program
from tests.support.stacks import Embedded

HERE = ["docker", "podman"] if os.environ.get("TESTBED") else ["sandbox"]


def pytest_ignore_collect(collection_path):
    return (collection_path.name == "test_containers.py" and HERE == ["sandbox"]) or None


def pytest_collection_modifyitems(items):
    def applies(item):
        marker = item.get_closest_marker("runtime")
        return marker is None or item.callspec.params["stack"] in marker.args

    items[:] = filter(applies, items)


@pytest.fixture(scope="session", params=HERE)
def stack(request, tmp_path_factory):
    """Two nodes of two slots, `a` and `b`. Their jobs may read `stack.exposed`."""
    folder = tmp_path_factory.mktemp(request.param)
    env, runtime = {}, "container"
    if request.param == "sandbox":
        runtime = program("bwrap", "bubblewrap") and "sandbox"
    elif request.param == "podman":  # So that it is the first engine that the agent finds.
        (folder / "docker").symlink_to(shutil.which("podman"))
        env["PATH"] = f"{folder}:{os.environ['PATH']}"
    settings = {"telemetry_seconds": 0.5, "max_restarts": 0}
    with Embedded(folder, nodes=0, **settings) as made:
        made.kind, made.exposed = request.param, folder / "exposed"
        made.exposed.mkdir()
        made.exposed.chmod(0o755)
        made.agent_env, made.registries_file = env, folder / "registries.conf"
        made.registries_file.touch()
        env["CONTAINERS_REGISTRIES_CONF"] = made.registries_file
        for name in "ab":
            made.join(name, runtime=runtime, env=env, expose=made.exposed)
        yield made
        made.assert_sound()
