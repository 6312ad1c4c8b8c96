import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gardu_agent.caches import extensions
from gardu_agent.storage import folder_changes
from gardu_agent.storage.folder_cache import CachedFolder, FolderCache


@pytest.fixture
def cache(tmp_path):
    return FolderCache(tmp_path / "cache")


def take(cache, holder, org="org_a", **options):
    return CachedFolder.of_lease(cache.lease(org, "downloads", holder, **options))


def write(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)


def held(root):
    return {str(p.relative_to(root)): p.read_text() for p in root.rglob("*") if p.is_file()}


def test_jobs_that_start_together_meet_in_one_folder(cache):
    with ThreadPoolExecutor(8) as pool:
        [folder] = set(pool.map(lambda holder: take(cache, holder), "abcdefgh"))
    assert sorted(folder.holders()) == list("abcdefgh")
    assert os.listdir(cache.root / "org_a") == [folder.root.name]
    assert take(cache, "a", org="org_b") != folder


def test_an_exclusive_folder_passes_to_the_next_job_only_once_it_is_free(cache):
    first, second = (take(cache, holder, is_exclusive=True) for holder in "ab")
    (first.leases / "a").unlink()
    assert second != first == take(cache, "c", is_exclusive=True)


def test_a_retired_folder_gets_no_new_job_and_goes_after_its_last(cache):
    old = take(cache, "a")
    old.retire()
    new = take(cache, "b")
    cache.remove_stale()
    assert (new != old, old.root.exists()) == (True, True)
    (old.leases / "a").unlink()
    (new.leases / "b").unlink()
    cache.remove_stale()
    assert os.listdir(cache.root / "org_a") == [new.root.name]


def test_a_dead_nodes_lease_runs_out(cache):
    folder = take(cache, "a")
    assert cache.unused() == []
    os.utime(folder.leases / "a", (0, 0))
    assert cache.unused() == [folder]


def test_additions_join_what_is_there_without_drafts(tmp_path):
    files, upper = tmp_path / "files", tmp_path / "upper"
    write(files, {"m/refs/main": "old", "m/blobs/1": "1", "was-a-file": "", "was-a-folder/x": ""})
    whole = {"m/refs/main": "new", "m/blobs/2": "2", "was-a-file/x": "", "was-a-folder": ""}
    write(upper, whole | {"m/blobs/3.incomplete": "", "w.partial": "", "k/tmp.pid_7/a": ""})
    write(upper, {"inductor/cut.so": "", "inductor/linked.so": ""})
    (upper / "inductor/linked.so").chmod(0o755)
    os.mkfifo(upper / "pipe")
    assert folder_changes.prune(upper) == []
    folder_changes.add(upper, files, tmp_path / "draft")
    assert held(files) == whole | {"m/blobs/1": "1", "inductor/linked.so": ""}
    assert (sorted(os.listdir(tmp_path)), (files / "pipe").exists()) == (["files", "upper"], False)


@pytest.mark.parametrize("last", ["a", "b"])
def test_a_large_file_is_replaced_only_if_it_differs(tmp_path, last):
    files, upper = tmp_path / "files", tmp_path / "upper"
    write(files, {"blob": "a" * 2**21 + "a"})
    write(upper, {"blob": "a" * 2**21 + last})
    with (files / "blob").open() as being_read:
        folder_changes.add(upper, files, tmp_path / "draft")
        assert os.fstat(being_read.fileno()).st_nlink == (last == "a")
    assert (files / "blob").read_text()[-1] == last


def test_a_link_in_the_folder_leads_nowhere(tmp_path):
    files, upper, outside = (tmp_path / name for name in ("files", "upper", "outside"))
    write(outside, {"kept": "kept"})
    write(upper, {"hub/kept": "changed", "file": "changed"})
    files.mkdir()
    (files / "hub").symlink_to(outside)
    (files / "file").symlink_to(outside / "kept")
    folder_changes.delete(files, Path("hub/kept"))
    with pytest.raises(NotADirectoryError):
        folder_changes.make_folders(files, Path("hub/new"), None)
    folder_changes.add(upper, files, tmp_path / "draft")
    assert (held(files), held(outside)) == (held(upper), {"kept": "kept"})
    assert os.listdir(outside) == ["kept"]


def test_only_finished_builds_of_lasting_sources_stay(tmp_path):
    sources = {
        "inline": "/gardu/caches/extensions/inline/main.cpp",
        "of_a_package": "/opt/gardu/lib/deepspeed/adam.cpp",
        "killed": "/gardu/packages/site/a.cpp",
        "of_the_code": "/gardu/work/a.cpp",
        "of_a_volume": "/mnt/volumes/org_a/vol_b/files/a.cpp",
    }
    write(tmp_path, {f"{n}/build.ninja": f"build a.o: compile {s}" for n, s in sources.items()})
    (tmp_path / "killed/lock").touch()
    extensions.remove_unusable(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["inline", "of_a_package"]
