"""Nodes that restart, stop, are cut off and fill up, with real processes."""

import marshal
import subprocess
import time

import pytest

from tests.support.fleet import (
    SAVES_THEN_WAITS,
    SECOND_TRY_ENDS,
    Fleet,
    await_progress,
    await_unsaved_work,
)
from tests.support.jobs import await_log, log_of, run, wait_for_file
from tests.support.processes import eventually, is_alive
from tests.support.stacks import PRICE_IDR, Embedded


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Embedded(tmp_path_factory.mktemp("node-faults"), nodes=0, node_dead_seconds=600) as made:
        yield made


@pytest.fixture
def fleet(stack):
    """No node is lost for its silence, however long an agent takes."""
    with Fleet(stack) as made:
        yield made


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
