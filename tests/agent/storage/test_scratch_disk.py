import os
import subprocess
from types import SimpleNamespace

import pytest

from gardu.errors import InputError
from gardu_agent.limits import scratch
from gardu_agent.storage import disk_image
from gardu_agent.storage.cache import Cache
from gardu_agent.storage.scratch_disk import ScratchDisk

GB = 10**9
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a scratch disk")


@as_root
def test_an_image_that_is_mounted_under_two_names_is_one_file_system(tmp_path):
    """A kept file may be fetched while its attempt's disk is still mounted."""
    try:
        disk_image.make(tmp_path / "first", 2**25)
        disk_image.mount(tmp_path / "first", tmp_path / "a")
        os.link(tmp_path / "first", tmp_path / "second")
        (tmp_path / "first").unlink()
        disk_image.mount(tmp_path / "second", tmp_path / "b")
        assert (tmp_path / "a").stat().st_dev == (tmp_path / "b").stat().st_dev
    finally:
        disk_image.unmount_below(tmp_path)
    assert os.listdir(tmp_path) == ["second"]


@as_root
def test_a_disk_is_unmounted_below_a_folder_that_is_bound_onto_itself(tmp_path):
    """Under systemd, where mounts are shared, it is then listed twice."""
    data = tmp_path / "data"
    subprocess.run(["mount", "--make-shared", "-t", "tmpfs", "tmpfs", tmp_path], check=True)
    try:
        data.mkdir()
        subprocess.run(["mount", "--bind", data, data], check=True)
        disk_image.make(data / "image", 2**25)
        disk_image.mount(data / "image", data / "disk")
        disk_image.unmount_below(data)
        assert os.listdir(data) == ["image"]
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@as_root
def test_a_disk_that_has_refused_a_large_write_is_full(tmp_path):
    """torch.save does not say why it failed, so only the disk can."""
    disk = ScratchDisk(tmp_path)
    try:
        disk_image.make(disk.image, 45 * 2**20)
        disk.mount()
        assert not disk.is_full()
        with pytest.raises(OSError, match="No space"), (disk.folder / "big").open("wb") as file:
            file.writelines([bytes(2**20)] * 50)
        assert disk.is_full()
    finally:
        disk.unmount()


@as_root
def test_a_node_that_cannot_make_a_disk_says_why(tmp_path, monkeypatch):
    assert scratch.find_missing(tmp_path / "not-made-yet") == []
    monkeypatch.setattr(disk_image, "_PATH", "/nonexistent")
    [missing] = scratch.find_missing(tmp_path)
    assert "mkfs.ext4 is not installed" in str(missing.reason)
    assert os.listdir(tmp_path) == []


def test_an_agent_that_is_not_root_lacks_the_protection(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    [missing] = scratch.find_missing(tmp_path)
    assert (missing.protection, "as root" in str(missing.fix)) == ("scratch", True)


@pytest.mark.parametrize(
    ("free_gb", "cache_gb", "chosen_gb", "expected_gb"),
    [(1000, 500, None, 400), (1000, 100, None, 800), (200, 500, None, 80), (200, 500, 300, 300)],
)
def test_the_total_leaves_room_for_the_cache(
    tmp_path, monkeypatch, free_gb, cache_gb, chosen_gb, expected_gb
):
    disk = SimpleNamespace(total=1000 * GB, free=free_gb * GB)
    monkeypatch.setattr(scratch.shutil, "disk_usage", lambda _: disk)
    cache = Cache(tmp_path, cache_gb * GB)
    assert scratch.total_bytes(tmp_path, cache, chosen_gb) == expected_gb * GB
    assert (
        scratch.total_bytes(tmp_path, cache, chosen_gb, 0.25) == (chosen_gb or expected_gb / 4) * GB
    )


@pytest.mark.parametrize("chosen_gb", [0, -1, 10**9, float("nan")])
def test_a_total_that_the_disk_cannot_hold_is_refused(tmp_path, chosen_gb):
    with pytest.raises(InputError, match="--scratch-gb"):
        scratch.total_bytes(tmp_path, Cache(tmp_path, 0), chosen_gb)
