"""py-spy on real processes."""

import asyncio
import signal
import subprocess
import sys

import psutil
import pytest

from gardu_agent.access import stacks
from tests.support.processes import eventually

SCRIPT = """
import threading, time
def beside(): print(flush=True); time.sleep(600)
def main(): threading.Thread(target=beside, name="loader").start(); time.sleep(600)
main()
"""


@pytest.fixture
def rank():
    env = {"RANK": "2", "PYTHONFAULTHANDLER": "1"}
    with subprocess.Popen([sys.executable, "-Sc", SCRIPT], env=env, stdout=subprocess.PIPE) as one:
        one.stdout.readline()
        yield psutil.Process(one.pid)
        one.kill()


def read(rank):
    [found] = asyncio.run(stacks.of_job([rank], None)).processes
    return found


def test_a_stopped_rank_is_read_with_its_main_thread_first_and_stays_stopped(rank):
    rank.send_signal(signal.SIGSTOP)
    eventually(lambda: rank.status() == psutil.STATUS_STOPPED)
    found = read(rank)
    main, other = ([frame.function for frame in thread.frames] for thread in found.threads)
    assert (found.rank, main[-2:], other[0]) == (2, ["main", "<module>"], "beside")
    assert rank.status() == psutil.STATUS_STOPPED


def test_a_rank_that_cannot_be_read_is_left_alone(rank, monkeypatch, tmp_path):
    monkeypatch.setattr(stacks, "_PY_SPY", tmp_path / "absent")
    assert read(rank).problem == "py-spy cannot be started: No such file or directory"
    rank.terminate()
    assert rank.wait(180) == -signal.SIGTERM


def test_stacks_that_are_too_large_are_not_read(rank, monkeypatch):
    monkeypatch.setattr(stacks, "_MOST_OUTPUT_BYTES", 100)
    assert read(rank).problem == "its stacks are too large to read"


def test_a_launcher_that_has_a_rank_is_not_taken_for_its_worker():
    worker = [sys.executable, "-Sc", SCRIPT]
    env = {"RANK": "0", "LOCAL_RANK": "0"}
    script = f"import subprocess; subprocess.run({worker}, env={env})"
    argv = [sys.executable, "-Sc", script]
    with subprocess.Popen(argv, env={"RANK": "0"}, stdout=subprocess.PIPE) as launcher:
        launcher.stdout.readline()
        parent = psutil.Process(launcher.pid)
        [child] = parent.children()
        found = stacks.ranks_among([parent, child], None)
        child.kill()
    assert found == {child: 0}
