"""Hangs, crashes and graceful stops under real torchrun."""

import os
import re
from functools import partial
from pathlib import Path

import pytest

from tests.support import warm
from tests.support.jobs import await_log, log_of, run
from tests.support.processes import FAST_START, ROOT, eventually
from tests.support.stacks import Embedded

# One for the whole file: it has what the Trainer needs, and so all that the other jobs do.
WARM = warm.WarmPython(
    "import torch._dynamo, torch.distributed.run\n"
    "from transformers import LlamaForCausalLM, Trainer",
    **warm.CPU_JOB,
)
PRELUDE = """
import os, signal, time
rank = int(os.environ["RANK"])
def report_step():
    with open(os.environ["GARDU_PROGRESS_FILE"], "a") as file: print('{"step": 1}', file=file)
def process_group():
    from torch import distributed
    distributed.init_process_group("gloo")
    distributed.barrier()
    return distributed
"""


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    """With a third node, so that `slow_saver` is in no test's way."""
    with Embedded(tmp_path_factory.mktemp("causes"), nodes=3) as made:
        yield made
        made.assert_sound()


@pytest.fixture
def client(embedded):
    return embedded.customer()


def submit_script(client, folder, script, **spec):
    """Forks are outside the job's tree of processes. Where that matters, give `env=FAST_START`."""
    (folder / "train.py").write_text(PRELUDE + script)
    code_id = client.upload_code(folder).id
    return client.submit(
        {"command": "torchrun train.py", "code": code_id, "env": WARM.job_env(), **spec}
    )


@pytest.fixture
def torchrun(client, tmp_path):
    return partial(submit_script, client, tmp_path)


@pytest.fixture(scope="module")
def slow_saver(embedded, tmp_path_factory):
    """A cancelled job that needs 32 s to save. The tests between its two run meanwhile."""
    script = (
        "def save(*_): time.sleep(32); print('saved'); os._exit(0)\n"
        "signal.signal(signal.SIGTERM, save)\n"
        "print('up')\n"
        "while True: time.sleep(0.1)\n"
    )
    client = embedded.customer()
    job = submit_script(client, tmp_path_factory.mktemp("saver"), script, grace_period=120)
    await_log(client, job, r"(?m)^up$")
    return client, client.cancel(job.id)


def test_a_cancel_answers_while_the_job_is_still_saving(slow_saver):
    _, job = slow_saver
    assert (job.state, job.reason.code) == ("stopping", "cancelled")


def test_the_first_rank_to_fail_is_named_with_its_node_and_exception(client, torchrun):
    script = (
        "group = process_group()\nif rank == 3: raise ValueError('bad batch 17')\ngroup.barrier()"
    )
    job = client.wait(torchrun(script, nodes=2, gpus_per_node=2).id)
    headline, _, details = job.reason.message.partition("\n")
    node = job.attempts[0].nodes[1]
    assert headline == f"On {node} (node 1), rank 3 failed with ValueError: bad batch 17."
    assert "if rank == 3: raise ValueError" in details
    assert (job.state, job.exit_code, job.refunded_idr) == ("failed", 1, 0)


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_rank_that_stays_busy_does_not_hide_its_neighbours_failure(client, torchrun, nodes):
    script = (
        "if rank == 1: signal.signal(signal.SIGTERM, lambda *_: None); open('busy', 'w')\n"
        "if os.environ['NNODES'] == '2': group = process_group()\n"
        "while rank == 0 and not os.path.exists('busy'): time.sleep(0.05)\n"
        "if rank == 0: report_step(); os._exit(3)\n"
        "if rank == 1: time.sleep(600)\n"
        "group.barrier()\n"
    )
    limits = {"grace_period": 120, "hang_timeout": 60}
    job = client.wait(torchrun(script, nodes=nodes, gpus_per_node=2, env=FAST_START, **limits).id)
    assert (job.exit_code, "rank 0 exited with code 3" in job.reason.message) == (3, True), job


def test_a_signal_is_named_though_torchrun_exits_with_1(client, torchrun):
    script = "if rank == 1: os.kill(os.getpid(), signal.SIGSEGV)\ntime.sleep(600)"
    job = client.wait(torchrun(script, gpus_per_node=2).id)
    assert (job.exit_code, "rank 1 was killed by SIGSEGV" in job.reason.message) == (139, True)


def test_a_failed_allocation_is_out_of_memory_with_advice(client, torchrun):
    job = client.wait(torchrun("import torch; torch.empty(2**50)").id)
    assert (job.reason.code, "host memory. Use fewer" in job.reason.message) == (
        "out_of_memory",
        True,
    )


@pytest.fixture
def small_memory():
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = [line.split(":")[2] for line in lines if line.split(":")[1] == "memory"]
    try:
        group = Path(f"/sys/fs/cgroup/memory{own[0]}/gardu-test-{os.getpid()}")
        group.mkdir()
    except (IndexError, OSError):
        pytest.skip("limiting memory needs root and the cgroup v1 memory controller")
    (group / "memory.limit_in_bytes").write_text("64M")
    (group / "memory.swappiness").write_text("0")
    yield group
    group.rmdir()


def test_the_kernels_oom_killer_is_told_from_any_other_sigkill(client, small_memory):
    hog = f"echo $$ > {small_memory}/cgroup.procs; exec python -c 'b\"x\" * 2**30'"
    jobs = [run(client, command)[0] for command in (hog, "kill -9 $$")]
    assert [(job.reason.code, job.exit_code) for job in jobs] == [
        ("out_of_memory", 137),
        ("job_failed", 137),
    ]


def test_a_hang_is_stopped_with_each_ranks_stack_in_the_log(client, torchrun):
    script = (
        # The step comes only when both ranks are where they will stay.
        "flag = os.environ['GARDU_CHECKPOINT_DIR'] + '/loading'\n"
        "def load_next_shard(): open(flag, 'w'); os.kill(os.getpid(), signal.SIGSTOP)\n"
        "def wait_for_peers():\n"
        "    while not os.path.exists(flag): time.sleep(0.05)\n"
        "    report_step(); time.sleep(600)\n"
        "load_next_shard() if rank else wait_for_peers()\n"
    )
    job = client.wait(torchrun(script, nodes=2, hang_timeout=1, env=FAST_START).id)
    log = log_of(client, job)
    assert (job.state, job.reason.code, job.refunded_idr) == ("failed", "hung", 0)
    assert re.search(r"\[node 0\] .*wait_for_peers", log), log
    assert re.search(r"\[node 1\] .*load_next_shard", log), log


def test_a_hung_job_is_retried_if_it_has_retries(client):
    same_step = "while true; do echo '{\"step\": 1}' >> $GARDU_PROGRESS_FILE; sleep 0.2; done"
    job, _ = run(client, f"[ $GARDU_ATTEMPT = 2 ] || {same_step}", hang_timeout=1, retries=1)
    assert (job.state, job.attempts[0].reason.code) == ("succeeded", "hung")


def test_a_loop_with_data_loader_workers_still_saves_on_sigterm(embedded, client, torchrun):
    script = (
        "import torch\n"
        "from gardu.train import Checkpointer, report_progress\n"
        "process_group()\n"
        "saves = Checkpointer(torch.nn.Linear(1, 1))\n"
        "try:\n"
        "    loader = torch.utils.data.DataLoader(range(10**6), num_workers=1)\n"
        "    for step, _ in enumerate(loader, 1):\n"
        "        time.sleep(0.2); report_progress(step); saves.step(step)\n"
        "except SystemExit:\n"
        "    print('saved', saves.resume() == step)\n"
    )
    job = torchrun(script, grace_period=120, env=FAST_START)
    eventually(lambda: client.job(job.id).progress)
    embedded.admin.preempt(job.id)
    job = client.wait(client.cancel(job.id).id)
    assert job.attempts[0].reason.code == "preempted"
    assert "saved True" in log_of(client, job)


@pytest.mark.timeout(600)
def test_the_hugging_face_trainer_saves_on_sigterm_and_resumes(embedded, client):
    code_id = client.upload_code(ROOT / "examples/trainer").id
    spec = {"command": "torchrun train.py", "code": code_id, "nodes": 2, "grace_period": 120}
    job = client.submit(spec | {"env": WARM.job_env() | {"STEPS": 10**6}})
    eventually(lambda: "loss" in (client.job(job.id).progress or {}), "a logged loss")
    embedded.admin.set_quota(client.org_id, max_gpus=0)  # It keeps the next attempt waiting.
    node = client.job(job.id).attempts[0].nodes[1]
    embedded.admin.drain(node)
    eventually(lambda: client.job(job.id).state == "queued", "the drain")
    embedded.admin.resume(node)
    stopped_at = client.job(job.id).progress["step"]
    embedded.admin.set_quota(client.org_id, max_gpus=2)
    resumed = await_log(client, job, r"resuming from .*/attempt-1/checkpoint-(\d+)", count=2)
    assert resumed == [str(stopped_at)] * 2
    eventually(lambda: client.job(job.id).progress["step"] > stopped_at, "the next step")
    client.wait(client.cancel(job.id).id)


def test_the_grace_period_outlasts_torchruns_own_30_seconds(slow_saver):
    client, job = slow_saver
    assert client.wait(job.id).state == "cancelled"
    assert "\nsaved\n" in log_of(client, job)
