"""Nodes that die, freeze, restart and fill up, with real processes."""

import marshal
import math
import re
import secrets
import shutil
import signal
import subprocess
import time
from contextlib import suppress

import pytest

from gardu import ApiError
from tests.support import warm
from tests.support.jobs import await_log, log_of, run, wait_for_file
from tests.support.processes import ROOT, eventually, is_alive
from tests.support.stacks import PRICE_IDR, Embedded

SECOND_TRY_ENDS = "echo pid $$; [ $GARDU_ATTEMPT = 2 ] || sleep 600"
SAVES_THEN_WAITS = """
if [ $GARDU_ATTEMPT = 2 ]; then echo resumed after $(cat $GARDU_CHECKPOINT_DIR/0); exit; fi
echo step 7 > $GARDU_CHECKPOINT_DIR/$NODE_RANK
echo '{"checkpoint": "c"}' >> $GARDU_PROGRESS_FILE
echo saved
sleep 600
"""


class Fleet:
    """One test's customer and nodes, on a stack that other tests use after it."""

    def __init__(self, stack):
        self.stack, self.client = stack, stack.customer()
        self.agents = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for job in self.client.jobs():
            if job.finished_at is None:
                self.client.cancel(job.id)
        for name in self.agents:
            self.stack.admin.drain(name)
        for agent in self.agents.values():
            agent.stop()
        self.stack.assert_sound()

    def join(self, **options):
        name = f"node-{secrets.token_hex(4)}"
        agent = self.agents[name] = self.stack.join(name, **options)
        agent.name = name
        return agent


@pytest.fixture(scope="module")
def patient_stack(tmp_path_factory):
    with Embedded(tmp_path_factory.mktemp("patient"), nodes=0, node_dead_seconds=600) as made:
        yield made


@pytest.fixture(scope="module")
def watchful_stack(tmp_path_factory):
    with Embedded(tmp_path_factory.mktemp("watchful"), nodes=0, node_dead_seconds=8) as made:
        yield made


@pytest.fixture
def fleet(patient_stack):
    """No node is lost for its silence, however long an agent takes."""
    with Fleet(patient_stack) as made:
        yield made


@pytest.fixture
def watched_fleet(watchful_stack):
    with Fleet(watchful_stack) as made:
        yield made


def await_progress(client, job, **figures):
    eventually(lambda: (client.job(job.id).progress or {}).items() >= figures.items(), figures)
    return client.job(job.id)


def await_unsaved_work(client, job, submitted_at):
    """Return a second that is billed, and that no snapshot which the server knows of is past.

    A dead node is billed only up to its last heartbeat, so before that there may be no refund.
    """
    second = math.ceil(time.monotonic() - submitted_at)
    eventually(lambda: client.job(job.id).gpu_seconds > second * job.nodes, "unsaved work")
    return second


# The example, unchanged. Its first two attempts each stay at one step until a fault ends them.
HELD_TRAINING = """
import os, runpy, time, gardu.train
HELD_AT = {"1": 22, "2": 55}.get(os.environ["GARDU_ATTEMPT"])
class Held(gardu.train.Checkpointer):
    def step(self, step):
        super().step(step)
        if step == HELD_AT:
            self.wait()
            gardu.train.report_progress(step, held=True)
        while step == HELD_AT:
            time.sleep(0.1)
            super().step(step)
gardu.train.Checkpointer = Held
runpy.run_path("train.py")
"""


@pytest.mark.timeout(600)
def test_a_training_survives_a_lost_node_and_a_drain_with_the_same_weights(watched_fleet, tmp_path):
    fleet, client = watched_fleet, watched_fleet.client
    for _ in range(4):
        fleet.join(slots=1)
    shutil.copy(ROOT / "examples/resumable/train.py", tmp_path)
    (tmp_path / "held.py").write_text(HELD_TRAINING)
    code_id = client.upload_code(tmp_path).id
    env = warm.TORCH.job_env()
    _, undisturbed = run(client, "torchrun train.py", nodes=2, code=code_id, env=env)
    weights = re.findall(r"weights \w+", undisturbed)
    assert len(weights) == 2, undisturbed

    spec = {
        "nodes": 2,
        "code": code_id,
        "env": env | {"SAVE_EVERY": 10},
        "grace_period": 120,
    }
    submitted_at = time.monotonic()
    job = client.submit({"command": "torchrun held.py", **spec})
    victim = await_progress(client, job, step=22, held=True).attempts[0].nodes[1]
    unsaved_second = await_unsaved_work(client, job, submitted_at)
    fleet.agents[victim].kill(with_descendants=True)
    fleet.stack.admin.drain(await_progress(client, job, step=55, held=True).attempts[1].nodes[1])
    log = "".join(client.logs(job.id, follow=True))
    job = client.job(job.id)

    assert job.state == "succeeded", log
    assert re.findall(r"weights \w+", log) == weights
    lost, drained, last = job.attempts
    assert (lost.reason.code, drained.reason.code, last.refunded_idr) == ("node_lost", "drained", 0)
    assert re.findall(r"\[node 0\] starting after step (\d+)", log) == ["0", "20", "55"]
    # What is paid for the first attempt ends at its last snapshot.
    [refund] = [refund for refund in client.refunds() if refund.attempt_id == lost.id]
    paid_seconds = lost.gpu_seconds // 2 - refund.seconds
    assert 0 < paid_seconds <= unsaved_second
    assert lost.cost_idr - lost.refunded_idr == 2 * paid_seconds * PRICE_IDR // 3600
    assert min(job.goodput.starting_seconds, job.goodput.checkpointing_seconds) > 0


@pytest.mark.parametrize("nodes", [1, 2])
def test_with_no_shared_folder_a_job_goes_on_from_its_checkpoint(watched_fleet, nodes):
    fleet, client = watched_fleet, watched_fleet.client
    for _ in range(nodes + 1):
        fleet.join(slots=1, **{"shared-dir": None})
    job = client.submit({"command": SAVES_THEN_WAITS, "nodes": nodes})
    await_log(client, job, "saved", nodes)
    victim = fleet.agents[client.job(job.id).attempts[0].nodes[-1]]

    def is_uploaded():
        with suppress(ApiError):  # It is not there until its first file arrives.
            return any(client.volumes.files(f"{job.id}.checkpoints"))

    eventually(is_uploaded, "the round's end")
    victim.kill(with_descendants=True)
    job = client.wait(job.id)
    assert (job.state, job.attempts[0].reason.code) == ("succeeded", "node_lost")
    assert log_of(client, job).count("resumed after step 7") == nodes


def test_a_job_that_saved_on_the_mount_waits_for_a_node_that_has_it(fleet):
    first, client = fleet.join(), fleet.client
    job = client.submit({"command": SAVES_THEN_WAITS.replace(">> $GARDU_PROGRESS_FILE", "")})
    await_log(client, job, "saved")
    fleet.join(**{"shared-dir": fleet.stack.folder / "another-mount"})
    first.stop()
    eventually(lambda: "shared folder" in str(client.job(job.id).reason), "the reason")
    last = fleet.join()
    assert [one.nodes for one in client.wait(job.id).attempts] == [[first.name], [last.name]]
    assert "resumed after step 7" in log_of(client, job)


# Each run of an attempt is made to fail, until the third.
FAILING_RUNS = """
import sys
if "agent" in sys.orig_argv:
    import asyncio
    from gardu_agent.attempts.attempt import Attempt
    real, runs = Attempt._run_until_exit, []
    async def failing(attempt):
        runs.append(attempt)
        if len(runs) <= 2:
            raise asyncio.CancelledError
        await real(attempt)
    Attempt._run_until_exit = failing
"""


def test_a_run_that_is_made_anew_adopts_its_live_process(fleet, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAILING_RUNS)
    agent = fleet.join(data_dir=tmp_path / "agent", env={"PYTHONPATH": tmp_path})
    client = fleet.client
    job = client.submit({"command": f"echo pid $$; {wait_for_file(tmp_path / 'end')}; echo last"})
    [pid] = await_log(client, job, r"pid (\d+)")
    eventually(lambda: client.job(job.id).state == "running")
    agent.kill()
    [notes] = tmp_path.glob("agent/attempts/*/control/assignment.json")
    notes.write_text("{}")  # As if another version had written them.
    charged_seconds = client.job(job.id).gpu_seconds
    agent.start()
    eventually(lambda: client.job(job.id).gpu_seconds > charged_seconds + 1, "the next charge")
    (tmp_path / "end").touch()
    job = client.wait(job.id)
    assert (job.state, len(job.attempts), log_of(client, job)) == (
        "succeeded",
        1,
        f"pid {pid}\nlast\n",
    )


def test_a_node_that_comes_back_stops_its_replaced_attempt(watched_fleet):
    frozen, client, states = (
        watched_fleet.join(),
        watched_fleet.client,
        watched_fleet.stack.node_states,
    )
    job = client.submit({"command": SECOND_TRY_ENDS})
    [pid] = await_log(client, job, r"pid (\d+)")
    frozen.process.send_signal(signal.SIGSTOP)
    watched_fleet.join()
    job = client.wait(job.id)
    assert (job.state, states()[frozen.name], is_alive(int(pid))) == ("succeeded", "lost", True)
    frozen.process.send_signal(signal.SIGCONT)
    eventually(lambda: not is_alive(int(pid)) and states()[frozen.name] == "ready")
    assert client.job(job.id) == job


def test_a_restarted_agent_adopts_a_running_job_and_one_that_ended_meanwhile(fleet, tmp_path):
    agent, client = fleet.join(data_dir=tmp_path / "agent"), fleet.client
    early, late = (
        client.submit({"command": f"echo pid $$; {wait_for_file(gate)}; echo last; exit 7"})
        for gate in (tmp_path / "early", tmp_path / "late")
    )
    pids = [int(await_log(client, job, r"pid (\d+)")[0]) for job in (early, late)]
    agent.kill()
    (tmp_path / "early").touch()
    status = tmp_path / "agent/attempts" / client.job(early.id).attempts[0].id / "control/status"
    eventually(lambda: b"ended_ns" in status.read_bytes())
    # As if the machine had rebooted too, so that those times lie in its clock's future.
    future_ns = time.monotonic_ns() + 10**14
    with status.open("ab") as records:
        marshal.dump({"started_ns": future_ns, "ended_ns": future_ns + 10**9}, records)
    agent.start()
    client.wait(early.id)
    (tmp_path / "late").touch()
    for job, pid in zip((early, late), pids, strict=True):
        job = client.wait(job.id)
        assert (job.exit_code, len(job.attempts)) == (7, 1)
        assert log_of(client, job) == f"pid {pid}\nlast\n"
    eventually(lambda: not any((tmp_path / "agent/attempts").iterdir()), "the clean-up")


def test_after_a_reboot_jobs_restart_and_are_refunded_back_to_their_checkpoints(fleet, tmp_path):
    agent, client = fleet.join(), fleet.client
    lines = """'{"checkpoint": "c"}' '{"step": 1}'"""
    saves = f"{wait_for_file(tmp_path / 'save')}; printf '%s\\n' {lines} >> $GARDU_PROGRESS_FILE"
    submitted_at = time.monotonic()
    saved = client.submit({"command": f"{saves}; {SECOND_TRY_ENDS}"})
    unsaved = client.submit({"command": SECOND_TRY_ENDS})
    saved_seconds = eventually(lambda: client.job(saved.id).gpu_seconds, "a charge")
    (tmp_path / "save").touch()
    await_progress(client, saved, step=1)
    unsaved_second = await_unsaved_work(client, saved, submitted_at)
    eventually(lambda: client.job(unsaved.id).cost_idr, "a charge")
    agent.kill(with_descendants=True)
    agent.start()

    first, _ = client.wait(unsaved.id).attempts
    assert (first.reason.code, first.refunded_idr) == ("node_lost", first.cost_idr)
    first, _ = client.wait(saved.id).attempts
    [refund] = [refund for refund in client.refunds() if refund.attempt_id == first.id]
    paid_seconds = first.gpu_seconds - refund.seconds
    assert saved_seconds <= paid_seconds <= unsaved_second
    assert first.cost_idr - first.refunded_idr == paid_seconds * PRICE_IDR // 3600


def test_an_agent_that_is_told_to_stop_gives_its_jobs_their_grace_period(fleet):
    agent, client = fleet.join(), fleet.client
    job = client.submit(
        {"command": "trap 'sleep 3; echo saved; exit' TERM; echo up; sleep 600 & wait"}
    )
    await_log(client, job, "up")
    assert agent.stop() == 0
    eventually(lambda: client.job(job.id).state == "queued", "the job's return to the queue")
    assert log_of(client, job) == "up\nsaved\n"


def test_a_node_that_is_cut_off_for_too_long_stops_its_jobs(tmp_path):
    with Embedded(tmp_path, nodes=0, cut_off_seconds=4, node_dead_seconds=600) as stack:
        stack.join("a")
        client = stack.customer()
        job = client.submit({"command": f"echo pid $$; {wait_for_file(tmp_path / 'end')}"})

        def outlasting_attempts():
            """A stall of the machine is a cut-off too, so it need not be the first."""
            return [
                one for one in client.job(job.id).attempts if one.gpu_seconds > 4 and not one.reason
            ]

        [attempt] = eventually(outlasting_attempts, "more than the cut-off time")
        pid = await_log(client, job, r"pid (\d+)")[-1]
        stack.services["up"].kill()
        eventually(lambda: not is_alive(int(pid)), "the job's end")
        (tmp_path / "end").touch()
        stack.start()
        job = client.wait(job.id)
        attempt = job.attempts[attempt.number - 1]
        assert (job.state, "could not reach the server" in attempt.reason.message) == (
            "succeeded",
            True,
        )
        assert attempt.refunded_idr == attempt.cost_idr > 0


@pytest.mark.parametrize("name", ["KILL", "TERM"])
def test_a_job_that_kills_its_supervisor_is_cleaned_up_and_earns_nothing(fleet, tmp_path, name):
    fleet.join()
    client, gate = fleet.client, tmp_path / "kill"
    job = client.submit(
        {"command": f"echo pid $$; {wait_for_file(gate)}; kill -{name} $PPID; sleep 600"}
    )
    [pid] = await_log(client, job, r"pid (\d+)")
    eventually(lambda: client.job(job.id).cost_idr, "a charge")
    gate.touch()
    job = client.wait(job.id)
    assert (job.state, job.reason.code, job.refunded_idr) == ("failed", "job_failed", 0)
    assert not is_alive(int(pid))


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder]).returncode:
        pytest.skip("mounting a small disk needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_ends_that_attempt_with_that_reason_and_the_node_goes_on(small_disk, fleet):
    fleet.join(data_dir=small_disk)
    client = fleet.client
    for command in ("cat /dev/zero > big", "cat /dev/zero > big 2> /dev/null || sleep 600", "yes"):
        job, _ = run(client, command)
        assert (job.state, job.reason.code, job.refunded_idr) == ("failed", "disk_full", 0), command
        eventually(lambda: not any((small_disk / "attempts").iterdir()), "the clean-up")
    assert run(client, "echo fine")[1] == "fine\n"


def test_a_job_is_refunded_when_something_else_fills_the_disk(small_disk, fleet):
    fleet.join(data_dir=small_disk)
    client = fleet.client
    job = client.submit({"command": SECOND_TRY_ENDS})
    eventually(lambda: client.job(job.id).cost_idr)
    other = fleet.join()
    with pytest.raises(OSError, match="No space"):
        (small_disk / "operators-file").write_bytes(bytes(2**23))
    first, second = client.wait(job.id).attempts
    assert (first.reason.code, first.refunded_idr, second.nodes) == (
        "disk_full",
        first.cost_idr,
        [other.name],
    )
