"""Tests on real engines. They need root and minutes, so they run only when named."""

from contextlib import closing
from pathlib import Path

import pytest

from tests.beds import images
from tests.beds.engine import Engine


def pytest_ignore_collect(config):
    named = ((config.invocation_params.dir / argument).resolve() for argument in config.args)
    return None if any(path.is_relative_to(Path(__file__).parent) for path in named) else True


@pytest.fixture(scope="session")
def engine():
    with closing(Engine()) as engine:
        engine.start()
        yield engine


@pytest.fixture(scope="session")
def stand_ins(engine):
    return images.build(engine)
