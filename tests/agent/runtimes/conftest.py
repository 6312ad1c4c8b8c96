"""The sandbox is tested outside the testbeds, and Docker and Podman inside theirs.

A test runs under all three unless its `runtime` mark names fewer. What does not depend on the
runtime is tested in the sandbox, and what the two engines do alike is tested on Docker.
"""

import os
import shutil

import pytest

from tests.support.processes import program
from tests.support.stacks import Embedded

HERE = ["docker", "podman"] if os.environ.get("TESTBED") else ["sandbox"]
POOL = {"name": "usual", "provider": "manual", "gpu_type": "cpu", "gpus_per_node": 2}
# An agent that starts again tries out its runtime first, and a slow one must not count as lost.
SETTINGS = {"max_restarts": 0, "node_dead_seconds": 600}
# Or pip would compare all of this Python's packages. It reads the last 0 as "do not warn".
QUICK_PIP = {"PIP_COMPILE": "0", "PIP_NO_WARN_CONFLICTS": "0"}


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
    env, runtime = dict(QUICK_PIP), "container"
    if request.param == "sandbox":
        runtime = program("bwrap", "bubblewrap") and "sandbox"
    elif request.param == "podman":  # So that it is the first engine that the agent finds.
        (folder / "docker").symlink_to(shutil.which("podman"))
        env["PATH"] = f"{folder}:{os.environ['PATH']}"
    with Embedded(folder, nodes=0, telemetry_seconds=0.5, **SETTINGS) as made:
        made.kind, made.exposed = request.param, folder / "exposed"
        made.exposed.mkdir()
        made.exposed.chmod(0o755)
        made.agent_env, made.registries_file = env, folder / "registries.conf"
        made.registries_file.touch()
        env["CONTAINERS_REGISTRIES_CONF"] = made.registries_file
        made.admin.apply_pool(POOL)
        for name in "ab":
            token = made.admin.create_join_token(pool=POOL["name"]).token
            made.join(name, runtime=runtime, env=env, expose=made.exposed, token=token)
        yield made
        made.assert_sound()
