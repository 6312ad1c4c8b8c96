import pytest

from tests.support.money import SELLER


@pytest.fixture
def world(new_world):
    return new_world(**SELLER)


@pytest.fixture
def customer(world):
    return world.customer(0)
