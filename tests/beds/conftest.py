"""Tests on real engines. They need root and minutes, so they run only when named."""

import os

import pytest

from tests.beds import images
from tests.beds.bed import Bed
from tests.beds.commands import HERE
from tests.beds.engine import Engine


def pytest_ignore_collect(collection_path, config):
    named = ((config.invocation_params.dir / argument).resolve() for argument in config.args)
    if not any(path.is_relative_to(HERE) for path in named):
        return True
    # A folder's tests belong inside the bed of that name, and the others outside any bed.
    folder = collection_path if collection_path.is_dir() else collection_path.parent
    if collection_path != HERE and folder != HERE / os.environ.get("TEST_BED", ""):
        return True
    return None


@pytest.fixture(scope="session")
def engine():
    with Bed() as bed:
        engine = Engine(bed)
        engine.add_compose()
        yield engine


@pytest.fixture(scope="session")
def stand_ins(engine):
    return images.build(engine)
