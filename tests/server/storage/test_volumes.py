import hashlib
import os
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from gardu import ApiError, InputError
from gardu.files.chunks import CHUNK_BYTES
from gardu.protocol.agent import Condition
from gardu_server.jobs import cleanup
from gardu_server.storage.volumes import expiry
from tests.support.recovery import on_sqlite
from tests.support.world import Node


@pytest.fixture
def customer(world):
    made = world.customer()
    made.volumes.create("data")
    return made


def stored_chunks(world):
    return sorted(
        p.read_bytes() for p in world.platform.settings.data_dir.glob("blobs/*/chunks/*/*")
    )


def clean_up_after(world, **time):
    world.now += timedelta(**time)
    expiry.delete_expired(world.platform)


def refusal(customer, **spec):
    answer = customer.http.post(
        "/v1/jobs", json=spec if "recipe" in spec else {"command": "x"} | spec
    )
    return answer.status_code, answer.json()["code"], answer.json()["detail"]


@on_sqlite
def test_a_folder_comes_back_as_it_went(customer, tmp_path):
    contents = {
        "empty": b"",
        "ñ 100%/a_b?.txt": b"odd name",
        "A/x": b"upper",
        "a/x": b"lower",
        "a/run.sh": b"#!/bin/sh",
        "large": random.Random(1).randbytes(CHUNK_BYTES + 1),
    }
    for name, content in contents.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(content)
    (tmp_path / "in/a/run.sh").chmod(0o755)
    customer.volumes.upload(tmp_path / "in", "data")
    files = customer.volumes.download("data", "/", tmp_path / "out")
    assert {str(f.relative_to(tmp_path / "out")): f.read_bytes() for f in files} == contents
    assert [file.name for file in files if os.access(file, os.X_OK)] == ["run.sh"]
    assert customer.contents("data") == contents
    assert [file.path for file in customer.volumes.files("data", "A")] == ["A/x"]
    volume = customer.volumes.get("DATA")
    assert (volume.files, volume.size_bytes) == (6, sum(map(len, contents.values())))


def test_a_long_list_is_paged_by_path(customer):
    put = [{"path": f"{'x' * 200}/{n:03}", "size_bytes": 0, "chunks": []} for n in range(250)]
    customer.http.post("/v1/volumes/data/changes", json={"put": put}).raise_for_status()
    assert [file.path for file in customer.volumes.files("data")] == [file["path"] for file in put]


@on_sqlite
def test_a_broken_transfer_moves_only_what_is_missing(world, customer, tmp_path):
    first, rest = bytes(CHUNK_BYTES), b"the rest"
    (tmp_path / "file").write_bytes(first + rest)
    route = f"/v1/volumes/data/chunks/{hashlib.sha256(first).hexdigest()}"
    customer.http.put(route, content=first).raise_for_status()
    assert customer.contents("data") == {}
    [kept] = world.platform.settings.data_dir.glob("blobs/*/chunks/*/*")
    inode = kept.stat().st_ino
    customer.volumes.upload(tmp_path / "file", "data")
    assert kept.stat().st_ino == inode

    def interrupt(stage, done_bytes, total_bytes):
        if done_bytes == total_bytes:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        customer.volumes.download("data", "file", tmp_path / "copy", on_progress=interrupt)
    assert not (tmp_path / "copy").exists()
    [draft] = tmp_path.glob(".*.part")
    os.truncate(draft, CHUNK_BYTES + 3)
    kept.write_bytes(b"so that fetching it again would fail")
    customer.volumes.download("data", "file", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == first + rest


@on_sqlite
def test_damage_is_caught_in_both_directions(world, customer, tmp_path):
    sent = customer.http.put(f"/v1/volumes/data/chunks/{'0' * 64}", content=b"x")
    assert (sent.status_code, sent.json()["code"]) == (422, "checksum_mismatch")
    customer.put("data", "file", b"right")
    [kept] = world.platform.settings.data_dir.glob("blobs/*/chunks/*/*")
    kept.write_bytes(b"wrong")
    with pytest.raises(ApiError, match="damaged"):
        customer.volumes.download("data", "file", tmp_path)
    assert not (tmp_path / "file").exists()


def test_a_bad_file_changes_nothing(customer):
    customer.put("data", "a/file", b"kept")
    empty = {"path": "new", "size_bytes": 0, "chunks": []}
    for file, status in [
        ({"path": "../x"}, 422),
        ({"path": "/"}, 422),
        ({"path": "x" * 256}, 422),
        ({"path": "a/file/below"}, 409),
        ({"path": "a"}, 409),
        ({"size_bytes": 1}, 422),
        ({"size_bytes": 3, "chunks": [hashlib.sha256(b"kept").hexdigest()]}, 422),
    ]:
        body = {"put": [empty | {"path": "good"}, empty | file]}
        assert customer.http.post("/v1/volumes/data/changes", json=body).status_code == status, file
        assert customer.contents("data") == {"a/file": b"kept"}


@on_sqlite
def test_a_restore_loses_nothing(world, customer):
    customer.put("data", "a", b"one")
    customer.put("data", "b", b"same")
    customer.volumes.snapshot("data", "first")
    customer.put("data", "a", b"two")
    customer.put("data", "c", b"new")
    customer.volumes.remove("data", "b")
    clean_up_after(world, days=2)
    saved_as = customer.volumes.restore("data", "first").saved_as
    assert customer.contents("data") == {"a": b"one", "b": b"same"}
    assert customer.contents("data", snapshot=saved_as) == {"a": b"two", "c": b"new"}
    assert customer.volumes.restore("data", "first").saved_as is None
    customer.volumes.delete_snapshot("data", saved_as)
    clean_up_after(world, hours=1)
    assert stored_chunks(world) == [b"one", b"same"]
    world.assert_sound()


def test_any_history_stores_exactly_what_is_held(world, customer):
    chance, files, snapshots = random.Random(6), {}, {}
    for turn in range(80):
        path, move = chance.choice("abcd"), chance.choice("pppprrsdbt")
        if move == "p":
            files[path] = b"x" * chance.randint(1, 6)
            customer.put("data", path, files[path]).raise_for_status()
        elif move == "r" and files.pop(path, None):
            customer.volumes.remove("data", path)
        elif move == "s":
            snapshots[customer.volumes.snapshot("data", f"s{turn}").name] = dict(files)
        elif move == "t":
            clean_up_after(world, hours=1)
        elif move in "db" and snapshots:
            name = chance.choice(sorted(snapshots))
            if move == "d":
                del snapshots[customer.volumes.delete_snapshot("data", name).name]
            else:
                if saved_as := customer.volumes.restore("data", name).saved_as:
                    snapshots[saved_as] = files
                files = dict(snapshots[name])
        held = {content for state in (files, *snapshots.values()) for content in state.values()}
        assert customer.volumes.usage().stored_bytes == sum(map(len, held)), turn
    clean_up_after(world, hours=1)
    assert customer.contents("data") == files
    assert {name: customer.contents("data", snapshot=name) for name in snapshots} == snapshots
    assert stored_chunks(world) == sorted(held)
    world.assert_sound()


def test_deleting_a_volume_frees_what_no_other_holds(world, customer):
    customer.volumes.create("other")
    for volume, content in ("data", b"own"), ("data", b"both"), ("other", b"both"):
        customer.put(volume, content.decode(), content)
    customer.volumes.snapshot("data")
    unfinished = f"/v1/volumes/data/chunks/{hashlib.sha256(b'half').hexdigest()}"
    customer.http.put(unfinished, content=b"half")
    job_id = customer.start(volumes=["data"])
    with pytest.raises(ApiError, match=job_id):
        customer.volumes.delete("data")
    assert customer.volumes.get("data").files == 2
    world.finish(job_id)
    customer.volumes.delete("data")
    assert customer.volumes.create("data").files == 0
    clean_up_after(world, hours=1)
    assert stored_chunks(world) == [b"both", b"half"]
    clean_up_after(world, days=1)
    assert stored_chunks(world) == [b"both"]
    with pytest.raises(InputError, match="no 'own'"):
        customer.volumes.remove("data", "own")


def test_the_quota_is_exact_when_uploads_race(world, customer):
    customer.set_quota(max_storage_gb=1000e-9)
    with ThreadPoolExecutor(6) as pool:
        answers = pool.map(lambda n: customer.put("data", f"{n}", bytes([n]) * 300), range(6))
    assert sorted(answer.status_code for answer in answers) == [200] * 3 + [403] * 3
    assert customer.http.get("/v1/quota").json()["storage_gb"] == 900e-9
    world.assert_sound()


@on_sqlite
def test_what_cannot_fit_is_refused_before_it_is_sent(world, customer, tmp_path):
    customer.set_quota(max_storage_gb=1000e-9)
    (tmp_path / "file").write_bytes(bytes(1001))
    with pytest.raises(ApiError, match="max_storage_gb"):
        customer.volumes.upload(tmp_path / "file", "data")
    assert stored_chunks(world) == []
    for content in b"a" * 1000, b"b" * 1000:  # A full volume's file can still be replaced.
        (tmp_path / "file").write_bytes(content)
        customer.volumes.upload(tmp_path / "file", "data")


@on_sqlite
def test_a_viewer_reads_and_cannot_write(world, customer):
    customer.put("data", "a", b"a")
    member = customer.http.post("/v1/members", json={"name": "v", "role": "viewer"}).json()
    key = customer.http.post("/v1/keys", json={"name": "v", "member_id": member["id"]}).json()
    viewer = world.http(key["api_key"])
    assert viewer.get("/v1/volumes/data/content?path=a").content == b"a"
    writes = [
        viewer.put("/v1/volumes/data/content?path=a", content=b"b"),
        viewer.post("/v1/volumes/data/changes", json={"remove": ["a"]}),
        viewer.post("/v1/volumes/data/snapshots", json={}),
        viewer.delete("/v1/volumes/data"),
    ]
    assert [answer.status_code for answer in writes] == [403] * 4


@on_sqlite
def test_a_missing_volume_is_named_at_submission(customer):
    status, _, detail = refusal(customer, volumes=["dtaa"])
    assert (status, detail) == (422, "volumes: there is no volume 'dtaa'. Did you mean 'data'?")


def test_a_volume_never_leaves_its_region(new_world, tmp_path):
    world = new_world(nodes=0, region="jakarta", region_stores={"batam": str(tmp_path)})
    places = ("jakarta", "h100"), ("batam", "cpu"), ("jakarta", "cpu"), ("bali", "cpu")
    world.nodes = [Node(world, f"{r}-{kind}", 8, kind, region=r) for r, kind in places]
    customer = world.customer()
    for region, cause in (None, "is required"), ("bali", "has no store"):
        with pytest.raises(ApiError, match=cause):
            customer.volumes.create("nowhere", region=region)
    for region in "batam", "jakarta":
        customer.volumes.create(region, region=region)
    customer.put("batam", "a", b"stays")
    assert [file.read_bytes() for file in tmp_path.glob("blobs/*/chunks/*/*")] == [b"stays"]
    assert stored_chunks(world) == []
    for spec in {"region": "jakarta"}, {"gpu_type": "h100"}, {"volumes": ["batam", "jakarta"]}:
        found = refusal(customer, **{"volumes": ["batam"], "gpu_type": "cpu"} | spec)
        assert found[:2] == (422, "wrong_region"), found
    jobs = [customer.start(volumes=["batam"], gpu_type="cpu", gpus_per_node=8) for _ in range(2)]
    assert [[a.nodes for a in customer.job(id_).attempts] for id_ in jobs] == [[["batam-cpu"]], []]


def test_a_job_goes_where_its_volume_is_cached(world, customer):
    volume_id = customer.volumes.get("data").id
    world.nodes[1].condition = Condition(cached_volume_ids=[volume_id])
    world.settle()
    plain = customer.start()
    cached, crowded_out = (customer.start(volumes=["data"], gpus_per_node=7) for _ in range(2))
    nodes = [customer.job(id_).attempts[0].nodes for id_ in (plain, cached, crowded_out)]
    assert nodes == [["n0"], ["n1"], ["n0"]]


def test_a_gang_sees_one_version_and_only_its_own_volumes(world, customer):
    other = customer.volumes.create("other").id
    [sha256] = customer.put("data", "a", b"old").json()["chunks"]
    job_id = customer.start(volumes=["data:ro"], nodes=2)
    attempt = world.nodes[0].process_of(job_id).assignment
    first, second = (world.http(node.credential) for node in world.nodes)
    volumes = f"/v1/agent/attempts/{attempt.attempt_id}/volumes"
    route = f"{volumes}/{attempt.volumes[0].id}"
    seen = first.get(f"{route}/files").json()
    customer.put("data", "a", b"new")
    assert second.get(f"{route}/files").json() == seen
    assert second.get(f"{route}/chunks/{sha256}").content == b"old"
    refused = [
        first.post(f"{route}/changes", json={"remove": ["a"]}),
        first.put(f"{route}/chunks/{sha256}", content=b"old"),
        *(first.get(f"{volumes}/{which}/files") for which in (other, "job_other", "resumed")),
    ]
    assert [answer.status_code for answer in refused] == [404] * 5


def test_an_old_log_is_read_from_the_store(world, customer):
    job_id = customer.start()
    world.nodes[0].print(job_id, "first ñ\n")
    world.nodes[0].print(job_id, "second\n")
    world.finish(job_id)
    cleanup.archive_logs(world.platform)
    assert customer.log(job_id) == "first ñ\nsecond\n"
    world.now += timedelta(minutes=10)
    cleanup.archive_logs(world.platform)
    assert customer.log(job_id) == ""
    route = f"/v1/jobs/{job_id}/logs?follow=true&offset="
    texts = [customer.http.get(f"{route}{offset}").text for offset in (0, 9, 99)]
    assert texts == ["first ñ\nsecond\n", "second\n", ""]
