"""Programs, agents and data of every release keep working."""

import copy
import hashlib
import io
import json
import random
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from datetime import datetime, timedelta

import pytest

from gardu import Client
from gardu.files.chunks import CHUNK_BYTES
from gardu_server.core.recovery import unconfirmed
from gardu_server.core.settings import Settings
from gardu_server.ops import key_rotation
from gardu_server.ops.backup import access_holds, backups
from gardu_server.ops.schema import open_platform
from gardu_server.storage import unused_blobs
from gardu_server.storage.volumes import expiry
from tests.promises import breaks, surface
from tests.promises.release import RELEASES, content_of, read
from tests.support.dashboard import PATIENT, Browser
from tests.support.jobs import await_log, log_of, run, wait_for_file
from tests.support.money import SELLER
from tests.support.processes import ROOT, clean_env
from tests.support.stacks import Embedded
from tests.support.world import World

each_release = pytest.mark.parametrize("release", sorted(RELEASES.iterdir()), ids=lambda r: r.name)


@pytest.fixture(scope="module")
def document():
    return json.loads(json.dumps(surface.openapi()))


def test_the_committed_document_is_the_one_that_is_served(document):
    assert json.loads(surface.DOCUMENT.read_text()) == document, "run 'make docs'"


@each_release
def test_no_route_message_or_name_breaks(release, document):
    promised = read(release, "surface")
    assert list(breaks.of_documents(promised["openapi"], document)) == []
    for way, new in surface.agent_messages().items():
        old = promised["agent"][way]
        assert list(breaks.Comparer(old, new).compare(old, new, way, is_sent=way == "sent")) == []
    assert sorted({*promised["names"]} - {*surface.names()}) == []


def _schema(document, name):
    return document["components"]["schemas"][name]


def _field(document, name, field):
    return _schema(document, name)["properties"][field]


CHANGES = {
    "is gone": lambda d: d["paths"].pop("/v1/wallet"),
    "query state: is gone": lambda d: d["paths"]["/v1/jobs"]["get"].update(parameters=[]),
    "cost_idr: is gone": lambda d: _schema(d, "Attempt")["properties"].pop("cost_idr"),
    "cost_idr: has changed": lambda d: _field(d, "Job", "cost_idr").update(type="number"),
    "name: is now required": lambda d: _schema(d, "JobSpec").update(required=["name"]),
    "id: is now optional": lambda d: _schema(d, "Job")["required"].remove("id"),
    "tier: has lost a value": lambda d: _field(d, "JobSpec", "tier")["enum"].remove("spot"),
    "state: has gained a value": lambda d: _field(d, "Job", "state")["enum"].append("paused"),
    "nodes: has a tighter maximum": lambda d: _field(d, "JobSpec", "nodes").update(maximum=8),
    "retries: has another default": lambda d: _field(d, "JobSpec", "retries").update(default=1),
    "steps: is gone": lambda d: _schema(d, "Pretrain")["properties"].pop("steps"),
}


@pytest.mark.parametrize("complaint", CHANGES)
def test_a_breaking_change_is_named_and_its_opposite_is_not_one(document, complaint):
    CHANGES[complaint](changed := copy.deepcopy(document))
    assert any(complaint in found for found in breaks.of_documents(document, changed))
    if "default" not in complaint:
        assert list(breaks.of_documents(changed, document)) == []


def still_there(then, now):
    """`now`, less the fields that it has gained."""
    if isinstance(then, dict) and isinstance(now, dict):
        return {key: still_there(then[key], now[key]) for key in then.keys() & now.keys()}
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return list(map(still_there, then, now))
    return now


@each_release
@pytest.mark.parametrize("way", ["the folder itself", "its backup on PostgreSQL"])
def test_its_data_opens_whole(release, way, tmp_path, request):
    with tarfile.open(release / "data.tar.xz") as packed:
        packed.extractall(tmp_path, filter="data")
    places = {"data_dir": tmp_path / "data"}
    if "backup" in way:
        url = request.getfixturevalue("postgres").new_database()
        places = {"data_dir": tmp_path / "new", "database_url": url}
    with closing(open_platform(Settings(**places), migrate=True)) as platform:
        if "backup" in way:
            backups.restore(
                platform, tmp_path / "backup", backups.read_manifest(tmp_path / "backup")
            )
            with platform.write() as tx:  # No journal says what was revoked after this backup.
                held = access_holds.listed(tx)
                assert held
                unconfirmed.lift(tx, *(one.id for one in held))
    recorded = read(release, "answers")
    start, keys = datetime.fromisoformat(recorded["now"]), recorded["keys"]
    with closing(World(0, start=start, price_idr=None, **places, **PATIENT, **SELLER)) as world:
        admin, customer = world.http(keys["admin"]), world.http(keys["customer"])
        assert len(recorded["answers"]) > 40
        for path, then in recorded["answers"].items():
            now = content_of((admin if "/admin/" in path else customer).get(path))
            assert still_there(then, now) == then, path
        world.read(key_rotation.require_readable, world.platform.settings)
        assert Browser(world).sign_in("owner@example.com").path == "/"
        assert customer.post("/v1/jobs", json={"command": "x", "gpu_type": "h200"}).is_success
        world.assert_sound()
        used = customer.get("/v1/storage").json()["allowances"]
        jobs = customer.get("/v1/storage/jobs").json()["items"]
        assert used[1]["stored_bytes"] == sum(job["outputs_bytes"] for job in jobs) > 0


def test_an_output_of_0_1_0_that_is_larger_than_a_chunk_is_read_backed_up_and_deleted(tmp_path):
    release, data = RELEASES / "0.1.0", tmp_path / "data"
    with tarfile.open(release / "data.tar.xz") as packed:
        packed.extractall(tmp_path, filter="data")
    content = random.Random(0).randbytes(CHUNK_BYTES + 1)
    sha256 = hashlib.sha256(content).hexdigest()
    with closing(sqlite3.connect(data / "gardu.db")) as database, database:
        [(org_id, job_id)] = database.execute("SELECT org_id, job_id FROM outputs")
        database.execute("UPDATE outputs SET sha256 = ?, size_bytes = ?", [sha256, len(content)])
    stored = data / "blobs" / org_id / sha256
    stored.write_bytes(content)
    open_platform(Settings(data_dir=data), migrate=True).close()
    recorded = read(release, "answers")
    start = datetime.fromisoformat(recorded["now"])
    with closing(World(0, start=start, price_idr=None, data_dir=data, **PATIENT)) as world:
        key = recorded["keys"]["customer"]
        client, http = world.keep(Client(world.url, key)), world.http(key)
        [output], [file] = client.outputs(job_id), client.download(job_id, tmp_path / "out")
        over_rest = http.get(f"/v1/jobs/{job_id}/outputs/{output.id}").content
        backups.back_up(world.platform, tmp_path / "new", with_files=True)
        [backed_up] = (tmp_path / "new").rglob(sha256)
        for copied in file.read_bytes(), over_rest, backed_up.read_bytes():
            assert hashlib.sha256(copied).hexdigest() == output.sha256 == sha256
        assert http.delete(f"/v1/jobs/{job_id}/outputs").json() == {"size_bytes": len(content)}
        world.now += timedelta(hours=2)
        expiry.delete_expired(world.platform)
        unused_blobs.delete_expired(world.platform)
        assert not stored.exists()
        world.assert_sound()


@each_release
def test_its_own_agent_works_for_this_server_and_can_be_upgraded(release, tmp_path):
    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True).stdout

    commit = git("log", "-1", "--format=%H", "--", release).decode().strip()
    if not commit:
        pytest.skip("the history that holds this release is absent")
    source = io.BytesIO(git("archive", commit, "sdk", "worker", "backend"))
    with tarfile.open(fileobj=source) as packed:
        packed.extractall(tmp_path / "old", filter="data")
    # 0.1.0 spawns with `setsid`, which conda's build of Python lacks.
    for supervisor in (tmp_path / "old").glob("worker/gardu_agent/supervisor.py"):
        supervisor.write_text(supervisor.read_text().replace("setsid=True", "setpgroup=0"))
    env = {"PYTHONPATH": ":".join(map(str, (tmp_path / "old").iterdir()))}
    where = [sys.executable, "-c", "import gardu_agent; print(gardu_agent.__file__)"]
    assert subprocess.check_output(where, env=clean_env(**env), text=True).startswith(str(tmp_path))
    with Embedded(tmp_path, nodes=0) as stack:
        old = stack.join("old", env=env)
        client = stack.customer()
        client.set_secret("WORD", "halo")
        job, log = run(client, "echo $WORD | tee $GARDU_OUTPUT_DIR/a", secrets=["WORD"])
        assert (job.state, "halo" in log, job.cost_idr > 0) == ("succeeded", False, True)
        assert [file.read_text() for file in client.download(job.id, tmp_path)] == ["halo\n"]
        assert [node.agent_version for node in stack.admin.nodes()] == [release.name]
        failed, _ = run(client, "exit 3")
        assert "the command exited with code 3" in failed.reason.message

        # An upgraded agent adopts the supervisor that its predecessor has left running.
        job = client.submit(
            {"command": f"echo begun; {wait_for_file(tmp_path / 'go')}; echo ended"}
        )
        await_log(client, job, "begun")
        old.kill()
        stack.join("old")
        (tmp_path / "go").touch()
        job = client.wait(job.id)
        assert (job.state, len(job.attempts)) == ("succeeded", 1)
        assert log_of(client, job) == "begun\nended\n"
        stack.assert_sound()
