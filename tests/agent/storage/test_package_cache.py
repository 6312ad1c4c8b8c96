import os
import time
from types import SimpleNamespace

import pytest

from gardu_agent.storage import package_cache
from gardu_agent.storage.package_cache import PackageCache

HOUR = 3600


@pytest.fixture
def disk(monkeypatch):
    made = SimpleNamespace(total=100, free=50)
    monkeypatch.setattr(package_cache.shutil, "disk_usage", lambda _: made)
    return made


@pytest.fixture
def cache(tmp_path, disk):
    """Full, with `a` used longest ago."""
    made = PackageCache(tmp_path, limit_bytes=300)
    for name, hours in ("b", 2), ("a", 3), ("c", 0):
        (tmp_path / "org" / name).mkdir(parents=True)
        with package_cache.locked(record(made, name)) as descriptor:
            package_cache.mark_as_done(descriptor, 100)
        set_age(record(made, name), hours)
    return made


def record(cache, name):
    return cache.root / "org" / f"{name}.lock"


def set_age(file, hours):
    file.touch()
    os.utime(file, (time.time() - hours * HOUR,) * 2)


def held(cache):
    return "".join(sorted(path.name for path in cache.root.glob("org/?")))


@pytest.mark.parametrize(
    ("size_bytes", "fits", "left"),
    [(0, True, "abc"), (100, True, "bc"), (101, True, "c"), (301, False, "abc")],
)
def test_what_was_used_longest_ago_makes_room(cache, size_bytes, fits, left):
    assert (cache.make_room(size_bytes), held(cache)) == (fits, left)
    assert cache.size_bytes() == 100 * len(left)


def test_what_a_job_uses_stays_unless_its_node_is_long_dead(cache):
    set_age(package_cache.lease_of(record(cache, "a"), "att_1"), hours=23)
    set_age(package_cache.lease_of(record(cache, "b"), "att_2"), hours=25)
    assert (cache.make_room(300), held(cache)) == (False, "a")
    cache.free_up(10**9)
    assert held(cache) == "a"


def test_what_a_killed_agent_left_unfinished_goes_and_an_install_under_way_stays(cache):
    for name in "de":
        (cache.root / "org" / name).mkdir()
        record(cache, name).touch()
    with package_cache.locked(record(cache, "e")):
        cache.make_room()
    assert held(cache) == "abce"


def test_unused_packages_expire_and_sooner_when_the_disk_is_short(cache, disk):
    set_age(record(cache, "a"), hours=31 * 24)
    cache.make_room()
    assert held(cache) == "bc"
    disk.free = 9
    cache.make_room()
    assert held(cache) == "c"
