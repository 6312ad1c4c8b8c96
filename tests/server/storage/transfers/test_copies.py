import json
import os

import pytest
from sqlalchemy import update

from gardu import ApiError
from gardu_server.ops.schema import table
from gardu_server.storage.volumes import chunks, service
from tests.support.dashboard import add_person, signed_in
from tests.support.processes import gardu
from tests.support.recovery import on_sqlite


def tree_of(customer, name, path):
    return {
        one.path.removeprefix(path): (one.kind, one.mode, one.modified_ns, one.target, one.chunks)
        for one in customer.volumes.entries(name, path)
    }


@pytest.fixture
def source(rig, tmp_path):
    """The volume `a`, with a whole tree below `x`."""
    (tmp_path / "x/empty").mkdir(parents=True)
    (tmp_path / "x/step-1").mkdir()
    (tmp_path / "x/step-1/run.sh").write_text("run")
    (tmp_path / "x/step-1/run.sh").chmod(0o750)
    os.utime(tmp_path / "x/step-1/run.sh", ns=(5, 5))
    (tmp_path / "x/latest").symlink_to("step-1")
    rig.customer.volumes.create("a")
    rig.customer.volumes.upload(tmp_path / "x", "a", "x")


def test_a_whole_tree_is_copied_without_moving_or_billing_a_byte(rig, source):
    stored_bytes = rig.customer.volumes.usage().stored_bytes
    done = rig.imported("a:/x", "/y")
    assert (done.kind, done.reason, done.done_files, done.moved_bytes) == ("copy", None, 2, 0)
    assert tree_of(rig.customer, "data", "y") == tree_of(rig.customer, "a", "x")
    assert rig.customer.volumes.usage().stored_bytes == stored_bytes
    rig.customer.volumes.delete("a")
    assert rig.customer.http.get("/v1/volumes/data/content?path=y/latest/run.sh").text == "run"
    rig.world.assert_sound()


@on_sqlite
def test_the_command_keeps_a_folders_name_follows_a_link_and_reads_a_snapshot(rig, source):
    rig.customer.volumes.snapshot("a", "v1")
    rig.customer.put("a", "x/step-1/run.sh", b"new")
    env = {"GARDU_URL": rig.world.url, "GARDU_API_KEY": rig.customer.key}
    with rig.runner.running():
        said = gardu("volume", "cp", "a:/x/latest", "a:/x/step-1/run.sh", "data:/two", **env)
        old = gardu("volume", "cp", "a:/x/step-1/", "data:/old", "--snapshot=v1", "--json", **env)
        absent = gardu("volume", "cp", "a:/absent", "data:/", **env)
    assert said.stdout.startswith("Copied 1 file, 3 bytes, to data:/two/latest/. 0 bytes"), said
    assert json.loads(old.stdout)[0]["state"] == "succeeded"
    assert (absent.returncode, "no file at a:/absent" in absent.stderr) == (4, True)
    contents = {"two/latest/run.sh": b"new", "two/run.sh": b"new", "old/run.sh": b"run"}
    assert rig.contents() == contents


def job_with(rig, outputs):
    job_id, node = rig.customer.start(), rig.world.nodes[0]
    route = f"/v1/agent/attempts/{node.process_of(job_id).assignment.attempt_id}/output"
    agent = rig.world.http(node.credential)
    for path, data in outputs.items():
        agent.put(route, params={"path": path}, content=data).raise_for_status()
    rig.world.finish(job_id)
    return job_id


@on_sqlite
def test_a_jobs_outputs_are_copied_as_they_are_downloaded_and_outlast_it(new_rig, large):
    rig = new_rig(nodes=1)
    outputs = {"a": b"1", "b/c": b"22", "b/same": b"22", "bc": b"333", "large": large}
    job_id = job_with(rig, outputs)
    assert rig.imported(f"{job_id}.outputs:/").moved_bytes == len(large) + 6
    assert rig.imported(f"{job_id}.outputs:/b", "/in", keep_folder_name=True).moved_bytes == 0
    assert rig.imported(f"{job_id}.outputs:/0/output/a", "/in").files == 1
    assert rig.imported(f"{job_id}.outputs:/absent").reason.code == "not_found"
    stranger = rig.new_customer().client.transfers
    with pytest.raises(ApiError) as refusal:
        stranger.start_import("data", "/", f"{job_id}.outputs:/")
    assert refusal.value.status == 404
    rig.customer.client.storage.delete_outputs(job_id)
    assert rig.contents() == outputs | {"in/b/c": b"22", "in/b/same": b"22", "in/a": b"1"}
    rig.world.assert_sound()


@on_sqlite
def test_an_output_that_was_stored_in_one_piece_is_cut_into_chunks(new_rig, large):
    """As release 0.1.0 stored them."""
    rig = new_rig(nodes=1)
    job_id = job_with(rig, {"large": large})
    seen = rig.world.read(service.view, rig.customer.caller, f"{job_id}.outputs")
    whole = chunks.store_bytes(rig.world.platform, seen.space, [large])
    as_one = update(table("volume_files")).filter_by(kind="file").values(chunks=whole)
    rig.world.write(lambda tx: tx.change(as_one))
    assert rig.imported(f"{job_id}.outputs:/").reason is None
    assert rig.contents() == {"large": large}


@on_sqlite
def test_a_copy_into_itself_or_from_a_replaced_volume_is_refused(rig, source):
    for path in ("/x", "/x/step-1/in"):
        with pytest.raises(ApiError, match="cannot be copied into itself"):
            rig.transfers.start_import("a", path, "a:/x")
    copy = rig.transfers.start_import("data", "/", "a:/x")
    rig.customer.volumes.delete("a")
    rig.customer.volumes.create("a")
    rig.customer.put("a", "x", b"another volume's")
    assert rig.finish(copy).reason.message == "The volume has been deleted."


@on_sqlite
def test_the_dashboard_starts_shows_and_cancels(rig, source, site):
    browser = signed_in(rig.world, add_person(rig.world, rig.customer, "member"))
    page = browser.send("/volumes/data", "import", source="a:/x", path="y", exclude="latest, empty")
    assert "a:/x → data:/y Queued" in page.text
    rig.finish(next(rig.transfers.list()))
    assert "Files: 1 of 1" in browser.get("/volumes/data").text
    assert rig.contents() == {"y/step-1/run.sh": b"run"}
    page = browser.send("/volumes/data", "export", target="s3://bucket/out", endpoint=site.url)
    assert "data:/ → s3://bucket/out Cancelled" in browser.send(page, "/cancel").text
    refused = browser.send("/volumes/data", "import", source="ftp://x")
    assert "must start with https://" in refused.text
