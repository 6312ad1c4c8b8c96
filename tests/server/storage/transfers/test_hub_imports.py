import json
import os

import pytest

from gardu.files.chunks import CHUNK_BYTES
from gardu_server.notifications import address_guard
from tests.support.file_server import COMMIT
from tests.support.model_jobs import require_hub
from tests.support.recovery import on_sqlite

pytestmark = on_sqlite
REPO = {"config.json": b"{}", "model.safetensors": b"weights", "onnx/a #1?.onnx": b"graph"}


@pytest.fixture
def rig(new_rig, site, monkeypatch):
    """Nothing but the worker's own environment allows this hub."""
    monkeypatch.setenv("HF_ENDPOINT", site.url)
    monkeypatch.setenv("HF_TOKEN", "the-servers-own")
    return new_rig()


def test_a_model_arrives_and_a_repeat_moves_only_what_differs(rig, site):
    site.publish("acme/tiny", REPO)
    done = rig.imported("hf://acme/tiny", "/tiny")
    assert (done.state, done.files, done.size_bytes) == ("succeeded", 3, 14)
    assert rig.contents() == {f"tiny/{path}": data for path, data in REPO.items()}
    site.publish("acme/tiny", REPO | {"config.json": b"{ }"})
    assert rig.imported("hf://acme/tiny", "/tiny").moved_bytes == 3
    assert {asked.headers.get("authorization") for asked in site.asked} == {None}


def test_a_dataset_at_a_revision_with_a_token_and_filters(rig, site):
    site.publish("acme/rows", REPO, "dataset", "refs/pr/3")
    rig.customer.client.set_secret("HF_TOKEN", "hf_own")
    options = {"secrets": ["HF_TOKEN"], "include": ["*.json", "*.onnx"], "exclude": ["onnx"]}
    done = rig.imported("hf://datasets/acme/rows@refs/pr/3", **options)
    assert done.source == "hf://datasets/acme/rows@refs/pr/3"
    assert rig.contents() == {"config.json": b"{}"}
    assert {asked.headers["authorization"] for asked in site.asked} == {"Bearer hf_own"}


def test_a_large_file_resumes_and_is_checked(rig, site, large):
    site.publish("acme/big", {"model.safetensors": large})
    site.break_at = [CHUNK_BYTES + 9]
    assert rig.imported("hf://acme/big/model.safetensors", "/w").state == "succeeded"
    assert site.starts()[-2:] == [0, CHUNK_BYTES]
    assert rig.contents() == {"w": large}


@pytest.mark.parametrize("path", ["config.json", "model.safetensors"])
@pytest.mark.parametrize(("more", "code"), [(0, "checksum_mismatch"), (1, "source_changed")])
def test_a_file_that_is_not_as_listed_is_not_stored(rig, site, path, more, code):
    site.publish("acme/tiny", REPO)
    site.files[f"/acme/tiny/resolve/{COMMIT}/{path}"] = b"x" * (len(REPO[path]) + more)
    assert rig.imported("hf://acme/tiny").reason.code == code
    assert rig.contents() == {}


@pytest.mark.parametrize("name", ["../up", "/root", "a//b", "a/./b", "nul\0", "x" * 256, "full/"])
def test_a_name_that_is_no_path_stops_the_import_before_it_moves_anything(rig, site, name):
    site.publish("acme/tiny", {"good": b"1", name: b"2"})
    failed = rig.imported("hf://acme/tiny", "/in")
    assert (failed.reason.code, failed.moved_bytes, rig.contents()) == ("bad_name", 0, {})
    assert name[:200] in failed.reason.message


def test_an_answer_that_is_no_listing_and_an_absent_repository_are_named(rig, site):
    site.files["/api/models/acme/page/revision/main"] = b"<html>"
    assert rig.imported("hf://acme/page").reason.code == "bad_answer"
    message = rig.imported("hf://acme/absent").reason.message
    assert message == "127.0.0.1 has no 'hf://acme/absent' (404)."


def test_a_source_with_more_files_than_a_volume_holds_moves_none(new_rig, rig, site):
    site.publish("acme/tiny", REPO)
    failed = new_rig(max_volume_files=2).imported("hf://acme/tiny")
    assert (failed.reason.code, failed.moved_bytes) == ("too_large", 0)


def test_a_real_model(new_rig, monkeypatch):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    require_hub(model)
    monkeypatch.setenv("HF_ENDPOINT", os.environ.get("HF_ENDPOINT", "https://huggingface.co"))
    rig = new_rig()
    rig.runner = rig.new_runner(address_guard.resolve)
    done = rig.imported(f"hf://{model}", include=["*.json", "model.safetensors"])
    assert (done.state, done.reason) == ("succeeded", None)
    assert rig.imported(f"hf://{model}/1_Pooling", "/pooling").files == 1
    contents = rig.contents()
    assert json.loads(contents["config.json"])["hidden_size"] == 384
    assert contents["pooling/config.json"] == contents["1_Pooling/config.json"]
    assert len(contents["model.safetensors"]) > 5 * CHUNK_BYTES
    assert rig.imported(f"hf://{model}/model.safetensors").moved_bytes == 0
