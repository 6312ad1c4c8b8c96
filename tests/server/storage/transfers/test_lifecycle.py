import io
import zipfile
from datetime import timedelta

import pytest

from gardu import ApiError
from gardu.files.chunks import CHUNK_BYTES
from gardu_server.ops import key_rotation, org_data
from gardu_server.storage.transfers import runner, service
from tests.support.processes import eventually
from tests.support.recovery import column, on_sqlite


def test_another_worker_goes_on_once_the_lease_has_run_out(rig, site, large):
    site.files["/big"] = large
    transfer, second = rig.stalled(site, f"{site.url}/big"), rig.new_runner()
    assert rig.finish(transfer, second).state == "running"
    rig.world.now += runner.LEASE
    assert rig.finish(transfer, second).state == "succeeded"
    assert site.starts() == [0, 0, CHUNK_BYTES]
    assert rig.contents() == {"big": large}
    rig.customer.put("data", "big", b"newer")
    site.may_go_on.set()
    rig.runner.join(120)
    assert rig.contents() == {"big": b"newer"}, "the first worker has lost its lease"
    rig.world.assert_sound()


@on_sqlite
def test_a_worker_keeps_its_lease_and_gives_it_back_when_it_stops(rig, site, large):
    site.files["/big"] = large
    transfer, second = rig.stalled(site, f"{site.url}/big"), rig.new_runner()
    rig.world.now += runner.LEASE
    rig.runner.step()
    assert rig.finish(transfer, second).state == "running"
    rig.runner.stop(0)
    site.may_go_on.set()
    rig.runner.join(120)
    assert rig.contents() == {}
    assert rig.finish(transfer, second).state == "succeeded"


def test_a_cancelled_import_stops_and_leaves_no_half_file(rig, site, large):
    site.files["/big"] = large
    transfer = rig.stalled(site, f"{site.url}/big")
    cancelled = rig.transfers.cancel(transfer.id)
    site.may_go_on.set()
    assert rig.finish(transfer) == rig.transfers.cancel(transfer.id) == cancelled
    assert (cancelled.state, rig.contents()) == ("cancelled", {})


def test_an_organisation_has_two_at_once_and_holds_up_no_other(rig, site, large):
    site.files |= {"/big": large, "/small": b"x"}
    first, second = (rig.stalled(site, f"{site.url}/big?{n}", f"/{n}") for n in (1, 2))
    third = rig.transfers.start_import("data", "/", f"{site.url}/small")
    other = rig.new_customer().client.transfers
    others = other.start_import("data", "/", f"{site.url}/small")
    rig.runner.step()
    eventually(lambda: other.get(others.id).state == "succeeded")
    assert rig.finish(third, rig.new_runner()).state == "queued"
    site.may_go_on.set()
    rig.runner.join(120)
    assert [rig.finish(one).state for one in (first, second, third)] == ["succeeded"] * 3


@on_sqlite
def test_a_deleted_volume_gets_no_files(rig, site, large):
    site.files["/big"] = large
    transfer = rig.stalled(site, f"{site.url}/big")
    rig.customer.volumes.delete("data")
    rig.customer.volumes.create("data")
    site.may_go_on.set()
    assert rig.finish(transfer).reason.message == "The volume has been deleted."
    assert (rig.contents(), rig.customer.volumes.usage().stored_bytes) == ({}, 0)


@on_sqlite
def test_the_quota_and_the_wallet_refuse_as_for_an_upload(new_rig, site):
    rig = new_rig(site.address, storage_price_idr_per_gb_month=10**9)
    site.files["/a"] = b"x" * 2000
    rig.customer.set_quota(max_storage_gb=1.5e-6)
    assert rig.imported(f"{site.url}/a").reason.code == "quota_exceeded"
    poor = rig.world.customer(credit_idr=1)
    poor.volumes.create("data")
    transfer = poor.client.transfers.start_import("data", "/", f"{site.url}/a")
    rig.runner.step()
    assert poor.client.transfers.wait(transfer.id).reason.code == "insufficient_funds"
    assert rig.contents() == poor.contents("data") == {}


def test_a_signature_and_a_secret_are_shown_to_nobody_and_erased(rig, site, capfd):
    rig.customer.client.set_secret("TOKEN", "hunter2")
    url = f"https://me:hunter2@{site.address}/a?signature=hunter2#hunter2"
    transfer = rig.transfers.start_import("data", "/", url, secrets=["TOKEN"])
    assert transfer.source == f"{site.url}/a"
    stored = str(column(rig.world, "volume_transfers.sealed_url"))
    key_rotation.rotate_key(rig.world.platform)
    shown = rig.finish(transfer).model_dump_json()
    assert site.asked[0].target == "/a?signature=hunter2"
    assert column(rig.world, "volume_transfers.sealed_url") == [None]
    org_data.export(rig.world.platform, rig.customer.org_id, packed := io.BytesIO())
    with zipfile.ZipFile(packed) as archive:
        exported = {name: archive.read(name).decode() for name in archive.namelist()}
    assert transfer.id in exported["volume_transfers.jsonl"]
    assert "volume.import_started" in exported["audit_log.jsonl"]
    assert "hunter2" not in stored + shown + str(exported) + str(capfd.readouterr())


def test_an_erasure_ends_a_running_import(rig, site, large):
    site.files["/big"] = large
    rig.stalled(site, f"{site.url}/big")
    org_data.erase(rig.world.platform, rig.customer.org_id)
    site.may_go_on.set()
    rig.runner.join(120)
    for name in ("volume_transfers.id", "fetched_chunks.stamp", "chunks.sha256"):
        assert column(rig.world, name) == []


@on_sqlite
def test_transfers_are_made_once_listed_bounded_and_forgotten(rig, site, monkeypatch):
    monkeypatch.setattr(service, "MAX_UNFINISHED", 2)
    rig.customer.volumes.create("other")
    first, again = (
        rig.transfers.start_import("data", "/", f"{site.url}/a", idempotency_key="k") for _ in "12"
    )
    second = rig.transfers.start_import("other", "/", f"{site.url}/a")
    with pytest.raises(ApiError, match="has 2 unfinished transfers"):
        rig.transfers.start_import("data", "/", f"{site.url}/a")
    assert list(rig.transfers.list()) == [second, first]
    assert list(rig.transfers.list(volume="data")) == [again]
    rig.transfers.cancel(first.id)
    rig.world.now += service.KEPT + timedelta(seconds=1)
    rig.world.write(service.forget_old)
    assert list(rig.transfers.list()) == [second]


@on_sqlite
def test_a_bad_request_is_refused_at_once_and_not_quoted(rig, site):
    rig.customer.client.set_secret("SPACED", "hunter2 x")
    rig.customer.client.set_secret("TOKEN", "hunter2")
    s3 = {"source": "s3://bucket/a", "endpoint": site.url}
    cases = [
        ({"source": f"http://{site.address}/a?hunter2"}, "must start with https://"),
        ({"source": "file:///hunter2"}, "must start with https://"),
        ({"source": "https://"}, "is not a URL"),
        ({"source": "https://127.0.0.1:99999/hunter2"}, "is not a URL"),
        ({"source": "s3://key:hunter2@bucket/a"}, "give the key as a secret"),
        (s3 | {"source": "s3://bucket/a/../b"}, "must be s3://BUCKET/PREFIX"),
        ({"source": "hf://../x"}, "must be hf://OWNER/MODEL"),
        ({"source": "hf://a/b@%2e%2e"}, "must be hf://OWNER/MODEL"),
        ({"source": site.url, "path": "../x"}, "path: "),
        ({"source": site.url, "endpoint": site.url}, "endpoint: does not apply"),
        ({"source": site.url, "secrets": "ABSENT"}, "there is no secret 'ABSENT'"),
        ({"source": site.url, "secrets": "SPACED"}, "a token with no spaces"),
        (s3 | {"secrets": "TOKEN"}, "KEY_ID:SECRET_KEY"),
        (s3 | {"endpoint": f"https://me:hunter2@{site.address}"}, "with no password"),
    ]
    for body, problem in cases:
        answer = rig.customer.http.post("/v1/volumes/data/imports", json=body)
        assert (answer.status_code, problem in answer.json()["detail"]) == (422, True), answer.text
        assert "hunter2" not in answer.text
    assert list(rig.transfers.list()) == []
