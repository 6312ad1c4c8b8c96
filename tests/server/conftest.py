import pytest

from tests.support.cloud import Cloud


@pytest.fixture
def new_cloud(new_world, monkeypatch):
    return lambda **settings: Cloud(new_world(**{"nodes": 0} | settings), monkeypatch)


@pytest.fixture
def cloud(new_cloud):
    return new_cloud()
