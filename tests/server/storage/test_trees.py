"""Whole trees and many small files, through the client and the API."""

import os
from datetime import timedelta

import pytest

from gardu import InputError
from gardu.client import tree_upload
from gardu_server.storage.volumes import expiry, manifests, versions
from tests.support.recovery import on_sqlite
from tests.support.trees import SAMPLE, make_tree, read_tree


@pytest.fixture
def customer(world):
    made = world.customer()
    made.volumes.create("data")
    return made


def stored_bytes(world):
    files = world.platform.settings.data_dir.glob("blobs/org_*/*/*/*")
    return sorted(file.read_bytes() for file in files)


def clean_up_after(world, **time):
    world.now += timedelta(**time)
    while expiry.delete_expired(world.platform):
        pass


def test_links_folders_modes_and_times_come_back(customer, tmp_path, monkeypatch):
    monkeypatch.setattr(manifests, "_PAGE_ROWS", 3)
    make_tree(tmp_path / "in", SAMPLE)
    customer.volumes.upload(tmp_path / "in", "data", "tree")
    for _ in range(2):
        customer.volumes.download("data", "tree", tmp_path / "out")
        assert read_tree(tmp_path / "out") == read_tree(tmp_path / "in")
    assert [file.path for file in customer.volumes.files("data", "tree/a")] == [
        *("tree/a/run.sh", "tree/a/ñ/empty", "tree/a/ñ/read-only")
    ]
    assert customer.volumes.get("data").files == 7


def test_a_file_replaces_a_folder_only_if_no_file_is_left_in_it(customer):
    for path in "a/b/c", "a/d":
        customer.put("data", path, b"x")
    put = [{"path": "a", "size_bytes": 0, "chunks": []}]
    for remove, status in (["a/d"], 409), (["a/d", "a/b/c"], 200):
        answer = customer.http.post("/v1/volumes/data/changes", json={"remove": remove, "put": put})
        assert answer.status_code == status
    assert [(one.path, one.kind) for one in customer.volumes.entries("data")] == [("a", "file")]
    assert customer.volumes.get("data").files == 1


def test_only_what_differs_is_read(customer, tmp_path, monkeypatch):
    monkeypatch.setattr(manifests, "_PAGE_ROWS", 3)
    for name in "in", "twin":
        make_tree(tmp_path / name, SAMPLE)
    customer.volumes.upload(tmp_path / "in", "data")
    read, seen = tree_upload._read, []
    monkeypatch.setattr(tree_upload, "_read", lambda *given: seen.append(given[0]) or read(*given))
    (tmp_path / "in/a/run.sh").write_bytes(b"changed")
    customer.volumes.upload(tmp_path / "in", "data")
    assert seen == ["a/run.sh"]
    times = (tmp_path / "twin/a.txt").stat()
    (tmp_path / "twin/a.txt").write_bytes(b"size and time ok")
    os.utime(tmp_path / "twin/a.txt", ns=(times.st_atime_ns, times.st_mtime_ns))
    customer.volumes.upload(tmp_path / "twin", "data")
    assert customer.contents("data")["a.txt"] == b"size and time ok"


@on_sqlite
def test_a_link_that_loops_is_stored_as_it_is(customer, tmp_path):
    make_tree(tmp_path / "in", {"loop": ("loop", None)})
    customer.volumes.upload(tmp_path / "in", "data")
    assert [one.target for one in customer.volumes.entries("data")] == ["loop"]


@on_sqlite
def test_a_link_that_leaves_the_folder_is_followed_unless_it_is_kept(customer, tmp_path):
    make_tree(tmp_path, {"blob": (b"weights", 0o644), "in": (None, 0o755), "in/m": ("../blob", 0)})
    customer.volumes.upload(tmp_path / "in", "data", "followed")
    customer.volumes.upload(tmp_path / "in", "data", "kept", keep_links=True)
    assert customer.contents("data") == {"followed/m": b"weights"}
    assert [one.target for one in customer.volumes.entries("data", "kept/m")] == ["../blob"]
    (tmp_path / "in/loop").symlink_to("..")
    with pytest.raises(InputError, match="--keep-links"):
        customer.volumes.upload(tmp_path / "in", "data")


@on_sqlite
def test_the_api_follows_links_only_inside_the_volume(customer, tmp_path):
    customer.put("data", "runs/7/model", b"seven")
    targets = {"latest": "runs/7", "runs/best": "../latest/model", "loop": "loop"}
    targets |= {"absolute": "/etc/passwd", "up": "../" * 9 + "etc/passwd"}
    put = [{"path": path, "kind": "link", "target": target} for path, target in targets.items()]
    customer.http.post("/v1/volumes/data/changes", json={"put": put}).raise_for_status()

    def get(path):
        return customer.http.get("/v1/volumes/data/content", params={"path": path})

    assert [get(path).content for path in ("latest/model", "runs/best")] == [b"seven"] * 2
    assert [get(path).status_code for path in ("loop", "absolute", "up", "latest")] == [404] * 4
    assert customer.put("data", "latest/through", b"x").status_code == 409
    [file] = customer.volumes.download("data", "latest", tmp_path / "out")
    assert (file.name, file.read_bytes()) == ("model", b"seven")


@on_sqlite
def test_a_download_writes_through_no_link(customer, tmp_path):
    (tmp_path / "outside").mkdir()
    link = {"path": "a", "kind": "link", "target": str(tmp_path / "outside")}
    customer.http.post("/v1/volumes/data/changes", json={"put": [link]})
    customer.volumes.download("data", "/", tmp_path / "out")
    customer.volumes.remove("data", "a")
    customer.put("data", "a/file", b"x")
    with pytest.raises(InputError, match="outside"):
        customer.volumes.download("data", "/", tmp_path / "out")
    assert list((tmp_path / "outside").iterdir()) == []


def test_small_files_share_an_object_that_deleted_ones_leave(
    world, customer, tmp_path, monkeypatch
):
    monkeypatch.setattr(versions, "_MOST_RELEASED", 1)
    make_tree(tmp_path / "in", {name: (name.encode() * 3, 0o644) for name in "abcd"})
    customer.volumes.upload(tmp_path / "in", "data")
    assert stored_bytes(world) == [b"aaabbbcccddd"]
    customer.http.post("/v1/volumes/data/changes", json={"remove": ["a", "c"]})
    for _ in range(3):
        clean_up_after(world, hours=1)
        assert customer.contents("data") == {"b": b"bbb", "d": b"ddd"}
    assert (stored_bytes(world), customer.volumes.usage().stored_bytes) == ([b"bbbddd"], 6)
    customer.volumes.delete("data")
    for _ in range(2):
        clean_up_after(world, hours=1)
    assert stored_bytes(world) == []
    world.assert_sound()


@on_sqlite
@pytest.mark.parametrize("body", [b"\0", b"\0\0\0\0", b"\0\0\0\2x", b"\0\0\0\1x" * 2001])
def test_a_malformed_batch_of_chunks_stores_nothing(world, customer, body):
    assert customer.http.post("/v1/volumes/data/chunks", content=body).status_code == 422
    assert stored_bytes(world) == []
