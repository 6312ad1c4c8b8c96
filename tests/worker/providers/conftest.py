"""Kubernetes and Slurm are tested inside their testbeds, and the other providers outside."""

import os

import pytest

from tests.worker.providers.rigs import RIGS
from tests.worker.providers.site import Site

HERE = [testbed] if (testbed := os.environ.get("TESTBED")) else ["ssh", "ec2", "command"]


def pytest_generate_tests(metafunc):
    if "rig" in metafunc.fixturenames:
        metafunc.parametrize(
            "rig", _providers_of(metafunc.definition), indirect=True, scope="module"
        )


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if _providers_of(item)]


def _providers_of(item):
    marker = item.get_closest_marker("provider")
    return [name for name in HERE if marker is None or name in marker.args]


@pytest.fixture(scope="module")
def rig(request, tmp_path_factory):
    made = RIGS[request.param](tmp_path_factory.mktemp(request.param))
    with made.exits:
        yield made


@pytest.fixture(scope="module")
def running_site(rig, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with Site(tmp_path_factory.mktemp("site"), rig) as site:
            yield site
            site.assert_sound()


@pytest.fixture
def site(running_site):
    yield running_site
    for job in running_site.query("SELECT id FROM jobs WHERE finished_at IS NULL"):
        pytest.fail(f"{job} is left running")
    running_site.clear()
