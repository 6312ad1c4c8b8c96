"""The cache and `FolderSync`, against a real server."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from gardu_agent.storage.folder_sync import FolderSync

from gardu.client.transport import Transport
from gardu_agent.errors import AttemptError
from gardu_agent.storage import file_tree
from gardu_agent.storage.cache import Cache
from gardu_agent.storage.folder_cache import CachedFolder

NEVER = threading.Event()


class Machine:
    def __init__(self, world, folder):
        self.world, self.folder = world, folder
        self.cache = Cache(folder / "cache", limit_bytes=300)
        self._server = world.keep(closing(Transport(world.url, world.nodes[0].credential, 60)))

    def customer(self, **volumes):
        customer = self.world.customer()
        for name, files in volumes.items():
            customer.volumes.create(name)
            for path, content in files.items():
                customer.put(name, path, content).raise_for_status()
        return customer

    def attach(self, customer, name):
        job = self.world.nodes[0].process_of(customer.start(volumes=[name])).assignment
        view = self.cache.new_view(job.attempt_id, self.folder)
        sync = FolderSync(self._server, job.attempt_id, job.volumes[0].id, view / "data")
        sync.folder.mkdir()
        sync.job = job
        return sync

    def fill(self, sync):
        job, targets = sync.job, sync.lay_out(None, NEVER)
        sync.fetched_bytes = self.cache.provide(
            job.org_id,
            job.volumes[0].id,
            targets,
            sync.mover(NEVER),
            None,
            NEVER,
            is_writable=job.volumes[0].is_writable,
        )
        sync.remember(targets)
        return sync

    def stage(self, customer, name):
        return self.fill(self.attach(customer, name))

    def use(self, customer, name):
        """Return the bytes that had to be fetched."""
        sync = self.stage(customer, name)
        file_tree.remove(sync.folder.parent)
        self.world.finish(sync.job.job_id)
        return sync.fetched_bytes


@pytest.fixture
def machine(new_world, tmp_path):
    return Machine(new_world(nodes=1), tmp_path)


def held(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_the_least_recently_used_goes_first(machine):
    customer = machine.customer(**{name: {"f": name.encode() * 100} for name in "abcd"})
    assert [machine.use(customer, name) for name in "abcad"] == [100, 100, 100, 0, 100]
    assert machine.cache.volume_ids == [customer.volumes.get(name).id for name in "cad"]
    assert [machine.use(customer, name) for name in "acdb"] == [0, 0, 0, 100]
    assert sum(map(len, held(machine.cache.root / "files").values())) == 300


def test_what_is_in_use_stays_and_the_bound_holds(machine):
    customer = machine.customer(a={"f": b"a" * 200}, b={"f": b"b" * 200}, c={"f": b"c" * 301})
    in_use = machine.stage(customer, "a")
    for name, code, is_ours in ("b", "cache_full", True), ("c", "volume_too_large", False):
        sync = machine.attach(customer, name)
        with pytest.raises(AttemptError) as error:
            machine.fill(sync)
        assert (error.value.failure.code, error.value.failure.platform_fault) == (code, is_ours)
        file_tree.remove(sync.folder.parent)
    assert held(in_use.folder) == {"f": b"a" * 200}
    file_tree.remove(in_use.folder.parent)
    assert machine.use(customer, "b") == 200


def test_models_share_the_bound(machine):
    customer = machine.customer(a={"f": b"a" * 100})
    lease = machine.cache.folders.lease(customer.org_id, "model", "job")
    folder = CachedFolder.of_lease(lease)
    folder.record_size(300)
    with pytest.raises(AttemptError, match="in use"):
        machine.use(customer, "a")
    lease.unlink()
    assert (machine.use(customer, "a"), folder.root.exists()) == (100, False)


def test_folders_and_files_are_evicted_in_one_order(machine):
    customer = machine.customer(**{name: {"f": name.encode() * 100} for name in "abcd"})
    machine.use(customer, "a")
    lease = machine.cache.folders.lease(customer.org_id, "downloads", "job")
    folder = CachedFolder.of_lease(lease)
    folder.record_size(100)
    lease.unlink()
    os.utime(folder.leases, ns=(0, time.time_ns()))  # The kernel's own stamps are coarse.
    assert ([machine.use(customer, name) for name in "bc"], folder.root.exists()) == (
        [100] * 2,
        True,
    )
    assert (machine.use(customer, "d"), folder.root.exists()) == (100, False)
    assert [machine.use(customer, name) for name in "bcd"] == [0, 0, 0]


def test_tenants_never_share_a_file(machine):
    customers = [machine.customer(data={"f": b"the same"}) for _ in range(2)]
    assert [machine.use(customer, "data") for customer in customers] == [8, 8]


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
    syncs = [machine.stage(customer, name) for name in names]
    (syncs.pop(names.index("data")).folder / "f").write_bytes(b"after")
    assert held(syncs[0].folder) == {"f": b"before"}
    assert syncs[0].freeze() == ({}, [], [])


def test_jobs_that_start_together_share_one_copy(machine):
    files = {f"{n}": bytes([n]) * 4 for n in range(70)}
    customer = machine.customer(data=files)
    syncs = [machine.attach(customer, "data:ro") for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(machine.fill, syncs))
    assert [held(sync.folder) for sync in syncs] == [files] * 3
    assert {path.stat().st_nlink for path in syncs[0].folder.iterdir()} == {4}
    assert [sync.freeze() for sync in syncs] == [({}, [], [])] * 3


def test_only_a_jobs_own_changes_are_saved(machine):
    before = {"kept": b"1", "edited": b"2", "gone/a": b"3", "file": b"4", "folder/a": b"5"}
    customer = machine.customer(data=before)
    folder = (sync := machine.stage(customer, "data")).folder
    customer.put("data", "kept", b"meanwhile")
    customer.put("data", "gone/b", b"meanwhile")
    (folder / "edited").write_bytes(b"9")
    for name in "gone", "folder":
        file_tree.remove(folder / name)
    (folder / "file").rename(folder / "folder")
    (folder / "file").mkdir()
    (folder / "file/inside").write_bytes(b"6")
    sync.send(sync.freeze(), NEVER, whole_folders=False)
    assert customer.contents("data") == {
        "kept": b"meanwhile",
        "gone/b": b"meanwhile",
        "edited": b"9",
        "folder": b"4",
        "file/inside": b"6",
    }
    assert sync.freeze() == ({}, [], [])


def test_no_link_is_followed_out_of_the_folder(machine):
    customer = machine.customer(data={})
    folder = (sync := machine.stage(customer, "data")).folder
    (secret := machine.folder / "secret").mkdir()
    (secret / "key").write_bytes(b"the agent's")
    (folder / "to-file").symlink_to(secret / "key")
    (folder / "to-folder").symlink_to(secret)
    os.mkfifo(folder / "pipe")
    (folder / os.fsdecode(b"\xff")).write_bytes(b"no name")
    (folder / "key").write_bytes(b"the job's")
    changes = sync.freeze()
    (folder / "key").unlink()
    (folder / "key").symlink_to(secret / "key")
    sync.send(changes, NEVER, whole_folders=False)
    assert customer.contents("data") == {"key": b"the job's"}
    assert sorted(changes.left_out) == ["pipe", "to-file", "to-folder", "\udcff"]


def test_a_short_disk_takes_from_the_cache_only_what_no_job_is_using(machine):
    customer = machine.customer(used={"a": b"a" * 50}, unused={"b": b"b" * 70})
    machine.stage(customer, "used")
    machine.use(customer, "unused")
    assert machine.cache.size_bytes() == 120
    machine.cache.free_up(1000)
    assert machine.cache.size_bytes() == 50
