from contextlib import closing

import pytest
from argon2 import PasswordHasher, profiles

from gardu_server.identity.login import passwords
from tests.support.dashboard import HOSTILE, furnished, give_address, operators_link, signed_in


@pytest.fixture(autouse=True)
def _cheap_password_hashes(monkeypatch):
    monkeypatch.setattr(passwords, "_HASHER", PasswordHasher.from_parameters(profiles.CHEAPEST))


@pytest.fixture
def world(new_world):
    return give_address(new_world())


@pytest.fixture
def customer(world):
    return world.customer()


@pytest.fixture
def browser(world, customer):
    return signed_in(world, operators_link(world, customer))


@pytest.fixture(scope="module")
def full(new_database):
    """Shared by a file's tests: the world, its customer, and the ids of their things."""
    made = furnished(HOSTILE, **new_database())
    with closing(made[0]):
        yield made
