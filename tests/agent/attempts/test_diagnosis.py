"""What real torchrun cannot be made to do here: GPU errors, and races with a fixed order."""

import asyncio
import subprocess
import sys

import psutil
import pytest

from gardu_agent.attempts.failures import stacks
from gardu_agent.attempts.failures.diagnosis import diagnose
from gardu_agent.supervisor.client import Status

CUDA_OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
LOST_PEER = "RuntimeError: [pair.cc:547] Connection closed by peer [10.0.0.2]:4711"


def traceback(exception, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 1', exception]
    return "".join(f"{prefix}{line}\n" for line in lines)


def summary(*ranks_and_codes):
    """torchrun's last words. It has itself signalled each rank that ends with -15."""
    remark = "W1225 10:00:00 7 torch/distributed/a.py] Sending process 9{} closing signal SIGTERM\n"
    entry = "  rank      : {0} (local_rank: {0})\n  exitcode  : {1} (pid: 9{0})\n"
    return (
        "".join(remark.format(rank) for rank, code in ranks_and_codes if code == -15)
        + traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
        + "".join(entry.format(*pair) for pair in ranks_and_codes)
    )


CASES = {
    "cuda-memory": (
        traceback(CUDA_OOM, "[rank5]: ") + summary((4, -15), (5, 1)),
        ("out_of_memory", 1, False),
        "rank 5 failed with torch.OutOfMemoryError",
    ),
    "through-pdsh": (
        traceback(LOST_PEER, "10.0.0.1: [rank0]: ") + traceback("KeyError", "node-1: [rank1]: "),
        ("job_failed", 1, False),
        "rank 1 failed with KeyError",
    ),
    "output-inside-the-traceback": (
        traceback("started\nValueError: no data"),
        ("job_failed", 1, False),
        "the command failed with ValueError: no data",
    ),
    "torchrun-blames-the-victim": (
        traceback(LOST_PEER, "[rank0]: ") + summary((2, -15), (1, -9), (0, 1)),
        ("job_failed", 137, False),
        "rank 1 was killed by SIGKILL",
    ),
    "slower-to-exit-than-its-victim": (
        traceback("ValueError: bad batch", "[rank1]: ")
        + traceback(LOST_PEER, "[rank0]: ")
        + summary((1, -15), (0, 1)),
        ("job_failed", 1, False),
        "rank 1 failed with ValueError",
    ),
    "raised-only-when-signalled": (
        traceback(LOST_PEER, "[rank0]: ")
        + summary((1, -15), (0, 1)).replace(
            "SIGTERM\n", "SIGTERM\n" + traceback("RuntimeError: worker killed", "[rank1]: ")
        ),
        ("job_failed", 1, True),
        "rank 0 failed with RuntimeError",
    ),
    "only-a-victim": (
        traceback(LOST_PEER, "[rank0]: ") + summary((1, -15), (0, 1)),
        ("job_failed", 1, True),
        "rank 0 failed with RuntimeError",
    ),
    "before-the-process-group": (
        traceback("ModuleNotFoundError: No module named 'x'") + summary((0, 1)),
        ("job_failed", 1, False),
        "rank 0 failed with ModuleNotFoundError",
    ),
    "own-exit-code": (
        "bad config\n" + summary((0, 3)),
        ("job_failed", 3, False),
        "rank 0 exited with code 3",
    ),
    "absurd-rank": (f"[rank{'9' * 5000}]: x\n", ("job_failed", 1, False), "the command exited"),
    "caught-long-ago": (
        traceback(CUDA_OOM) + "step\n" * 20,
        ("job_failed", 1, False),
        "the command exited",
    ),
    "disk": (
        traceback("OSError: [Errno 28] No space left on device"),
        ("disk_full", 1, False),
        "the command failed",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_cause_is_read_from_the_log(case):
    log, expected, words = CASES[case]
    failure = diagnose(Status(started_ns=1, ended_ns=2, exit_code=1), log)
    assert (failure.code, failure.exit_code, failure.is_secondary) == expected
    assert str(failure.message).startswith(words)
    assert ("micro-batch" in str(failure.message), failure.platform_fault) == (
        case == "cuda-memory",
        False,
    )


def test_a_stop_is_no_failure_unless_a_rank_had_failed_already():
    stopped = Status(started_ns=1, ended_ns=2, exit_code=1, interrupted=True)
    assert diagnose(stopped, traceback("api.SignalException: Process 1 got signal: 15")) is None
    assert diagnose(stopped, traceback(CUDA_OOM, "[rank1]: ")).code == "out_of_memory"


def test_a_supervisor_that_is_gone_is_the_jobs_doing_only_if_it_was_seen_running_it():
    cases = [(Status(started_ns=1), True), (Status(started_ns=1), False), (Status(), True)]
    faults = [diagnose(status, "", was_watched=seen).platform_fault for status, seen in cases]
    assert faults == [False, True, True]


@pytest.mark.parametrize(
    "ending", [{"exit_code": 137}, {"exit_code": 143, "interrupted": True, "trouble": "signalled"}]
)
def test_a_kill_is_the_platforms_only_if_it_took_the_agent_too(ending):
    status = Status(started_ns=1, ended_ns=2, **ending)
    assert [diagnose(status, "", was_watched=seen).platform_fault for seen in (True, False)] == [
        False,
        True,
    ]


@pytest.mark.parametrize("status", [Status(1), Status(1, 2, 143, True, "signalled")])
def test_an_isolated_job_cannot_have_ended_its_supervisor(status):
    assert diagnose(status, "", is_isolated=True).platform_fault


def test_without_py_spy_a_process_is_made_to_print_its_own_stack(monkeypatch, tmp_path):
    monkeypatch.setattr("gardu_agent.access.stacks._PY_SPY", tmp_path / "absent")
    script = "import time\ndef stuck_here(): print(flush=True); time.sleep(600)\nstuck_here()"
    env = {"PYTHONFAULTHANDLER": "1", "RANK": "2"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], env=env, **pipes) as process:
        try:
            process.stdout.readline()
            assert "SIGABRT to rank 2" in asyncio.run(
                stacks.describe([psutil.Process(process.pid)])
            )
            assert "in stuck_here" in process.stderr.read()
        finally:
            process.kill()
