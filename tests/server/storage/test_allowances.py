"""Code, outputs and checkpoints: what is free, what is billed, and deleting them."""

import io
import random
import tarfile
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import text

from gardu import ApiError, Client
from gardu.client.transport import Transport
from gardu.protocol.agent import MountResult
from gardu_agent.storage.shared_mount import Caretaker, SharedMount
from gardu_server.identity.permissions import SYSTEM
from gardu_server.notifications import mail
from gardu_server.notifications.models import Mail
from gardu_server.ops import org_data, reconciliation
from gardu_server.storage import stores
from gardu_server.storage.models import Chunk, Space
from gardu_server.storage.volumes import checkpoints, mounts
from gardu_server.storage.volumes.billing import add_bytes, charge_due
from gardu_worker.service import clean_up
from tests.server.storage.test_stored_checkpoints import AgentClient
from tests.support.recovery import on_sqlite
from tests.support.world import Node

MIDNIGHT = datetime(2027, 1, 14, 17, tzinfo=UTC)  # In Jakarta.
DAY_SECONDS = 86400
# A rupiah for each byte-day, and allowances of 1000, 2000 and 3000 bytes.
TERMS = {
    "storage_price_idr_per_gb_month": 30 * 10**9,
    "free_code_gb": 1e-6,
    "free_outputs_gb": 2e-6,
    "free_checkpoints_gb": 3e-6,
}


@pytest.fixture
def make_world(new_world):
    def make(terms=TERMS, has_mount=True):
        world = new_world(nodes=0, start=MIDNIGHT, **terms)
        world.nodes = [Node(world, "n0", 8, has_shared_dir=has_mount, mount_id="lustre")]
        return world

    return make


@pytest.fixture
def world(make_world):
    return make_world()


def archive(size_bytes, seed=0):
    """It takes a little more than `size_bytes`, since its content does not compress."""
    buffer, file = io.BytesIO(), tarfile.TarInfo("data")
    file.size = size_bytes
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        tar.addfile(file, io.BytesIO(random.Random(seed).randbytes(size_bytes)))
    return buffer.getvalue()


def upload(customer, content):
    return customer.http.post("/v1/code", content=content)


def write_output(world, job_id, path, content):
    node = world.nodes[0]
    route = f"/v1/agent/attempts/{node.process_of(job_id).assignment.attempt_id}/output"
    world.http(node.credential).put(
        route, params={"path": path}, content=content
    ).raise_for_status()


def inflate(tx, job_id, size_bytes):
    """As if the one byte of its checkpoints were that many."""
    space = tx.get_one(Space, checkpoints.of_job(tx, job_id).space_id)
    space.stored_bytes = tx.query(Chunk).filter_by(space_id=space.id).one().size_bytes = size_bytes
    add_bytes(tx, space.org_id, size_bytes - 1, "checkpoints")


def run(customer, outputs=None, mounted_bytes=None, **spec):
    world, job_id = customer.world, customer.start(**spec)
    for path, content in (outputs or {}).items():
        write_output(world, job_id, path, content)
    if mounted_bytes:
        world.nodes[0].process_of(job_id).report.has_checkpoints = True
        assert AgentClient(world, job_id, 0).write("step-1") == 200
        world.write(inflate, job_id, mounted_bytes)
    world.finish(job_id)
    clean_up(world.platform)
    return job_id


def wait(world, **time):
    world.now += timedelta(**time)
    charge_due(world.platform)
    clean_up(world.platform)


def stored(customer):
    return {one.kind: one.stored_bytes for one in customer.volumes.usage().allowances}


def paid_idr(customer):
    return [-entry.amount_idr for entry in reversed(customer.entries()) if entry.kind == "storage"]


def objects(customer):
    keys = stores.named(customer.world.platform.settings, None).keys_under(customer.org_id)
    return [key for key in keys if "/logs/" not in key]


def refusal(call, *arguments):
    with pytest.raises(ApiError) as caught:
        call(*arguments)
    return caught.value.code


def notices(world, language="en"):
    with world.platform.read() as tx:
        queued = tx.query(Mail).filter_by(type="storage.allowance_passed").order_by(Mail.id).all()
    zone = world.platform.settings.time_zone
    return [mail.render(one.type, one.data, language, zone) for one in queued]


def test_each_kind_is_billed_for_what_is_over_its_own_allowance(world):
    customer, code = world.customer(), archive(1500)
    upload(customer, code).raise_for_status()
    upload(customer, code).raise_for_status()
    customer.volumes.create("data")
    customer.put("data", "a", bytes(7))
    job_id = run(customer, {"a": bytes(1300), "copy": bytes(1300)}, mounted_bytes=2999)
    assert stored(customer) == {"code": len(code), "outputs": 2600, "checkpoints": 2999}
    over = [len(code) - 1000, 600, 0]
    usage = customer.volumes.usage()
    assert [one.cost_idr_per_month for one in usage.allowances] == [30 * size for size in over]
    wait(world, hours=12)
    assert customer.client.storage.delete_outputs(job_id).size_bytes == 2600
    wait(world, hours=12)
    wait(world, days=1)
    assert paid_idr(customer) == [7 + over[0] + 300, 7 + over[0]]
    _, first = customer.volumes.charges()
    parts = first.code_byte_seconds, first.outputs_byte_seconds, first.checkpoints_byte_seconds
    assert parts == (over[0] * DAY_SECONDS, 300 * DAY_SECONDS, 0)
    assert first.byte_seconds == sum(parts) + 7 * DAY_SECONDS
    world.assert_sound()
    world.write(lambda tx: tx.execute(text("UPDATE storage_allowances SET stored_bytes = 1")))
    assert len(world.read(reconciliation.check, SYSTEM).differences) == 3


def test_the_default_settings_bill_a_large_job(make_world):
    world = make_world(terms={})
    customer = world.customer()
    run(customer, mounted_bytes=650 * 10**9)
    wait(world, days=1)
    assert paid_idr(customer) == [30_000]  # 600 GB at Rp1.500 for 30 days.
    [(subject, body)] = notices(world)
    assert "checkpoints" in subject
    assert "50 GB" in body
    assert "Rp1.500" in notices(world, "id")[0][1]


@on_sqlite
def test_a_notice_comes_again_only_after_a_midnight_within_the_allowance(world):
    customer = world.customer()
    run(customer, {"a": bytes(2000)})
    assert notices(world) == []
    for days, expected in (0, 1), (0, 1), (1, 2):
        wait(world, days=days)
        customer.client.storage.delete_outputs(run(customer, {"a": b"x"}))
        assert len(notices(world)) == expected


def test_an_admins_allowance_holds_from_that_second_for_one_organisation(world):
    customer, other = world.customer(), world.customer()
    for owner in customer, other:
        run(owner, {"a": bytes(2400)})
    admin = world.keep(Client(world.url, world.admin_key)).admin
    wait(world, hours=6)
    admin.set_allowances(customer.org_id, outputs_gb=1)
    wait(world, hours=18)
    admin.set_allowances(customer.org_id)
    wait(world, days=1)
    assert (paid_idr(customer), paid_idr(other)) == ([100, 400], [400, 400])
    world.assert_sound()


@on_sqlite
def test_with_no_money_nothing_is_added_past_the_allowance_and_nothing_is_lost(world):
    customer = world.customer(credit_idr=20_000)
    code = archive(500)
    upload(customer, code).raise_for_status()
    job_id = run(customer, {"a": bytes(50_000)})
    customer.reserve(price_idr=0, duration=10 * DAY_SECONDS, gpus_per_node=8)
    running_id = customer.start()
    world.run_for(DAY_SECONDS, DAY_SECONDS / 2)
    world.nodes[0].step(running_id)
    charge_due(world.platform)
    assert (customer.wallet().balance_idr, customer.volumes.usage().owed_idr) == (0, 28_000)

    assert upload(customer, code).status_code == 201
    assert upload(customer, archive(10)).status_code == 201
    before = objects(customer)
    refused = upload(customer, archive(900))
    assert (refused.status_code, objects(customer)) == (402, before)
    assert "free allowance for code" in refused.json()["detail"]
    refused = customer.http.post("/v1/jobs", json={"command": "x"})
    assert "free allowance for outputs" in refused.json()["detail"]

    write_output(world, running_id, "late", b"kept")
    [output] = customer.http.get(f"/v1/jobs/{job_id}/outputs").json()["items"]
    assert customer.http.get(f"/v1/jobs/{job_id}/outputs/{output['id']}").content == bytes(50_000)
    customer.client.storage.delete_outputs(job_id)
    assert customer.http.post("/v1/jobs", json={"command": "x"}).status_code == 201
    world.assert_sound()


def test_a_small_top_up_buys_no_job_while_storage_is_owed(world):
    customer = world.customer(credit_idr=20_000)
    run(customer, mounted_bytes=103_000)
    wait(world, days=1)
    customer.credit(20_000)  # Enough for a job's hold, until the arrears take it.
    assert refusal(customer.client.submit, {"command": "x"}) == "insufficient_funds"
    customer.credit(160_000)  # Now it has the Rp80.000 that is owed, and a day's cost.
    assert customer.client.submit({"command": "x"}).state == "queued"


def test_where_storage_has_no_price_an_allowance_is_a_limit(make_world):
    world = make_world(TERMS | {"storage_price_idr_per_gb_month": 0})
    customer = world.customer()
    assert upload(customer, archive(1000)).json()["code"] == "quota_exceeded"
    job_id = run(customer, mounted_bytes=3001)
    assert refusal(customer.client.submit, {"command": "x"}) == "quota_exceeded"
    assert "cannot add more" in notices(world)[0][1]
    customer.client.storage.delete_checkpoints(job_id)
    assert customer.client.submit({"command": "x"}).state == "queued"


@on_sqlite
def test_an_object_leaves_the_store_only_when_nothing_names_it(world):
    customer, content = world.customer(), archive(10)
    storage = customer.client.storage
    code_id = upload(customer, content).json()["id"]
    job_id = customer.start()
    write_output(world, job_id, "a", b"replaced")
    write_output(world, job_id, "a", content)
    world.finish(job_id)
    assert (stored(customer)["outputs"], len(objects(customer))) == (len(content), 3)
    storage.delete_code(code_id)
    wait(world, hours=2)
    assert (list(storage.code()), len(objects(customer))) == ([], 1)
    storage.delete_outputs(job_id)
    code_id = upload(customer, content).json()["id"]
    wait(world, hours=2)
    assert len(objects(customer)) == 1
    storage.delete_code(code_id)
    wait(world, hours=2)
    assert (objects(customer), list(storage.jobs())) == ([], [])
    world.assert_sound()


def test_an_upload_is_refused_while_its_object_is_being_deleted(world, monkeypatch):
    customer, content = world.customer(), archive(10)
    customer.client.storage.delete_code(upload(customer, content).json()["id"])
    delete, statuses = stores.Folder.delete, []

    def upload_then_delete(store, key):
        statuses.append(upload(customer, content).status_code)
        delete(store, key)

    monkeypatch.setattr(stores.Folder, "delete", upload_then_delete)
    wait(world, hours=2)
    assert (statuses, upload(customer, content).status_code) == ([503], 201)
    assert len(objects(customer)) == 1


def test_nothing_is_deleted_while_a_job_or_an_endpoint_needs_it(world):
    customer = world.customer()
    storage, code_id = customer.client.storage, upload(customer, archive(10)).json()["id"]
    job_id = run(customer, {"config.json": b"{}"}, mounted_bytes=5, code=code_id)
    resuming_id = customer.submit(resume_from=job_id, code=code_id)
    before = stored(customer)
    assert refusal(storage.delete_code, code_id) == "in_use"
    assert refusal(storage.delete_checkpoints, job_id) == "in_use"
    assert refusal(storage.delete_checkpoints, resuming_id) == "in_use"
    assert refusal(storage.delete_outputs, resuming_id) == "in_use"
    customer.cancel(resuming_id)
    endpoint = {"name": "chat", "model": job_id, "code": code_id, "min_replicas": 0}
    customer.http.post("/v1/endpoints", json=endpoint).raise_for_status()
    assert refusal(storage.delete_code, code_id) == "in_use"
    assert refusal(storage.delete_outputs, job_id) == "in_use"
    assert stored(customer) == before
    customer.http.delete("/v1/endpoints/chat").raise_for_status()
    storage.delete_code(code_id)
    storage.delete_outputs(job_id)
    storage.delete_checkpoints(job_id)
    assert set(stored(customer).values()) == {0}
    for spec in {"code": code_id}, {"resume_from": job_id}:
        assert customer.http.post("/v1/jobs", json={"command": "x", **spec}).status_code == 422
    world.assert_sound()


@on_sqlite
def test_uploaded_checkpoints_count_and_can_be_deleted(make_world):
    world = make_world(has_mount=False)
    customer = world.customer()
    job_id = customer.start()
    agent = AgentClient(world, job_id, 0)
    assert agent.write("step-1", bytes(3500)) == 200
    agent.report_round(1, is_saved=True)
    world.finish(job_id)
    wait(world, days=1)
    [listed] = customer.client.storage.jobs()
    assert (listed.checkpoints_bytes, paid_idr(customer)) == (3500, [500])
    assert customer.client.storage.delete_checkpoints(job_id).size_bytes == 3500
    wait(world, days=1)
    assert (objects(customer), paid_idr(customer)) == ([], [500])
    world.assert_sound()


@on_sqlite
def test_a_node_hears_of_a_request_that_takes_the_place_of_another(world):
    customer, [node], heard = world.customer(), world.nodes, []
    for subject_id in "vol_a", "vol_b":
        with world.platform.write() as tx:
            for task in mounts.tasks(tx, "lustre"):
                mounts.record_result(tx, "lustre", MountResult(task=task, was_found=True))
            mounts.add(tx, customer.org_id, subject_id, "lustre")
            mounts.delete(tx, subject_id)
        wait(world, seconds=5)
        heard.append(node.link.desired().mount_requests)
    assert len({0, *heard}) == 3


def test_a_node_of_the_mount_uploads_and_deletes(world, tmp_path):
    customer = world.customer()
    job_id = customer.start()
    [node] = world.nodes
    node.checkpoint(job_id)  # And it ends without uploading it, as an older agent does.
    world.finish(job_id)
    folders = {name: tmp_path / name / "checkpoints" for name in ("lustre", "other")}
    for parent in folders.values():
        parent.mkdir(parents=True)
        (parent / ".mount-id").touch()
    saved = folders["lustre"] / job_id / "step-1"
    saved.parent.mkdir()
    saved.write_bytes(bytes(4000))
    saved.with_name("latest").hardlink_to(saved)
    nodes = {"lustre": node, "other": Node(world, "n1", 1, mount_id="other")}

    def run_tasks(mount):
        server = Transport(world.url, nodes[mount].credential, 30)
        Caretaker(SharedMount(folders[mount].parent, server, None)).run_tasks()
        server.close()
        wait(world, seconds=5)
        return stored(customer)["checkpoints"], bool(node.link.desired().mount_requests)

    assert [run_tasks("other"), run_tasks("lustre")] == [(0, 1), (4000, 0)]
    assert customer.contents(f"{job_id}.checkpoints").keys() == {"latest", "step-1"}
    customer.client.storage.delete_checkpoints(job_id)
    assert [run_tasks("other"), saved.exists()] == [(0, 1), True]
    assert [run_tasks("lustre"), saved.parent.exists()] == [(0, 0), False]
    world.assert_sound()


def test_what_an_older_release_stored_is_billed_only_from_the_upgrade(world):
    customer = world.customer()
    run(customer, {"a": bytes(2400)})
    as_migrated = text("UPDATE storage_allowances SET free_bytes = NULL, stored_bytes = 2100")
    world.write(lambda tx: tx.execute(as_migrated))
    wait(world, days=10, hours=12)
    wait(world, hours=12)
    assert paid_idr(customer) == [200]
    world.assert_sound()


def test_an_erasure_stops_the_charge(world):
    customer = world.customer()
    upload(customer, archive(2000))
    run(customer, {"a": bytes(5000)}, mounted_bytes=5000)
    org_data.erase(world.platform, customer.org_id)
    wait(world, days=1)
    assert (paid_idr(customer), objects(customer)) == ([], [])
    world.assert_sound()
