"""What a restore must not undo, and what a copy of the database must not do."""

import shutil
import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest
from sqlalchemy import text

from gardu import GarduError
from gardu.messages import verbatim
from gardu.protocol.agent import Join
from gardu_server.billing import account_status
from gardu_server.core.errors import Conflict, Unauthenticated, Unavailable
from gardu_server.core.recovery import timelines, unconfirmed
from gardu_server.core.settings import Settings
from gardu_server.finance.invoicing import documents
from gardu_server.fleet import joining, node_admin
from gardu_server.identity import accounts, keys, secrets, users
from gardu_server.identity.login import links, passwords, sign_in
from gardu_server.identity.permissions import SYSTEM
from gardu_server.jobs import network
from gardu_server.jobs.schedules import firing
from gardu_server.jobs.schedules import service as schedules
from gardu_server.notifications import webhook_sender, webhooks
from gardu_server.ops import journal_store, org_data
from gardu_server.ops.backup import access_holds, backups, recovery
from gardu_server.ops.schema import open_platform
from gardu_worker import service as worker
from tests.support.cloud import Cloud
from tests.support.dashboard import add_person
from tests.support.processes import gardu
from tests.support.recovery import (
    column,
    lose_the_store,
    new_key,
    on_postgresql,
    on_sqlite,
    pay,
    reopen,
    works,
)


@pytest.fixture
def back_up(tmp_path):
    return lambda world: backups.back_up(world.platform, tmp_path / "backup", with_files=True)


@pytest.fixture
def restore(tmp_path, new_database):
    def restore(world, **places):
        places = new_database() | places
        with closing(open_platform(Settings(**places), migrate=True)) as platform:
            platform.clock, folder = world.platform.clock, tmp_path / "backup"
            report = backups.restore(platform, folder, backups.read_manifest(folder))
        assert report.differences == []
        return reopen(world, **places)

    return restore


@pytest.fixture
def copy_database(request, tmp_path):
    """By the database's own means. Returns settings that differ in nothing else."""

    def copy(world):
        settings = world.platform.settings
        recovery.check(world.platform)
        if settings.database_url:
            world.platform.engines.writer.dispose()
            world.platform.engines.reader.dispose()
            url = request.getfixturevalue("postgres").new_database(settings.database_url)
        else:
            url = f"sqlite:///{tmp_path / 'copy.db'}"
            copy_sqlite(settings.data_dir / "gardu.db", tmp_path / "copy.db")
        return {"data_dir": settings.data_dir, "database_url": url}

    return copy


def copy_sqlite(source, target):
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


@on_sqlite
def test_a_restore_runs_schedules_as_they_last_stood_once_it_has_taken_over(
    world, back_up, restore
):
    customer = world.customer()
    names = "kept", "paused", "resumed", "deleted", "replaced"
    ids = {name: customer.submit(name=name, schedule="@hourly") for name in names}
    world.write(schedules.pause, customer.caller, ids["resumed"])
    back_up(world)

    customer.submit(name="replaced", schedule="@yearly")
    for name in ("paused", "replaced"):
        world.write(schedules.pause, customer.caller, ids[name])
    for name in ("resumed", "replaced"):
        world.write(schedules.resume, customer.caller, ids[name])
    world.write(schedules.delete, customer.caller, ids["deleted"])
    new = restore(world)

    new.now += timedelta(hours=1)
    firing.fire_due(new.platform)
    assert column(new, "jobs.id") == []
    recovery.take_over(new.platform)
    firing.fire_due(new.platform)
    assert sorted(column(new, "jobs.schedule_id")) == [ids["kept"], ids["resumed"]]
    assert column(new, "schedules.reason_code", id=ids["replaced"]) == ["out_of_date"]


def test_a_restore_revokes_again_what_was_revoked_since_and_nothing_else(world, back_up, restore):
    customer, other = world.customer(), world.customer()
    caller, key = customer.caller, new_key(world, customer)
    world.admin_key, admin_key = world.admin_key, world.write(keys.create_admin, SYSTEM, "second")
    for role in ("member", "billing"):
        link = add_person(world, customer, role, password_hash="old").removeprefix("/link/")
    [leaver], [demoted] = (column(world, "members.id", role=r) for r in ("member", "billing"))
    leavers_key = world.write(keys.create, caller, "theirs", leaver)
    [user_id] = column(world, "members.user_id", id=demoted)
    world.write(users.set_admin, "test", user_id, is_admin=True)
    session, token = (
        world.write(users.open_session, user_id),
        world.write(joining.create_token, SYSTEM),
    )
    for name in ("DELETED", "REPLACED", "KEPT"):
        world.write(secrets.put, caller, name, "first")
    hook = world.write(webhooks.create, caller, webhooks.WebhookIn(url="https://example.com/a"))
    back_up(world)

    world.write(keys.revoke, caller, key.id)
    world.write(keys.revoke_any, SYSTEM, admin_key.id)
    world.write(accounts.remove_member, caller, leaver)
    world.write(accounts.set_role, caller, demoted, "viewer")
    world.write(users.set_admin, "test", user_id, is_admin=False)
    world.write(sign_in._set_password, user_id, "new", None)
    world.write(links.redeem, link)
    world.write(joining.join, Join(token=token.token, name="late", credential="node_" + "a" * 48))
    world.write(node_admin.remove, SYSTEM, "n0", even_if_busy=True)
    world.write(secrets.delete, caller, "DELETED")
    world.write(secrets.put, caller, "REPLACED", "second")
    world.write(webhooks.delete, caller, hook.id)
    world.write(account_status.set_suspension, SYSTEM, other.org_id, verbatim("Abuse."))
    world.write(network.set_outbound, caller, is_enabled=False)
    new = restore(world)

    revoked = key.api_key, admin_key.api_key, leavers_key.api_key, session
    assert [works(new, secret) for secret in revoked] == [False] * 4
    assert works(new, customer.key)
    assert works(new, world.admin_key)
    assert column(new, "members.role", org_id=customer.org_id, removed_at=None) in (
        ["owner", "viewer"],
        ["viewer", "owner"],
    )
    assert column(new, "users.id", is_admin=True) == []
    assert new.read(passwords.hash_of, user_id) is None
    assert column(new, "links.purpose") == column(new, "join_tokens.region") == []
    assert [node.id for node in world.nodes[1:]] == column(new, "nodes.id", state="ready")
    with pytest.raises(Unauthenticated):
        new.read(joining.authenticate, world.nodes[0].credential)
    assert new.read(joining.authenticate, world.nodes[1].credential)
    assert (column(new, "secrets.name"), column(new, "webhooks.id")) == (["KEPT"], [])
    assert column(new, "wallets.suspension_note", org_id=other.org_id) != [None]
    assert column(new, "org_networks.outbound_enabled", org_id=customer.org_id) == [False]
    assert new.read(access_holds.listed) == []


@pytest.mark.parametrize(
    ("new_database", "is_lost"),
    [("postgresql", False), ("sqlite", True)],
    indirect=["new_database"],
    ids=["postgresql-journal-kept", "sqlite-journal-lost"],
    scope="session",
)
def test_no_number_is_issued_twice(world, back_up, restore, is_lost):
    customer = world.customer()
    pay(world, customer)
    back_up(world)
    issued = pay(world, customer)
    assert issued == {"INV/2027/000002", "KW/2027/000002"}
    if is_lost:
        lose_the_store(world)
    for _ in range(2):
        new = restore(world)
        fresh = pay(new, customer)
        assert len(fresh) == 2
        assert not fresh & issued
        issued |= fresh
        new.assert_sound()
    for number in fresh:
        found = new.read(documents.find, None, number.lower().replace("/", "-"))
        assert found.content["number"] == number
    with pytest.raises(GarduError, match="No such document"):
        new.read(documents.find, None, "INV/2027/000002")  # The lost one is not this one.


@pytest.mark.parametrize(
    ("new_database", "was_busy"),
    [("sqlite", False), ("postgresql", True)],
    indirect=["new_database"],
    ids=["sqlite-idle", "postgresql-busy"],
    scope="session",
)
def test_an_erased_organisation_stays_erased(world, back_up, restore, was_busy):
    customer = world.customer(name="Rahasia")
    add_person(world, customer, "member")
    customer.volumes.create("data")
    customer.put("data", "a", "{}")
    job_id = customer.start() if was_busy else customer.submit()
    customer.reserve(starts_at=world.now + timedelta(days=1))
    back_up(world)
    customer.cancel(job_id)
    world.run_for(60, 20)
    world.go_to(world.now + timedelta(days=2))
    org_data.erase(world.platform, customer.org_id)

    new = restore(world)
    assert not works(new, customer.key)
    new.run_for(30)  # Its node is missed.
    worker.clean_up(new.platform)
    assert (column(new, "orgs.name"), column(new, "users.email")) == (["Erased"], [])
    assert not (new.platform.settings.data_dir / "blobs" / customer.org_id).exists()
    new.assert_sound()


@on_sqlite
def test_a_second_restore_knows_what_was_revoked_after_the_first(world, back_up, restore):
    customer = world.customer()
    key = new_key(world, customer)
    back_up(world)
    first = restore(world)
    recovery.take_over(first.platform)
    first.write(keys.revoke, customer.caller, key.id)
    second = restore(world)
    assert (works(second, key.api_key), works(second, customer.key)) == (False, True)
    lose_the_store(first)
    assert not works(restore(world), customer.key)


@on_sqlite
def test_a_rehearsal_leaves_no_mark_on_a_later_restore(world, back_up, restore):
    customer = world.customer()
    back_up(world)
    lose_the_store(restore(world))
    recovery.check(world.platform)
    assert timelines.is_in_charge(world.platform)
    back_up(world)
    assert works(restore(world), customer.key)


@on_postgresql
def test_without_the_journal_access_is_on_hold_until_it_is_confirmed(world, back_up, restore):
    customer, other, admin_key = world.customer(), world.customer(), world.admin_key
    key = new_key(world, customer)
    add_person(world, customer, "member")
    [user_id] = column(world, "users.id")
    back_up(world)
    lose_the_store(world)
    new = restore(world)

    for secret in (customer.key, admin_key):
        assert new.http(secret).get("/v1/me").json()["code"] == "on_hold"
    assert new.http(customer.key).get("/openai/v1/models").status_code == 401
    with pytest.raises(unconfirmed.OnHold):
        new.write(users.open_session, user_id)
    with pytest.raises(Unavailable, match="on hold"):  # So its agent waits, and keeps its jobs.
        new.read(joining.authenticate, world.nodes[0].credential)
    assert works(new, new.write(keys.bootstrap, force=True).api_key)

    new.write(keys.revoke_any, SYSTEM, key.id)
    with pytest.raises(GarduError, match="org_typo is not on hold"):
        new.write(access_holds.confirm, [customer.org_id, "org_typo"])
    new.write(access_holds.confirm, [customer.org_id])
    assert [works(new, k) for k in (customer.key, key.api_key, other.key)] == [True, False, False]
    assert new.write(users.open_session, user_id)

    settings = new.platform.settings
    env = {"GARDU_DATA_DIR": settings.data_dir, "GARDU_DATABASE_URL": settings.database_url or ""}
    said = gardu("admin", "confirm", world.nodes[0].id, **env).stdout
    assert said.startswith("Confirmed 1.\n")
    assert f"\t{other.org_id} (Customer)\t" in said
    assert new.write(access_holds.confirm, None) == 3
    assert new.read(joining.authenticate, world.nodes[0].credential)


@on_sqlite
def test_a_copy_of_the_store_vouches_for_nothing_but_its_revocations_count(
    world, back_up, restore, tmp_path
):
    customer = world.customer()
    key = new_key(world, customer)
    back_up(world)
    world.write(keys.revoke, customer.caller, key.id)
    shutil.copytree(world.platform.settings.data_dir / "blobs", tmp_path / "new/blobs")
    lose_the_store(world)
    new = restore(world, data_dir=tmp_path / "new")
    assert not works(new, customer.key)
    new.write(access_holds.confirm, None)
    assert (works(new, customer.key), works(new, key.api_key)) == (True, False)


@on_sqlite
def test_a_revocation_that_the_store_missed_says_so_and_is_saved_later(
    world, back_up, restore, monkeypatch
):
    def fail(*_):
        raise Unavailable(verbatim("away"))

    customer = world.customer()
    key = new_key(world, customer)
    back_up(world)
    with monkeypatch.context() as patch:
        patch.setattr(journal_store, "write", fail)
        answer = customer.http.delete(f"/v1/keys/{key.id}")
        assert (answer.status_code, answer.json()["code"]) == (409, "not_in_journal")
        assert not works(world, key.api_key)
        assert len(pay(world, customer)) == 2
    recovery.check(world.platform)
    assert not works(restore(world), key.api_key)


@pytest.mark.parametrize("is_stale", [False, True], ids=["whole", "stale"])
@on_sqlite
def test_the_move_to_postgresql_changes_nothing(world, back_up, restore, postgres, is_stale):
    data_dir, customer = world.platform.settings.data_dir, world.customer()
    add_person(world, customer, "member")
    session = world.write(users.open_session, *column(world, "users.id"))
    back_up(world)
    lost = pay(world, customer) if is_stale else set()
    new = restore(world, data_dir=data_dir, database_url=postgres.new_database())
    fresh = pay(new, customer)
    assert works(new, customer.key)
    assert not fresh & lost
    if not is_stale:
        assert works(new, session)
        assert recovery.warnings(new.platform) == []
        assert "INV/2027/000001" in fresh
        forgotten = reopen(world, data_dir=data_dir)
        assert not timelines.is_in_charge(forgotten.platform)
        assert not pay(forgotten, customer) & fresh


@on_sqlite
def test_a_file_that_is_copied_back_over_the_database_is_noticed(world, tmp_path):
    data_dir, customer = world.platform.settings.data_dir, world.customer()
    key = new_key(world, customer)
    recovery.check(world.platform)
    copy_sqlite(data_dir / "gardu.db", tmp_path / "old.db")
    world.write(keys.revoke, customer.caller, key.id)
    lost = pay(world, customer)
    copy_sqlite(tmp_path / "old.db", data_dir / "gardu.db")
    new = reopen(world, data_dir=data_dir)
    assert (works(new, key.api_key), works(new, customer.key)) == (False, True)
    assert not pay(new, customer) & lost


@pytest.mark.parametrize("way", ["anew", "rsync --delete", "cp over it"])
@on_sqlite
def test_a_data_folder_that_is_put_back_revives_no_key(world, tmp_path, way):
    data_dir, customer = world.platform.settings.data_dir, world.customer()
    key = new_key(world, customer)
    recovery.check(world.platform)
    world.platform.close()
    archive = shutil.copytree(data_dir, tmp_path / "archive")
    later = reopen(world, data_dir=data_dir)
    later.write(keys.revoke, customer.caller, key.id)
    later.platform.close()
    if way == "rsync --delete":  # It leaves alone the files that have not changed.
        for entry in data_dir.glob("blobs/journal/*/entry*"):
            entry.unlink()
        for file in [data_dir / "gardu.db", *data_dir.glob("blobs/journal/*/pulse")]:
            shutil.copy2(archive / file.relative_to(data_dir), tmp_path / "part")
            (tmp_path / "part").replace(file)
    else:
        if way == "anew":
            shutil.rmtree(data_dir)
        shutil.copytree(archive, data_dir, dirs_exist_ok=True)
    new = reopen(world, data_dir=data_dir)
    assert not works(new, key.api_key)
    assert works(new, customer.key) == (way == "cp over it")  # Only that keeps the journal whole.
    assert f"take-over --data-dir {data_dir}'" in recovery.warnings(new.platform)[0]


@on_sqlite
def test_the_journal_is_found_in_a_folder_that_was_renamed_or_given_another_mode(
    world, back_up, restore, tmp_path
):
    customer = world.customer()
    recovery.check(world.platform)
    world.platform.close()
    data_dir = world.platform.settings.data_dir.rename(tmp_path / "renamed")
    back_up(reopen(world, data_dir=data_dir))
    for file in data_dir.rglob("*"):
        file.chmod(0o750)
    assert works(restore(world), customer.key)


@on_sqlite
def test_a_dump_from_before_the_journal_is_not_taken_for_the_original(world, copy_database):
    customer = world.customer()
    places = copy_database(world)
    with closing(open_platform(Settings(**places))) as platform, platform.write() as tx:
        tx.execute(text("DELETE FROM timeline"))
    copy = reopen(world, **places)
    assert not (timelines.is_in_charge(copy.platform))
    assert not (works(copy, customer.key))


def test_a_copy_leaves_the_originals_machines_alone_until_it_takes_over(
    cloud, copy_database, monkeypatch
):
    world = cloud.world
    customer = world.customer()
    key = new_key(world, customer)
    cloud.pool(min_nodes=1, max_nodes=3)
    cloud.run_for(2)
    places = copy_database(world)
    cloud.pool(min_nodes=2, max_nodes=3)
    cloud.run_for(2)
    machines, creates = set(cloud.orders), cloud.creates
    assert len(machines) == 2

    copy = reopen(world, **places)
    beside = Cloud(copy, monkeypatch)
    beside.orders, beside.creates, beside.boots_at_once = cloud.orders, creates, False
    beside.pool(min_nodes=0, max_nodes=3, idle_timeout=0)
    for _ in range(3):  # Its one machine is idle and then lost, and the other is a stray.
        copy.now += timedelta(seconds=1000)
        beside.run_for(2)
    assert (set(cloud.orders), beside.creates) == (machines, creates)
    assert "gardu admin take-over" in str(column(copy, "pools.last_error")[0])
    assert "gardu admin take-over" in recovery.warnings(copy.platform)[0]
    recovery.check(world.platform)
    assert timelines.is_in_charge(world.platform)

    world.write(keys.revoke, customer.caller, key.id)
    recovery.take_over(copy.platform)
    copy.now += timedelta(seconds=1000)
    beside.run_for(2)
    assert (cloud.orders, recovery.warnings(copy.platform)) == ({}, [])
    assert not works(copy, key.api_key)
    recovery.check(world.platform)
    assert not timelines.is_in_charge(world.platform)


@on_sqlite
def test_a_copy_deletes_no_file_and_sends_nothing(world, copy_database):
    customer = world.customer()
    customer.volumes.create("data")
    customer.put("data", "a", "{}")
    hook = customer.client.webhooks.create("https://example.com/a")
    world.write(webhooks.send_test, customer.caller, hook.id)
    copy = reopen(world, **copy_database(world))
    assert copy.http(customer.key).delete("/v1/volumes/data").is_success
    copy.now += timedelta(days=2)
    worker.clean_up(copy.platform)
    with pytest.raises(Conflict, match="is a copy"):
        org_data.erase(copy.platform, customer.org_id)
    assert customer.contents("data") == {"a": b"{}"}

    sent = []
    sender = webhook_sender.Sender(copy.platform, poster=type("Poster", (), {"post": sent.append}))
    sender.step()
    sender.wait(5)
    worker.if_in_charge(copy.platform, sent.append)
    assert (sent, column(copy, "deliveries.next_try_at")) == ([], [world.now])


@on_sqlite
def test_a_worker_with_another_store_waits_and_changes_nothing(world, tmp_path):
    settings, customer = world.platform.settings, world.customer()
    recovery.check(world.platform)
    places = {"data_dir": settings.data_dir, "database_url": settings.database_url}
    astray = reopen(world, **places, store=str(tmp_path / "other"))
    assert "cannot find the journal" in recovery.warnings(astray.platform)[0]
    assert not timelines.is_in_charge(astray.platform)
    assert timelines.is_in_charge(world.platform)
    assert works(world, customer.key)
    recovery.take_over(astray.platform)
    assert timelines.is_in_charge(astray.platform)
    assert works(astray, customer.key)
