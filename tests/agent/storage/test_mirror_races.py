"""What may happen between two steps of a mirror. Each test makes it happen at the worst moment."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from gardu.client.transport import Transport
from gardu.errors import GarduError
from gardu_agent.errors import Abandoned
from gardu_agent.storage.mirror import live, safe_folder
from gardu_agent.storage.mirror import mirror as mirror_module
from gardu_agent.storage.mirror.flush import Flush
from gardu_agent.storage.mirror.push import Pusher
from gardu_agent.storage.mirror.safe_folder import SafeFolder
from tests.support.processes import eventually, free_port


def test_a_file_that_a_kill_has_just_closed_does_not_replace_a_whole_one(new_machine):
    machine = new_machine()
    customer = machine.customer(data={"model": b"whole"})
    job = machine.stage(customer)
    (job.folder / "model").write_bytes(b"ha")
    with job.mirror() as mirror:
        mirror.give_up.wait = lambda seconds: mirror.give_up.set()  # The news comes meanwhile.
        with pytest.raises(Abandoned):
            Pusher(mirror, is_live=True).save([("model", 2)])
    assert customer.contents("data") == {"model": b"whole"}


def test_a_last_write_is_saved_where_the_kernel_gives_no_lease(new_machine, monkeypatch):
    machine = new_machine()
    customer = machine.customer(data={"model": b"old"})
    job = machine.stage(customer)
    monkeypatch.setattr(safe_folder.fcntl, "F_SETLEASE", -1)
    (job.folder / "model").write_bytes(b"new")
    job.push()
    assert customer.contents("data") == {"model": b"new"}


def test_a_file_that_is_opened_just_as_it_is_replaced_keeps_its_writes(new_machine, monkeypatch):
    machine = new_machine()
    customer = machine.customer(data={"log": b"old\n"})
    job, swap, opened = machine.stage(customer), SafeFolder.swap, []
    customer.put("data", "log", b"another's\n")

    def open_and_swap(folder, path, draft):
        opened.append((job.folder / path).open("ab"))
        swap(folder, path, draft)

    monkeypatch.setattr(SafeFolder, "swap", open_and_swap)
    job.pull()
    with opened[0] as log:
        log.write(b"late\n")
    job.push()
    assert sorted(customer.contents("data").values()) == [b"another's\n", b"old\nlate\n"]


def test_a_node_that_is_cut_off_does_not_hold_up_its_mount(new_machine, monkeypatch):
    monkeypatch.setattr(mirror_module, "_HOLD_SECONDS", 0)
    machine = new_machine(has_mount=True)
    customer = machine.customer(data={})
    job, has_lock = machine.stage(customer), threading.Event()
    (job.folder / "result").write_bytes(b"1")
    with job.mirror() as cut_off, ThreadPoolExecutor(1) as pool, ExitStack() as exits:
        exits.callback(cut_off.give_up.set)
        nowhere = Transport(f"http://127.0.0.1:{free_port()}", "key", 60)
        cut_off.server = exits.enter_context(closing(nowhere))
        cut_off.on_moved = lambda size_bytes: has_lock.set()
        pool.submit(Flush(cut_off).run)
        has_lock.wait()
        job.push()
    assert customer.contents("data") == {"result": b"1"}


def test_an_old_name_stays_until_the_new_one_is_saved(new_machine, monkeypatch):
    for name in "_REMOVAL_DELAY_SECONDS", "_ROUND_SECONDS":
        monkeypatch.setattr(live, name, 0.05)
    machine = new_machine()
    customer = machine.customer(data={"old": b"1"})
    job, commit, held = machine.stage(customer), Pusher._commit, []

    def fail_at_first(pusher, changes):
        if changes:
            held.append(customer.contents("data"))
            if len(held) == 1:
                raise GarduError("the store has failed")
        commit(pusher, changes)

    monkeypatch.setattr(Pusher, "_commit", fail_at_first)
    with job.mirror() as mirror, ExitStack() as exits:
        saver = live.Live(mirror, lambda path, error: None)
        exits.callback(saver.stop)
        (job.folder / "old").rename(job.folder / "new")
        eventually(lambda: [f.path for f in customer.volumes.files("data")] == ["new"])
    assert held[:2] == [{"old": b"1"}] * 2
