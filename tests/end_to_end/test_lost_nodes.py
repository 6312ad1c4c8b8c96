"""Nodes that fall silent for so long that their jobs go elsewhere, with real processes."""

import re
import shutil
import signal
import time
from contextlib import suppress

import pytest

from gardu import ApiError
from tests.support import warm
from tests.support.fleet import (
    SAVES_THEN_WAITS,
    SECOND_TRY_ENDS,
    Fleet,
    await_progress,
    await_unsaved_work,
)
from tests.support.jobs import await_log, log_of, run
from tests.support.processes import ROOT, eventually, is_alive
from tests.support.stacks import PRICE_IDR, Embedded


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Embedded(tmp_path_factory.mktemp("lost-nodes"), nodes=0, node_dead_seconds=8) as made:
        yield made


@pytest.fixture
def fleet(stack):
    with Fleet(stack) as made:
        yield made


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
def test_a_training_survives_a_lost_node_and_a_drain_with_the_same_weights(fleet, tmp_path):
    client = fleet.client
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
def test_with_no_shared_folder_a_job_goes_on_from_its_checkpoint(fleet, nodes):
    client = fleet.client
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


def test_a_node_that_comes_back_stops_its_replaced_attempt(fleet):
    frozen, client, states = fleet.join(), fleet.client, fleet.stack.node_states
    job = client.submit({"command": SECOND_TRY_ENDS})
    [pid] = await_log(client, job, r"pid (\d+)")
    frozen.process.send_signal(signal.SIGSTOP)
    fleet.join()
    job = client.wait(job.id)
    assert (job.state, states()[frozen.name], is_alive(int(pid))) == ("succeeded", "lost", True)
    frozen.process.send_signal(signal.SIGCONT)
    eventually(lambda: not is_alive(int(pid)) and states()[frozen.name] == "ready")
    assert client.job(job.id) == job
