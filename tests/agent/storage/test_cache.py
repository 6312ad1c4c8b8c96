"""The node's cache, against a real server."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gardu_agent.errors import AttemptError
from gardu_agent.storage.folder_cache import CachedFolder


@pytest.fixture
def machine(new_machine):
    return new_machine(cache_bytes=300)


def use(machine, customer, name):
    """Return the bytes that had to be fetched."""
    job = machine.stage(customer, name)
    log = job.context.workspace.log_file.read_text()
    job.remove()
    machine.world.finish(job.id)
    return int(re.search(r"of which (\d+) byte", log)[1])


def held(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_the_least_recently_used_goes_first(machine):
    customer = machine.customer(**{name: {"f": name.encode() * 100} for name in "abcd"})
    assert [use(machine, customer, name) for name in "abcad"] == [100, 100, 100, 0, 100]
    assert machine.cache.volume_ids == [customer.volumes.get(name).id for name in "cad"]
    assert [use(machine, customer, name) for name in "acdb"] == [0, 0, 0, 100]
    assert sum(map(len, held(machine.cache.root / "files").values())) == 300


def test_what_is_in_use_stays_and_the_bound_holds(machine):
    customer = machine.customer(a={"f": b"a" * 200}, b={"f": b"b" * 200}, c={"f": b"c" * 301})
    in_use = machine.stage(customer, "a")
    for name, code, is_ours in ("b", "cache_full", True), ("c", "volume_too_large", False):
        job = machine.attach(customer, name)
        with pytest.raises(AttemptError) as error:
            job.stage()
        assert (error.value.failure.code, error.value.failure.platform_fault) == (code, is_ours)
        job.remove()
    assert held(in_use.folder) == {"f": b"a" * 200}
    in_use.remove()
    assert use(machine, customer, "b") == 200


def test_models_share_the_bound(machine):
    customer = machine.customer(a={"f": b"a" * 100})
    lease = machine.cache.folders.lease(customer.org_id, "model", "job")
    folder = CachedFolder.of_lease(lease)
    folder.record_size(300)
    with pytest.raises(AttemptError, match="in use"):
        use(machine, customer, "a")
    lease.unlink()
    assert (use(machine, customer, "a"), folder.root.exists()) == (100, False)


def test_folders_and_files_are_evicted_in_one_order(machine):
    customer = machine.customer(**{name: {"f": name.encode() * 100} for name in "abcd"})
    use(machine, customer, "a")
    lease = machine.cache.folders.lease(customer.org_id, "downloads", "job")
    folder = CachedFolder.of_lease(lease)
    folder.record_size(100)
    lease.unlink()
    os.utime(folder.leases, ns=(0, time.time_ns()))  # The kernel's own stamps are coarse.
    assert ([use(machine, customer, name) for name in "bc"], folder.root.exists()) == (
        [100] * 2,
        True,
    )
    assert (use(machine, customer, "d"), folder.root.exists()) == (100, False)
    assert [use(machine, customer, name) for name in "bcd"] == [0, 0, 0]


def test_tenants_never_share_a_file(machine):
    customers = [machine.customer(data={"f": b"the same"}) for _ in range(2)]
    assert [use(machine, customer, "data") for customer in customers] == [8, 8]


def test_a_write_spoils_neither_the_cache_nor_a_twin(machine):
    customer = machine.customer(data={"one": b"same", "twin": b"same"}, other={"f": b"same"})
    writer, reader = machine.stage(customer, "data"), machine.stage(customer, "other")
    (writer.folder / "one").write_bytes(b"mine")
    assert held(writer.folder) == {"one": b"mine", "twin": b"same"}
    assert held(reader.folder) == {"f": b"same"}
    assert held(machine.stage(customer, "data").folder) == {"one": b"same", "twin": b"same"}


@pytest.mark.parametrize("names", [("data", "data"), ("data", "data:ro"), ("data:ro", "data")])
def test_a_write_never_shows_in_another_job(machine, names):
    customer = machine.customer(data={"f": b"before"})
    jobs = [machine.stage(customer, name) for name in names]
    (jobs.pop(names.index("data")).folder / "f").write_bytes(b"after")
    assert held(jobs[0].folder) == {"f": b"before"}


def test_jobs_that_start_together_share_one_copy(machine):
    files = {f"{n}": bytes([n]) * 4 for n in range(20)}
    customer = machine.customer(data=files)
    jobs = [machine.attach(customer, "data:ro") for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda job: job.stage(), jobs))
    assert [held(job.folder) for job in jobs] == [files] * 3
    assert {path.stat().st_nlink for path in jobs[0].folder.iterdir()} == {4}


def test_a_short_disk_takes_from_the_cache_only_what_no_job_is_using(machine):
    customer = machine.customer(used={"a": b"a" * 50}, unused={"b": b"b" * 70})
    machine.stage(customer, "used")
    use(machine, customer, "unused")
    assert machine.cache.size_bytes() == 120
    machine.cache.free_up(1000)
    assert machine.cache.size_bytes() == 50
