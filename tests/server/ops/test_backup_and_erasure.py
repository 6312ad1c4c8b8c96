"""Backups, the change of key, old logs, and an organisation's export and erasure."""

import io
import json
import zipfile
from contextlib import closing
from datetime import timedelta

import pytest
from sqlalchemy import select, text
from sqlalchemy.exc import DBAPIError
from websockets import CloseCode, ConnectionClosed
from websockets.sync.client import connect

from gardu import GarduError
from gardu.protocol.agent import UNKNOWN_NODE_CLOSE_CODE
from gardu_server.core import vault
from gardu_server.core.errors import Conflict
from gardu_server.core.settings import Settings
from gardu_server.identity import keys
from gardu_server.jobs import cleanup
from gardu_server.ops import key_rotation, org_data, org_tables
from gardu_server.ops.backup import backups
from gardu_server.ops.schema import metadata, open_platform
from gardu_server.serving.controller import Controller
from tests.support.dashboard import add_person, furnished
from tests.support.money import run
from tests.support.processes import gardu
from tests.support.recovery import on_sqlite

WORDS = "Kata Rahasia"


def rows(platform):
    with platform.read() as tx:
        return {
            name: sorted(map(repr, tx.execute(select(table))))
            for name, table in metadata().tables.items()
            if name not in ("leases", "gateways", "timeline", "journal_entries")
        }


def files(folder):
    found = (f for f in (folder / "blobs").rglob("*") if f.is_file() and "journal" not in f.parts)
    return {file.relative_to(folder): file.read_bytes() for file in found}


def restored(folder, **places):
    platform = open_platform(Settings(**places), migrate=True)
    with closing(platform):
        assert backups.restore(platform, folder, backups.read_manifest(folder)).differences == []
    return platform


def with_a_log(world, customer, line):
    job_id = customer.start()
    world.nodes[0].print(job_id, line)
    world.finish(job_id)
    world.now += timedelta(seconds=600)
    cleanup.archive_logs(world.platform)
    return job_id


@pytest.fixture(scope="module")
def full(new_database):
    world, customer, ids = furnished(WORDS, **new_database())
    with closing(world):
        add_person(world, customer, "member", "rahasia@example.com")
        yield world, customer, ids


def test_a_backup_restores_every_row_and_file_on_the_other_database(full, postgres, tmp_path):
    world, *_ = full
    settings = world.platform.settings
    backups.back_up(world.platform, tmp_path / "backup", with_files=True)
    other = None if settings.database_url else postgres.new_database()
    with closing(restored(tmp_path / "backup", data_dir=tmp_path, database_url=other)) as copy:
        assert rows(copy) == rows(world.platform)
        assert files(tmp_path) == files(settings.data_dir) != {}
        with pytest.raises(GarduError, match="the database is in use"):
            restored(tmp_path / "backup", data_dir=tmp_path, database_url=other)


@on_sqlite
def test_an_agent_is_told_to_wait_by_an_installation_that_awaits_its_restore(new_world):
    def close_code():
        url = f"{world.url.replace('http', 'ws')}/v1/agent/connect"
        with connect(url) as socket, pytest.raises(ConnectionClosed) as closed:
            socket.recv()
        return closed.value.rcvd.code

    world = new_world(nodes=0, price_idr=0)
    assert close_code() == CloseCode.TRY_AGAIN_LATER
    world.write(keys.bootstrap)
    assert close_code() == UNKNOWN_NODE_CLOSE_CODE


def test_an_export_has_the_organisations_rows_and_no_secret_or_stranger(full):
    world, customer, ids = full
    stranger, file = world.customer(name="Orang Lain"), io.BytesIO()
    org_data.export(world.platform, customer.org_id, file)
    packed = zipfile.ZipFile(file)
    whole = b"".join(map(packed.read, packed.namelist())).decode()
    assert json.loads(packed.read("users.jsonl"))["email"] == "rahasia@example.com"
    assert packed.read(f"logs/{ids['job_id']}.log").decode().endswith(f"{WORDS}\n")
    assert len(packed.read("ledger.jsonl").splitlines()) >= len(customer.entries())
    assert [word for word in (stranger.org_id, "_hash", "sealed") if word in whole] == []
    assert '"params"' not in whole  # No message is left as a code.
    events = [json.loads(line) for line in packed.read("job_events.jsonl").splitlines()]
    assert "Every node exited with code 0." in [event["message"] for event in events]


def test_erasure_leaves_personal_data_only_in_invoices_and_statements_and_touches_nobody_else(full):
    world, customer, _ = full
    other = world.customer(name="Tetangga")
    add_person(world, other, "viewer", "both@example.com")
    add_person(world, customer, "viewer", "both@example.com")
    other.volumes.create("data")
    other.put("data", "a", "{}")
    with pytest.raises(Conflict, match="has not ended"):
        org_data.erase(world.platform, customer.org_id)
    world.admin.delete("/v1/admin/shared-models/umum")
    customer.client.endpoints.delete("chat")
    for job in customer.client.jobs():
        customer.cancel(job.id)
    world.run_for(200, 50)
    Controller(world.platform).step()
    before, balance_idr = rows(world.platform), customer.wallet().balance_idr

    for _ in range(2):
        assert org_data.erase(world.platform, customer.org_id) == balance_idr
    after = rows(world.platform)
    for word in (WORDS, "rahasia@", "riset", "HF_TOKEN", "hooks/gardu", "torchrun"):
        assert {name for name in after if word in str(after[name])} <= {"documents", "statements"}
    assert [after[name] for name in ("ledger", "documents")] == [
        before[name] for name in ("ledger", "documents")
    ]
    for name in before:
        assert {row for row in before[name] if other.org_id in row} <= set(after[name])
    assert "both@example.com" in str(after["users"])
    assert other.contents("data") == {"a": b"{}"}
    assert not (world.platform.settings.data_dir / "blobs" / customer.org_id).exists()
    assert customer.http.get("/v1/me").status_code == 401
    route = f"/v1/admin/orgs/{customer.org_id}/keys"
    assert world.admin.post(route, json={"name": "x"}).status_code == 409
    world.go_to(world.now + timedelta(days=40))
    assert world.admin.get("/v1/admin/finance").is_success
    world.assert_sound()
    for change in ("UPDATE audit_log SET subject = ''", "DELETE FROM audit_log"):
        with pytest.raises(DBAPIError, match="append-only"):
            world.write(lambda tx, change=change: tx.execute(text(change)))


def test_every_table_and_every_sealed_column_is_accounted_for():
    tables = metadata().tables.values()
    owned = [table.name for table in tables if org_tables.rows_of(table, "org") is not None]
    fates = [*org_tables.KEPT, *org_tables.DELETED, *org_tables.BLANKED, *org_tables.USER_TABLES]
    assert sorted(fates) == sorted(owned)
    columns = [column for table in tables for column in table.columns]
    assert {str(column) for column in columns if "sealed" in column.name} == {*key_rotation.OWNERS}
    # A copy of rows would leave a sequence behind.
    assert [table.name for table in tables if table.autoincrement_column is not None] == []


@on_sqlite
def test_an_organisation_that_owes_is_not_erased(world):
    customer = world.customer(0)
    customer.set_terms(credit_limit_idr=10**6)
    run(customer, 36)
    with pytest.raises(Conflict, match="owes Rp740"):
        org_data.erase(world.platform, customer.org_id)


def test_erasure_deletes_the_account_of_one_who_has_left_their_other_organisation(world):
    customer, other = world.customer(), world.customer()
    for org in (customer, other):
        add_person(world, org, "viewer", "left@example.com")
    [member] = [member for member in other.client.members() if member.role == "viewer"]
    other.client.remove_member(member.id)
    org_data.erase(world.platform, customer.org_id)
    assert rows(world.platform)["users"] == []


@on_sqlite
def test_a_backup_is_private_and_harms_nothing_in_its_folder(world, tmp_path):
    with_a_log(world, world.customer(), "kept\n")
    for name in ("disk/lost+found", "broken/files", "broken/.draft-a", "site/files", "site/pages"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("disk", "broken"):
        made = backups.back_up(world.platform, tmp_path / name, with_files=True)
        assert (tmp_path / name / made.database).stat().st_mode & 0o777 == 0o600
    refusals = {"disk": "would delete", "site": "other things", "disk/backup.json": "is a file"}
    for name, refusal in refusals.items():
        with pytest.raises(GarduError, match=refusal):
            backups.back_up(world.platform, tmp_path / name, with_files=False)
    assert [*files(tmp_path / "disk/files").values()] == [b"kept\n"]


@on_sqlite
def test_a_refreshed_backup_drops_what_is_gone_and_damage_is_refused(world, tmp_path):
    customer, folder = world.customer(), tmp_path / "backup"
    with_a_log(world, customer, "old\n")
    assert backups.back_up(world.platform, folder, with_files=True).files == 1
    org_data.erase(world.platform, customer.org_id)
    with_a_log(world, world.customer(), "new\n")
    backups.back_up(world.platform, folder, with_files=True)
    [(name, content)] = files(folder / "files").items()
    [database] = folder.glob("*.sqlite")
    assert content == b"new\n"

    (folder / "files" / name).write_text("bad\n")
    with pytest.raises(GarduError, match="is damaged"):
        restored(folder, data_dir=tmp_path / "a")
    (folder / "files" / name).write_bytes(content)
    restored(folder, data_dir=tmp_path / "a")  # The failure left it empty.
    database.write_bytes(database.read_bytes()[:-1])
    with pytest.raises(GarduError, match="is damaged"):
        backups.read_manifest(folder)
    with pytest.raises(GarduError, match="holds other things"):
        backups.back_up(world.platform, tmp_path, with_files=True)


def test_a_new_key_opens_everything_and_the_old_one_nothing(new_world, tmp_path):
    old, new = "o" * 32, "n" * 32
    world = new_world(encryption_key=old)
    customer, platform = world.customer(), world.platform
    customer.client.set_secret("A", "first")
    customer.client.webhooks.create("https://example.com/a")
    world.nodes[0].is_silent = world.nodes[1].is_silent = True
    job_id = customer.start(secrets=["A"])
    backups.back_up(platform, tmp_path / "backup", with_files=True)
    with pytest.raises(GarduError, match="no key opens"):
        restored(tmp_path / "backup", data_dir=tmp_path / "data", encryption_key=new)

    def use(keys):
        platform.settings = platform.settings.model_copy(update={"encryption_key": keys})

    use(f"{new},{old}")
    assert key_rotation.rotate_key(platform) == 3
    use(old)
    with pytest.raises(GarduError, match="no key opens"):
        key_rotation.rotate_key(platform)
    use(new)
    world.nodes[0].listen()
    assert world.nodes[0].process_of(job_id).assignment.secrets == {"A": "first"}


@on_sqlite
def test_the_commands_change_a_folders_own_key_export_and_ask_before_erasing(world, tmp_path):
    customer, settings = world.customer(), world.platform.settings
    customer.client.set_secret("A", "first")
    first = (key_file := settings.data_dir / vault.KEY_FILE).read_text()

    def admin(*arguments, stdin=None):
        env = {
            "GARDU_DATA_DIR": settings.data_dir,
            "GARDU_DATABASE_URL": settings.database_url or "",
        }
        return gardu("admin", *arguments, stdin=stdin, **env)

    assert admin("rotate-key").stdout == "Encrypted 1 values again.\n"
    key_file.write_text(key_file.read_text().replace(first, ""))
    world.read(key_rotation.require_readable, settings)
    assert admin("export-org", customer.org_id, tmp_path / "a.zip").returncode == 0
    assert (tmp_path / "a.zip").stat().st_mode & 0o777 == 0o600
    assert admin("erase-org", customer.org_id, stdin="n\n").returncode == 1
    assert customer.http.get("/v1/me").is_success


def test_an_old_log_is_deleted_with_an_event_and_its_twin_stays(new_world):
    world = new_world(log_kept_seconds="1d", node_dead_seconds=86400)
    customer = world.customer()
    old, young = (with_a_log(world, customer, "same\n") for _ in range(2))
    world.now += timedelta(days=1, seconds=-1)
    cleanup.delete_logs(world.platform)
    assert ["".join(customer.client.logs(id_)) for id_ in (old, young)] == ["", "same\n"]
    assert customer.events(old)[-1] == ("succeeded", "log_deleted")
    assert len(files(world.platform.settings.data_dir)) == 1
