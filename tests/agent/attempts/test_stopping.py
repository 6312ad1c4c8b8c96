import asyncio
import threading
from types import SimpleNamespace

import pytest

from gardu_agent.attempts import stopping
from gardu_agent.storage.file_tree import read_from

CLOSING = "W1225 10:00:00 7 api.py:897] Sending process {} closing signal SIGTERM\n"
SIGNALLED = "W1225 10:00:00 7 api.py:719] Received 15 death signal, shutting down workers\n"


class Job:
    """Two ranks, 4711 and 4712, and a log that is looked at after each write."""

    def __init__(self, log_file):
        self.log_file, self.killed = log_file, []
        ranks = [
            SimpleNamespace(pid=pid, kill=lambda pid=pid: self.killed.append(pid))
            for pid in (4711, 4712)
        ]
        context = SimpleNamespace(
            assignment=SimpleNamespace(wants_stacks=False, stop_grace_seconds=5),
            stopping=threading.Event(),
            workspace=SimpleNamespace(log_file=log_file),
            supervisor=SimpleNamespace(processes=lambda: ranks),
        )
        self.graces = asyncio.Queue()
        self.stopper = stopping.Stopper(context, self.graces.put_nowait)

    def print(self, *pieces):
        for piece in pieces:
            with self.log_file.open("a") as log:
                log.write(piece)
            self.stopper.kill_orphaned_ranks(at_once=True)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path / "log")


def test_each_byte_is_read_once_and_of_a_flood_only_the_end(job, monkeypatch):
    reads = []
    monkeypatch.setattr(
        stopping, "read_from", lambda *where: reads.append(read_from(*where)) or reads[-1]
    )
    job.print("one\n", "", "tw", "o\n", "x" * 10**6 + CLOSING.format(4711), "three\n")
    assert [len(data) for data in reads] == [4, 2, 2, 64 * 1024, 6]
    assert job.killed == [4711]


def test_only_the_jobs_own_named_rank_is_killed_however_the_remark_is_cut(job):
    job.print(*CLOSING.format(47110), *CLOSING.format(4712), "more\n")
    assert job.killed == [4712]


def test_ranks_keep_their_grace_period_when_torchrun_was_signalled_itself(job):
    job.print(*SIGNALLED, "saving\n" * 100, CLOSING.format(4711))
    assert job.killed == []
    job.print("a later torchrun's line\n" * 5000, CLOSING.format(4712))
    assert job.killed == [4712]


def test_a_stop_just_after_the_kill_lets_torchrun_report_within_the_grace_period(job, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 100)
    monkeypatch.setattr(stopping, "time", clock)
    job.print(CLOSING.format(4711))
    clock.monotonic = lambda: 103.75

    async def be_told_to_stop():
        job.stopper.follow_assignment()
        job.stopper.follow_assignment()
        assert job.graces.empty()
        return await job.graces.get()

    assert (asyncio.run(be_told_to_stop()), job.killed, job.graces.empty()) == (4.75, [4711], True)
