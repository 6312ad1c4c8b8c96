"""What the tests of restores, copies and failovers share."""

import shutil
from contextlib import closing

import pytest
from sqlalchemy import select

from gardu_server.core.errors import Unauthenticated
from gardu_server.identity import keys
from gardu_server.ops.backup import recovery
from gardu_server.ops.schema import metadata
from tests.support.world import World

# For what is about SQLite's file, or sends only statements that other tests send to PostgreSQL.
on_sqlite = pytest.mark.parametrize("new_database", ["sqlite"], indirect=True, scope="session")
on_postgresql = pytest.mark.parametrize(
    "new_database", ["postgresql"], indirect=True, scope="session"
)


def column(world, name, **which):
    table, _, name = name.partition(".")
    query = select(metadata().tables[table].c[name]).filter_by(**which)
    return world.read(lambda tx: tx.scalars(query).all())


def numbers(world):
    return {content["number"] for content in column(world, "documents.content")}


def pay(world, customer):
    """Returns the numbers of its invoice and its receipt."""
    before, customer.world = numbers(world), world
    customer.top_up(100_000)
    return numbers(world) - before


def works(world, key):
    try:
        return bool(world.read(keys.authenticate, key))
    except Unauthenticated:
        return False


def new_key(world, customer):
    return world.write(keys.create, customer.caller, "spare", None)


def reopen(world, **places):
    """As a server does when it starts."""
    other = world.keep(closing(World(0, start=world.now, price_idr=None, **places)))
    recovery.check(other.platform)
    return other


def lose_the_store(world):
    shutil.rmtree(world.platform.settings.data_dir / "blobs")
