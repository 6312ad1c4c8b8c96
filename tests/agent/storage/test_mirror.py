"""A folder and a volume in step, against a real server. Each step is taken by hand."""

import os
import random
import threading
import time
from contextlib import closing, suppress
from datetime import timedelta

import pytest
from sqlalchemy import text

from gardu.files.chunks import CHUNK_BYTES
from gardu.protocol.agent import WriterState
from gardu_agent.attempts import mirrors
from gardu_agent.storage import file_tree
from gardu_agent.storage.mirror import push
from gardu_agent.storage.mirror.flush import Flush
from gardu_agent.storage.mirror.safe_folder import SafeFolder
from gardu_agent.storage.shared_mount import Caretaker
from gardu_server.ops.backup import recovery
from gardu_server.storage.volumes import expiry, manifests, outputs
from tests.support.trees import SAMPLE, make_tree, read_tree


@pytest.fixture
def machine(new_machine):
    return new_machine()


def conflict_events(customer, job):
    events = customer.client.events(job.id)
    return [event.reason.message for event in events if event.reason.code == "volume_conflict"]


def test_only_a_jobs_own_changes_are_saved(machine):
    before = {"kept": b"1", "edited": b"2", "gone/a": b"3", "file": b"4", "folder/a": b"5"}
    customer = machine.customer(data=before)
    folder = (job := machine.stage(customer)).folder
    assert job.differences() == []
    customer.put("data", "kept", b"meanwhile")
    customer.put("data", "gone/b", b"meanwhile")
    (folder / "edited").write_bytes(b"9")
    for name in "gone", "folder":
        file_tree.remove(folder / name)
    (folder / "file").rename(folder / "folder")
    (folder / "file").mkdir()
    (folder / "file/inside").write_bytes(b"6")
    job.push()
    after = {"edited": b"9", "folder": b"4", "file/inside": b"6"}
    assert customer.contents("data") == after | {"kept": b"meanwhile", "gone/b": b"meanwhile"}
    assert job.differences() == []
    job.pull()
    assert job.held() == customer.contents("data")


def test_a_whole_tree_reaches_other_jobs_and_downloads(machine, tmp_path):
    customer = machine.customer(data={})
    writer, running = machine.stage(customer), machine.stage(customer)
    make_tree(writer.folder, SAMPLE)
    writer.push()
    running.pull()
    customer.volumes.snapshot("data", "all")
    customer.volumes.remove("data", "/")
    customer.volumes.restore("data", "all")
    customer.volumes.download("data", "/", tmp_path / "copy")
    later = machine.stage(customer, "data:ro")
    for folder in running.folder, later.folder, tmp_path / "copy":
        assert read_tree(folder) == read_tree(writer.folder)
    assert running.differences() == []


def test_no_link_is_followed_out_of_the_folder(machine):
    customer = machine.customer(data={"inner/a": b"1"})
    folder = (job := machine.stage(customer)).folder
    (secret := machine.folder / "secret").mkdir()
    (secret / "a").write_bytes(b"the agent's")
    file_tree.remove(folder / "inner")
    (folder / "inner").symlink_to(secret)
    (folder / "to-file").symlink_to(secret / "a")
    os.mkfifo(folder / "pipe")
    (folder / os.fsdecode(b"\xff")).write_bytes(b"no name")
    customer.put("data", "inner/a", b"2")
    customer.put("data", "inner/new", b"3")
    job.pull()
    assert sorted(job.push().left_out) == ["pipe", "\udcff"]
    assert [(file.name, file.read_bytes()) for file in secret.iterdir()] == [("a", b"the agent's")]
    assert customer.contents("data") == {"inner/a": b"2", "inner/new": b"3"}
    assert customer.http.get("/v1/volumes/data/content?path=to-file").status_code == 404


@pytest.mark.parametrize("step", ["push", "pull"])
def test_two_writers_both_keep_their_version_and_are_told(machine, step):
    customer = machine.customer(data={"rows.csv": b"head\n"})
    first, second = machine.stage(customer), machine.stage(customer)
    for job, row in (first, b"one\n"), (second, b"two\n"):
        (job.folder / "rows.csv").unlink()
        (job.folder / "rows.csv").write_bytes(b"head\n" + row)
        (job.folder / "same").write_bytes(b"alike")
    first.push()
    getattr(second, step)()
    second.sync()
    first.sync()
    copy = f"rows.conflict-{second.id}.csv"
    expected = {"rows.csv": b"head\none\n", copy: b"head\ntwo\n", "same": b"alike"}
    assert customer.contents("data") == first.held() == second.held() == expected
    for job in first, second:
        [told] = conflict_events(customer, job)
        assert copy in told
        assert told in customer.log(job.id)


def test_a_change_outlives_another_writers_removal(machine):
    customer = machine.customer(data={"a/edited": b"1", "a/left": b"2"})
    remover, editor = machine.stage(customer), machine.stage(customer)
    file_tree.remove(remover.folder / "a")
    (editor.folder / "a/edited").write_bytes(b"new")
    for job in editor, remover, editor:
        job.sync()
    assert customer.contents("data") == remover.held() == editor.held() == {"a/edited": b"new"}


def test_an_open_file_is_saved_as_it_grows_but_never_over_a_whole_one(machine):
    customer = machine.customer(data={"model": b"whole model", "log": b"old\n"})
    folder = (job := machine.stage(customer)).folder
    with (
        open(folder / "model", "wb", 0) as model,
        open(folder / "log", "ab", 0) as log,
        open(folder / "new", "wb", 0) as new,
    ):
        for file in model, log, new:
            file.write(b"half\n")
        job.push()
        assert customer.contents("data") == {
            "model": b"whole model",
            "log": b"old\nhalf\n",
            "new": b"half\n",
        }
        model.write(b"and the rest")
    job.push()
    assert customer.contents("data")["model"] == b"half\nand the rest"
    with open(folder / "new", "wb"):
        job.push()
        assert customer.contents("data")["new"] == b"half\n"


def test_a_file_that_is_open_keeps_its_later_writes(machine):
    customer = machine.customer(data={"log": b"old\n"})
    job = machine.stage(customer)
    with open(job.folder / "log", "ab", 0) as log:
        customer.put("data", "log", b"another's\n")
        job.pull()
        log.write(b"late\n")
    job.push()
    assert sorted(customer.contents("data").values()) == [b"another's\n", b"old\nlate\n"]


def test_what_a_kill_may_have_cut_short_is_kept_beside_the_whole_version(machine):
    customer = machine.customer(data={"cut.pt": b"whole", "renamed.pt": b"whole", "log": b"a"})
    folder = (job := machine.stage(customer)).folder
    (folder / "draft").write_bytes(b"next")
    time.sleep(0.02)  # A tick of the kernel's clock.
    (folder / "draft").rename(folder / "renamed.pt")
    (folder / "cut.pt").write_bytes(b"ha")
    (folder / "log").write_bytes(b"ab")
    job.push(killed_at=0)
    assert customer.contents("data") == {
        "cut.pt": b"whole",
        f"cut.partial-{job.id}.pt": b"ha",
        "renamed.pt": b"next",
        "log": b"ab",
    }


def test_a_large_file_is_saved_and_fetched_by_its_changed_chunks(machine):
    customer = machine.customer(data={})
    writer, reader = machine.stage(customer), machine.stage(customer)
    content = random.Random(1).randbytes(CHUNK_BYTES) + b"end"
    (writer.folder / "large").write_bytes(content)
    writer.push()
    reader.pull()
    for chunk in machine.world.platform.settings.data_dir.glob("blobs/*/chunks/*/*"):
        chunk.write_bytes(b"so that fetching it again would fail")
    with open(writer.folder / "large", "ab", 0) as file:
        file.write(b" and more")
        writer.push()
    reader.pull()
    assert reader.held() == {"large": content + b" and more"}


@pytest.mark.parametrize("step", ["push", "pull"])
def test_a_crash_just_after_a_save_is_no_conflict(machine, monkeypatch, step):
    customer = machine.customer(data={"a": b"0"})
    job = machine.stage(customer)
    (job.folder / "a").write_bytes(b"saved")
    with monkeypatch.context() as patched:
        patched.setattr(push.Pusher, "_record", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            job.push()
    (job.folder / "a").write_bytes(b"later")
    getattr(job, step)()
    job.sync()
    assert customer.contents("data") == job.held() == {"a": b"later"}


def test_a_limit_leaves_only_what_does_not_fit(new_machine):
    machine = new_machine(max_output_bytes=1)
    customer = machine.customer(data={})
    customer.set_quota(max_storage_gb=100e-9)
    job = machine.stage(customer)
    for name, size_bytes in ("a", 30), ("b", 60), ("c", 70), ("d", 200):
        (job.folder / name).write_bytes(name.encode() * size_bytes)
    assert sorted(job.push().problems) == ["c", "d"] == job.differences()
    assert sorted(customer.contents("data")) == ["a", "b"]


def test_a_folder_catches_up_from_long_ago_and_in_pages(machine, monkeypatch):
    monkeypatch.setattr(manifests, "_PAGE_ROWS", 2)
    customer = machine.customer(data={f"{folder}/{n}": b"x" for folder in "ab" for n in range(3)})
    recent, stale = machine.stage(customer), machine.stage(customer)
    customer.volumes.remove("data", "a")
    for name in "c", "d", "b/0":
        customer.put("data", name, b"new")
    recent.pull()
    machine.world.now += timedelta(hours=2)
    expiry.delete_expired(machine.world.platform)
    stale.pull()
    assert recent.held() == stale.held() == customer.contents("data")


def test_a_restored_database_takes_no_file_from_the_folder(machine):
    recovery.begin(machine.world.platform)
    customer = machine.customer(data={"old": b"1"})
    job = machine.stage(customer)
    (job.folder / "since-the-backup").write_bytes(b"2")
    job.sync()
    customer.volumes.remove("data", "since-the-backup")
    machine.world.write(lambda tx: tx.execute(text("UPDATE timeline SET name = 'restored'")))
    job.pull()
    job.push()
    assert customer.contents("data") == job.held() == {"old": b"1", "since-the-backup": b"2"}


def test_outputs_that_a_restored_database_lacks_are_saved_again(machine):
    recovery.begin(machine.world.platform)
    customer = machine.customer(data={})
    job = machine.attach(customer)

    def deliver():
        with closing(mirrors.of_outputs(job.context, threading.Event())) as mirror:
            flush = Flush(mirror)
            flush.run()
        return flush.pusher.written

    (job.context.workspace.output / "since-the-backup").write_bytes(b"1")
    assert [deliver(), deliver()] == [1, 0]
    machine.world.write(lambda tx: outputs.delete_all(tx, job.id))
    machine.world.write(lambda tx: tx.execute(text("UPDATE timeline SET name = 'restored'")))
    assert [deliver(), deliver()] == [1, 0]
    assert [one.path for one in customer.volumes.files(f"{job.id}.outputs")] == [
        "0/output/since-the-backup"
    ]


def test_any_history_ends_in_step_with_every_last_write(machine):
    chance, customer = random.Random(0), machine.customer(data={})
    jobs, unsaved = [machine.stage(customer) for _ in range(2)], [set(), set()]

    def stored():
        return set(customer.contents("data").values())

    for turn in range(120):
        side, move = chance.randrange(2), chance.choice("wwwwrmlss")
        job = jobs[side]
        path, other = (
            job.folder.joinpath(*chance.choices("ab", k=chance.randint(1, 2))) for _ in "12"
        )
        with suppress(OSError):  # Such as a file in a folder's way.
            if move in "wlm" and not path.parent.is_symlink():
                path.parent.mkdir(exist_ok=True)
            if move == "w" and not any(one.is_symlink() for one in (path, path.parent)):
                path.write_bytes(b"%d" % turn)
                unsaved[side].add(b"%d" % turn)
            elif move == "r":
                file_tree.remove(path)
                path.unlink()
            elif move == "m":
                other.rename(path)
            elif move == "l":
                path.symlink_to("nowhere")
        if move == "s":
            written = unsaved[side] & set(job.held().values())
            for step in chance.choice([["push"], ["pull", "push"], ["push", "pull"]]):
                getattr(job, step)()
            assert written <= stored(), turn
            unsaved[side].clear()
    for job in jobs * 3:
        job.sync()
    assert jobs[0].held() == jobs[1].held() == customer.contents("data")
    assert [job.differences() for job in jobs] == [[], []]
    machine.world.assert_sound()


def test_a_mount_is_filled_before_any_job_and_keeps_a_lost_nodes_writes(new_machine):
    machine = new_machine(has_mount=True)
    customer = machine.customer(data={"a": b"uploaded"})
    caretaker = Caretaker(machine.mount)
    caretaker.run_tasks()
    [file] = machine.folder.glob("shared/volumes/*/*/files/a")
    job = machine.stage(customer)
    assert (job.folder, file.read_bytes()) == (file.parent, b"uploaded")
    with job.mirror() as mirror:
        mirror.report_writer(WriterState())
    (job.folder / "late").write_bytes(b"never pushed")
    machine.world.finish(job.id)
    caretaker.run_tasks()
    assert customer.contents("data") == {"a": b"uploaded", "late": b"never pushed"}
    customer.volumes.delete("data")
    caretaker.run_tasks()
    assert list(machine.folder.glob("shared/volumes/*/*")) == []


def test_an_interrupted_filling_of_the_mount_loses_nothing(new_machine, monkeypatch):
    machine = new_machine(has_mount=True)
    files = {f"folder/{number}": b"%d" % number for number in range(5)}
    customer = machine.customer(data=files)
    job, add = machine.attach(customer), SafeFolder.add

    def add_two(folder, path, draft):
        if path.endswith("2"):
            raise KeyboardInterrupt
        add(folder, path, draft)

    with monkeypatch.context() as patched:
        patched.setattr(SafeFolder, "add", add_two)
        with pytest.raises(KeyboardInterrupt):
            job.stage()
    job.push()
    assert customer.contents("data") == job.stage().held() == files
    file_tree.remove(job.folder)  # As if an operator had made room.
    job.push()
    assert customer.contents("data") == job.stage().held() == files
