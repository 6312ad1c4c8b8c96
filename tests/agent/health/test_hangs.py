"""What counts as activity, on real processes and on readings of GPUs."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from gardu_agent.hardware.vendor import Gpu, Reading
from gardu_agent.health import activity
from gardu_agent.health.activity import Activity, Counters
from gardu_agent.health.hangs import QuietTimer
from gardu_agent.network.tcp_counters import Traffic
from tests.support.processes import ROOT, eventually

H100 = Gpu("GPU-a", "H100", 81_559, power_limit_watts=700)
IDLE = Reading(0, 600, power_watts=110, memory_busy_percent=0)
SPINS = Reading(100, 600, power_watts=140, memory_busy_percent=0)


def is_alive(before, after, readings=(), seconds=2, has_peers=True):
    timer = QuietTimer([H100] * len(readings), has_peers=has_peers)
    timer.note_gpus(readings)
    timer.note_activity(before, 0)
    timer.note_activity(after, seconds)
    return timer.has_visible_work(0) or timer.quiet_seconds == 0


@pytest.mark.parametrize(
    ("readings", "busy_local_ranks", "expected"),
    [
        pytest.param([IDLE, IDLE], [], False, id="idle"),
        pytest.param([SPINS, SPINS], [0, 1], False, id="both-ranks-spin"),
        pytest.param([SPINS, SPINS], [None, None], False, id="both-spin-without-torchrun"),
        pytest.param([IDLE, SPINS], [1], False, id="one-rank-never-comes"),
        pytest.param([IDLE, SPINS], [0, 1], True, id="one-tokenizes-as-the-other-spins"),
        pytest.param([IDLE, SPINS], [0], True, id="one-tokenizes-as-the-other-sleeps"),
        pytest.param([SPINS, SPINS], [0, 1, 1], True, id="a-data-loader-works"),
        pytest.param([SPINS, Reading(100, power_watts=140, memory_busy_percent=2)], [], True),
        pytest.param([Reading(100, power_watts=600, memory_busy_percent=0)], [], True, id="hot"),
        pytest.param([Reading(20, power_watts=120, memory_busy_percent=0)], [], True, id="small"),
        pytest.param([Reading(100, memory_busy_percent=0)], [], True, id="no-power-figure"),
        pytest.param([Reading(None, 600)], [], True, id="a-slice-in-use"),
        pytest.param([Reading(None, 12)], [], False, id="an-empty-slice"),
    ],
)
def test_work_is_told_from_waiting_in_a_collective(readings, busy_local_ranks, expected):
    after = Activity({n: Counters(2, 0, rank) for n, rank in enumerate(busy_local_ranks)})
    assert is_alive(Activity(), after, readings) == expected


def test_a_jobs_only_gpu_waits_for_no_peer():
    assert is_alive(Activity(), Activity(), [SPINS], has_peers=False)


@pytest.mark.parametrize(
    ("moved", "expected"), [((0, 0), False), ((120, 2), False), ((0, 1), True), ((400, 400), True)]
)
def test_a_connections_heartbeat_is_no_life(moved, expected):
    before, after = (Activity(connections={7: Traffic(*both)}) for both in ((0, 0), moved))
    assert is_alive(before, after) == expected


@pytest.mark.parametrize(("moved", "expected"), [((0, 60), False), ((66, 80), True)])
def test_a_broadcast_into_a_container_is_no_life(moved, expected):
    assert is_alive(Activity(), Activity(own_network=Traffic(*moved))) == expected


@pytest.fixture
def start():
    """Run Python, and return once it has printed a line."""
    children = []

    def run(script, **options):
        script = f"import socket, sys, time\n{script}"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        children.append(subprocess.Popen([sys.executable, "-c", script], **pipes, **options))
        children[-1].stdout.readline()
        return psutil.Process(children[-1].pid)

    yield run
    for child in children:
        child.kill()
        child.communicate()


def shows_life(process, meanwhile=lambda: time.sleep(0.3)):
    before = activity.measure([process], None)
    meanwhile()
    return is_alive(before, activity.measure([process], None), seconds=1)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("time.sleep(0.05)", False),
        ("sum(range(1000))", True),
        ("file.write(b'x'); time.sleep(0.05)", True),
    ],
)
def test_a_silent_process(start, tmp_path, step, expected):
    script = f"file = open('f', 'wb', 0); print(flush=True)\nfor _ in range(10**7): {step}"
    process = start(script, cwd=tmp_path)
    assert eventually(lambda: shows_life(process) == expected)


def test_a_download_that_is_kept_in_memory_is_life_until_it_stalls(start):
    with socket.create_server(("127.0.0.1", 0)) as server:
        process = start(
            f"link = socket.create_connection({server.getsockname()}); print(flush=True)\n"
            "while link.recv(100): pass"
        )
        with server.accept()[0] as link:
            assert eventually(lambda: not shows_life(process))
            assert shows_life(process, lambda: (link.send(b"x"), time.sleep(0.1)))


@pytest.mark.parametrize(("queued_seconds", "expected"), [(0.2, False), (1.9, True)])
def test_a_worker_that_a_loaded_node_starves_is_life(queued_seconds, expected):
    after = Activity({0: Counters(cpu_seconds=0.02, queued_seconds=queued_seconds)})
    assert is_alive(Activity(), after) == expected


def test_the_wait_for_a_processor_is_measured(start):
    pin = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]); print(flush=True)"
    first, _ = (start(f"{pin}\nsum(range(10**9))") for _ in range(2))
    eventually(lambda: activity.measure([first], None).processes[first].queued_seconds > 0.2)


@pytest.mark.parametrize(("command", "expected"), [(":", False), ("cmp -sn 1M $0 $1", True)])
def test_a_shell_loop_is_life_if_its_short_commands_read(command, expected):
    loop = f"while read line; do {command}; sleep 0; echo; done"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(["sh", "-c", loop, "/dev/zero", "/dev/full"], **pipes) as shell:
        process, looks = psutil.Process(shell.pid), []
        for _ in range(2):
            shell.stdin.write(b"\n")
            shell.stdout.readline()
            counters = activity.measure([process], None).processes[process]
            looks.append(Activity({0: counters._replace(io_bytes=0)}))  # Less its own `echo`.
    assert is_alive(*looks) == expected


@pytest.mark.parametrize("connects", [False, True])
def test_a_connection_that_is_soon_closed_is_seen(start, connects):
    step = "link = socket.socket(); time.sleep(0.002); link.close()" if connects else "pass"
    process = start(f"print(flush=True)\nfor _ in range(999): time.sleep(0.03); {step}")
    assert activity.opens_something([process], None, 20 if connects else 0.3) == connects


def test_a_shell_loop_that_only_sleeps_moves_no_data():
    with subprocess.Popen(["sh", "-c", "while sleep 0.1; do :; done"]) as shell:
        process = psutil.Process(shell.pid)
        eventually(lambda: process.name() == "sh")
        seen = []
        try:
            while len(seen) < 10:
                with suppress(KeyError):
                    seen.append(activity.measure([process], None).processes[process].io_bytes)
                time.sleep(0.05)
        finally:
            shell.kill()
    assert set(seen) == {0}


@pytest.mark.skipif(os.geteuid() != 0, reason="it changes user")
def test_a_pods_agent_reads_a_job_that_it_may_not_trace():
    script = (
        "import psutil, sys; from gardu_agent.health import activity\n"
        "job = [psutil.Process(int(sys.argv[1]))]\n"
        "print(len(activity.measure(job, (61000, 61000)).processes)); activity.measure(job, None)"
    )
    capabilities = "--bounding-set=-all,+chown,+dac_override,+fowner,+kill,+setgid,+setuid"
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=61000, group=61000) as job:
        command = ["setpriv", capabilities, sys.executable, "-c", script, str(job.pid)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert (done.stdout, "AccessDenied" in done.stderr) == ("1\n", True), done.stderr
