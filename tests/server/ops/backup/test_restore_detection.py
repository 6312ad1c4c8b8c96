"""Ordinary operations do not pass for a restore, and the restores that look like them do."""

import os
import shutil
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import text

from gardu_server.core.recovery import journal, timelines
from gardu_server.core.settings import Settings
from gardu_server.ops import journal_store
from gardu_server.ops.backup import recovery
from gardu_server.ops.schema import open_platform
from tests.support.recovery import column, on_sqlite, pay, reopen, works
from tests.support.servers import Postgres
from tests.support.world import World


@pytest.fixture(scope="module")
def server():
    """Of its own, since these tests stop it."""
    with closing(Postgres(fsync="off")) as server:
        yield server


@pytest.fixture(scope="module")
def template(server):
    url = server.new_database()
    open_platform(Settings(database_url=url), migrate=True).close()
    return url


@pytest.fixture
def live(server, template, tmp_path):
    """A world that has been checked, and whose clock agrees with PostgreSQL's."""
    places = {"data_dir": tmp_path / "data", "database_url": server.new_database(template)}
    with closing(World(0, start=datetime.now(UTC), **places)) as world:
        world.places, world.buyer = places, world.customer()
        recovery.check(world.platform)
        yield world


def assert_undisturbed(world, customer):
    recovery.check(world.platform)
    assert recovery.warnings(world.platform) == []
    assert timelines.is_in_charge(world.platform)
    assert works(world, customer.key)
    assert [number.count("/") for number in pay(world, customer)] == [2, 2]  # In the old series.


def give_new_owner_and_mode(folder):
    for path in folder.rglob("*"):
        os.chown(path, os.getuid(), os.getgid())
        path.chmod(0o770)


@on_sqlite
def test_a_data_folder_may_get_a_new_owner_mode_and_name(world, tmp_path):
    data_dir, customer = world.platform.settings.data_dir, world.customer()
    recovery.check(world.platform)
    give_new_owner_and_mode(data_dir)
    assert_undisturbed(world, customer)
    world.platform.close()
    assert_undisturbed(reopen(world, data_dir=data_dir.rename(tmp_path / "renamed")), customer)


def test_postgresql_may_be_vacuumed_and_restarted_with_a_new_owner_of_the_store(live, server):
    with live.platform.engines.writer.connect() as connection:
        connection.execution_options(isolation_level="AUTOCOMMIT").execute(text("VACUUM FULL"))
    server.restart()
    give_new_owner_and_mode(live.places["data_dir"])
    assert_undisturbed(reopen(live, **live.places), live.buyer)


def test_a_failover_that_lost_nothing_goes_on_once_the_old_server_is_silent(live, server):
    server.fail_over()
    recovery.check(live.platform)
    assert not timelines.is_in_charge(live.platform)
    assert "has failed over" in recovery.warnings(live.platform)[0]
    assert works(live, live.buyer.key)
    live.now += timedelta(seconds=30)
    assert_undisturbed(live, live.buyer)


def test_a_take_over_does_not_wait_for_that(live, server):
    server.fail_over()
    recovery.take_over(live.platform)
    assert_undisturbed(live, live.buyer)


@pytest.mark.parametrize("sign", ["a pulse of the old server", "a lost entry", "another address"])
def test_any_other_promotion_is_a_copy(live, server, sign):
    settings, [name] = live.platform.settings, column(live, "timeline.name")
    server.fail_over()
    url = live.places["database_url"]
    if sign == "a pulse of the old server":
        recovery.check(live.platform)
        journal_store.write(
            settings, name, journal_store.PULSE, str(journal_store.pulse_of(settings, name) + 1)
        )
    elif sign == "a lost entry":
        entry = journal.Entry(id="entry_1", action="document.issued", subject="", role=None)
        journal_store.write(settings, name, entry.id, entry.model_dump_json())
    else:
        url = url.replace("127.0.0.1", "localhost")
    live.now += timedelta(hours=1)
    promoted = reopen(live, data_dir=settings.data_dir, database_url=url)
    assert "is a copy" in recovery.warnings(promoted.platform)[0]
    assert [number.count("/") for number in pay(promoted, live.buyer)] == [3, 3]


@pytest.mark.parametrize("way", ["postgresql ran on", "the old store is there", "from an archive"])
def test_a_copied_store_is_trusted_unless_postgresql_may_have_come_with_it(
    live, server, tmp_path, way
):
    shutil.copytree(live.places["data_dir"], tmp_path / "new")
    if way != "the old store is there":
        shutil.rmtree(live.places["data_dir"])
    if way != "postgresql ran on":
        server.restart()
    new = reopen(live, **live.places | {"data_dir": tmp_path / "new"})
    if way == "from an archive":
        assert not timelines.is_in_charge(new.platform)
        assert not works(new, live.buyer.key)
    else:
        assert_undisturbed(new, live.buyer)
