"""Nodes that die, freeze, restart and fill up, with real processes."""

import marshal
import re
import signal
import subprocess
import time

import pytest

from tests.support.jobs import await_log, log_of, run
from tests.support.processes import ROOT, eventually, is_alive
from tests.support.stacks import PRICE_IDR, Embedded

SECOND_TRY_ENDS = "echo pid $$; [ $GARDU_ATTEMPT = 2 ] || sleep 600"


@pytest.fixture
def stack(tmp_path):
    with Embedded(tmp_path, nodes=0, node_dead_seconds=6) as made:
        yield made
        made.assert_sound()


def past_step(client, job, step):
    eventually(lambda: (client.job(job.id).progress or {"step": 0})["step"] >= step, f"step {step}")
    return client.job(job.id)


def test_a_training_survives_a_lost_node_and_a_drain_with_the_same_weights(stack):
    agents = {name: stack.join(name, slots=1) for name in ("a", "b", "c", "d")}
    client = stack.customer()
    spec = {"nodes": 2, "code": client.upload_code(ROOT / "examples/resumable").id}
    _, undisturbed = run(client, "torchrun train.py", **spec)

    env = {"STEP_SECONDS": 0.15, "SAVE_EVERY": 10}
    job = client.submit({"command": "torchrun train.py", "env": env, **spec})
    agents[past_step(client, job, 22).attempts[0].nodes[1]].kill(with_family=True)
    stack.admin.drain(past_step(client, job, 52).attempts[1].nodes[1])
    job, log = client.wait(job.id), log_of(client, job)

    assert job.state == "succeeded", log
    assert re.findall(r"weights \w+", log) == re.findall(r"weights \w+", undisturbed)
    lost, drained, last = job.attempts
    assert (lost.reason.code, drained.reason.code, last.refunded_idr) == ("node_lost", "drained", 0)
    starts = [int(step) for step in re.findall(r"\[node 0\] starting after step (\d+)", log)]
    assert (starts[0], starts[1] % 10, starts[1] >= 10, starts[2] >= 52) == (0, 0, True, True)
    # What is paid for the first attempt ends at its last snapshot.
    [refund] = [refund for refund in client.refunds() if refund.attempt_id == lost.id]
    assert 0 < refund.seconds < lost.gpu_seconds / 2
    assert (
        lost.cost_idr - lost.refunded_idr
        == (lost.gpu_seconds - 2 * refund.seconds) * PRICE_IDR // 3600
    )
    assert min(job.goodput.starting_seconds, job.goodput.checkpointing_seconds) > 0


def test_a_node_that_comes_back_stops_its_replaced_attempt(stack):
    frozen, client = stack.join("a"), stack.customer()
    job = client.submit({"command": SECOND_TRY_ENDS})
    [pid] = await_log(client, job, r"pid (\d+)")
    stack.join("b")
    frozen.process.send_signal(signal.SIGSTOP)
    job = client.wait(job.id)
    assert (job.state, stack.node_states()["a"], is_alive(int(pid))) == ("succeeded", "lost", True)
    frozen.process.send_signal(signal.SIGCONT)
    eventually(lambda: not is_alive(int(pid)) and stack.node_states()["a"] == "ready")
    assert client.job(job.id) == job


def test_a_restarted_agent_adopts_a_running_job_and_one_that_ended_meanwhile(tmp_path):
    with Embedded(tmp_path, nodes=0, node_dead_seconds=120) as stack:
        agent, client = stack.join("a"), stack.customer()
        waits = "echo pid $$; until [ -e {} ]; do sleep 0.05; done; echo last; exit 7"
        early, late = (client.submit({"command": waits.format(tmp_path / name)}) for name in "el")
        pids = [int(await_log(client, job, r"pid (\d+)")[0]) for job in (early, late)]
        agent.kill()
        (tmp_path / "e").touch()
        status = tmp_path / "a/attempts" / client.job(early.id).attempts[0].id / "control/status"
        eventually(lambda: b"ended_ns" in status.read_bytes())
        # As if the machine had rebooted too, so that those times lie in its clock's future.
        future_ns = time.monotonic_ns() + 10**14
        with status.open("ab") as records:
            marshal.dump({"started_ns": future_ns, "ended_ns": future_ns + 10**9}, records)
        agent.start()
        client.wait(early.id)
        (tmp_path / "l").touch()
        for job, pid in zip((early, late), pids, strict=True):
            job = client.wait(job.id)
            assert (job.exit_code, len(job.attempts), log_of(client, job)) == (
                7,
                1,
                f"pid {pid}\nlast\n",
            )
        eventually(lambda: not any((tmp_path / "a/attempts").iterdir()), "the clean-up")


def test_after_a_reboot_the_job_restarts_and_is_refunded(stack):
    agent, client = stack.join("a"), stack.customer()
    job = client.submit({"command": SECOND_TRY_ENDS})
    eventually(lambda: client.job(job.id).cost_idr)
    agent.kill(with_family=True)
    agent.start()
    first, _ = client.wait(job.id).attempts
    assert (first.reason.code, first.refunded_idr) == ("node_lost", first.cost_idr)


def test_an_agent_that_is_told_to_stop_gives_its_jobs_their_grace_period(stack):
    agent, client = stack.join("a"), stack.customer()
    job = client.submit(
        {"command": "trap 'sleep 3; echo saved; exit' TERM; echo up; sleep 600 & wait"}
    )
    await_log(client, job, "up")
    assert agent.stop() == 0
    assert (log_of(client, job), client.job(job.id).state) == ("up\nsaved\n", "queued")


def test_a_node_that_is_cut_off_for_too_long_stops_its_jobs(tmp_path):
    with Embedded(tmp_path, nodes=0, cut_off_seconds=6) as stack:
        stack.join("a")
        client = stack.customer()
        job = client.submit({"command": SECOND_TRY_ENDS})
        [pid] = await_log(client, job, r"pid (\d+)")
        eventually(lambda: client.job(job.id).gpu_seconds > 7, "more than the cut-off time")
        stack.services["up"].kill()
        eventually(lambda: not is_alive(int(pid)), "the job's end")
        stack.start()
        first, _ = client.wait(job.id).attempts
        assert "could not reach the server" in first.reason.message
        assert first.refunded_idr == first.cost_idr > 0


@pytest.mark.parametrize("name", ["KILL", "TERM"])
def test_a_job_that_kills_its_supervisor_is_cleaned_up_and_earns_nothing(stack, name):
    stack.join("a")
    job, log = run(stack.customer(), f"echo $$; sleep 1.5; kill -{name} $PPID; sleep 600")
    assert (job.state, job.reason.code, job.refunded_idr) == ("failed", "job_failed", 0)
    assert not is_alive(int(log))


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder]).returncode:
        pytest.skip("mounting a small disk needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_ends_that_attempt_with_that_reason_and_the_node_goes_on(small_disk, stack):
    stack.join("a", data_dir=small_disk)
    client = stack.customer()
    for command in ("cat /dev/zero > big", "cat /dev/zero > big 2> /dev/null; sleep 600", "yes"):
        job, _ = run(client, command)
        assert (job.state, job.reason.code, job.refunded_idr) == ("failed", "disk_full", 0), command
        eventually(lambda: not any((small_disk / "attempts").iterdir()), "the clean-up")
    assert run(client, "echo fine")[1] == "fine\n"


def test_a_job_is_refunded_when_something_else_fills_the_disk(small_disk, stack):
    stack.join("a", data_dir=small_disk)
    client = stack.customer()
    job = client.submit({"command": SECOND_TRY_ENDS})
    eventually(lambda: client.job(job.id).cost_idr)
    stack.join("b")
    with pytest.raises(OSError, match="No space"):
        (small_disk / "operators-file").write_bytes(bytes(2**23))
    first, second = client.wait(job.id).attempts
    assert (first.reason.code, first.refunded_idr, second.nodes) == (
        "disk_full",
        first.cost_idr,
        ["b"],
    )
