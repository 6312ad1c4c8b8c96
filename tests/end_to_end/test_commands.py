"""Commands as people write them, on real agents."""

import json
import re

import pytest

from tests.support import warm
from tests.support.jobs import await_log, log_of, run

BROKEN = "print('started')\nraise ValueError('no data')\n"
SHOWS_RANK = """
import os, sys
print("{RANK}/{WORLD_SIZE} {}\\n".format(sys.argv[1:], **os.environ), end="")
"""
JOINS = """
from accelerate import Accelerator
state = Accelerator()
print(f"rank {state.process_index} of {state.num_processes}\\n", end="")
state.wait_for_everyone()
state.end_training()
"""


@pytest.fixture
def client(embedded):
    return embedded.customer()


@pytest.fixture
def upload(client, tmp_path):
    def make(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode())
        return client.upload_code(tmp_path).id

    return make


@pytest.mark.parametrize(
    "line", ["python broken.py", "python broken.py --key hunter22 2>&1 | tee log"]
)
def test_a_block_fails_at_its_first_failing_line_and_names_it(client, upload, line):
    client.set_secret("KEY", "hunter22")
    command = f"#!/bin/bash\r\nyes | head -1\r\n{line}\r\necho done\r\n"
    job, log = run(client, command, code=upload({"broken.py": BROKEN}), secrets=["KEY"])
    assert (job.state, job.exit_code, "done" in log) == ("failed", 1, False)
    assert "failed with ValueError: no data" in job.reason.message
    assert f"\nIt failed at line 3: {line.replace('hunter22', '***')}\n" in job.reason.message


def test_a_block_that_is_stopped_runs_no_further_line(client):
    saver = "trap 'sleep 0.3; echo saved; exit' TERM; echo up; while :; do sleep 0.05; done"
    job = client.submit({"command": f'sh -c "{saver}" 2>/dev/null | tee log\necho never'})
    await_log(client, job, "up")
    assert client.wait(client.cancel(job.id).id).state == "cancelled"
    assert log_of(client, job) == "up\nsaved\n"


def test_a_block_for_python_imports_from_the_jobs_folder(client, upload):
    command = "#!/usr/bin/env python\nimport own\nprint(own.NAME, __name__)\n"
    assert run(client, command, code=upload({"own.py": "NAME = 'own'"}))[1] == "own __main__\n"


def test_gardus_variables_are_expanded_in_env_and_in_a_list(client):
    client.set_secret("KEY", "a$HOME")
    env = {"OUT": "$GARDU_OUTPUT_DIR/model", "PATH": "$PATH:/x", "PYTHONPATH": "$PYTHONPATH:/y"}
    script = "import json, os, sys; e = dict(os.environ); e['KEY'] = e['KEY'][::-1]; "
    script += "print(json.dumps([e, sys.argv[1:]])); open(sys.argv[1], 'w').write('weights')"
    command = ["python", "-c", script, "${GARDU_OUTPUT_DIR}/model", "$OUT $KEY"]
    job, log = run(client, command, env=env, secrets=["KEY"])
    seen, arguments = json.loads(log)
    assert arguments == [seen["OUT"], "$OUT $KEY"]
    assert (seen["PATH"][-7:], seen["KEY"]) == ("/bin:/x", "EMOH$a")
    assert seen["PYTHONPATH"].split(":")[1:] == ["/y"]  # After the folder that pip installs in.
    assert [output.path for output in client.outputs(job.id)] == ["model"]


@pytest.mark.parametrize("command", ["./run.sh", "bash run.sh", ["./run.sh"]], ids=str)
def test_scripts_saved_on_windows_run(client, upload, command):
    files = {
        "run.sh": '\ufeff#!/bin/bash\r\n. "$(dirname "$0")/lib/vars.sh"\r\n./tool \\\r\n  "$A"\r\n',
        "lib/vars.sh": "A=a\r\n",
        "tool": "#!/usr/bin/env python3\r\nimport sys\r\nprint(sys.argv[1:])\r\n",
    }
    job, log = run(client, command, code=upload(files))
    assert (job.state, log.splitlines()[1:]) == ("succeeded", ["['a']"]), log
    assert list(client.outputs(job.id)) == []  # A mended script is no result.


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("echo a\nif true; then\n  echo b\nfo\n", "syntax error"),
        ("module load cuda\npython train.py", "Cannot run 'module'"),
        ("bash job.sh", "Line 2 of job.sh: srun python train.py"),
    ],
)
def test_what_cannot_work_is_refused_before_any_charge(client, upload, command, words):
    code = upload({"train.py": "", "job.sh": "module load cuda\nsrun python train.py\necho done"})
    job, _ = run(client, command, code=code, retries=2)
    assert (job.state, job.gpu_seconds, job.cost_idr, len(job.attempts)) == ("failed", 0, 0, 1)
    assert words in job.reason.message


def test_a_script_under_a_hand_written_torchrun_gets_every_argument(client, upload):
    command = "torchrun --max-restarts 0 t.py -- --r 16 --m --nnodes 5"
    job, log = run(client, command, code=upload({"t.py": SHOWS_RANK}), env=warm.TORCH.job_env())
    assert "0/1 ['--', '--r', '16', '--m', '--nnodes', '5']" in log, job.reason


def test_accelerate_spans_the_job(client, upload):
    """With no flags in an activated environment, and as a module with a config for one machine."""
    files = {
        "train.py": JOINS,
        "activated.sh": 'PATH=$(python -c "import sys; print(sys.prefix)")/bin:$PATH\n'
        "accelerate launch train.py",
        "one.yaml": "distributed_type: 'NO'\nnum_machines: 1\nnum_processes: 1\nmachine_rank: 0",
    }
    code = upload(files)
    as_a_module = "python -m accelerate.commands.launch --config_file one.yaml train.py"
    jobs = [
        client.submit({"command": command, "code": code, "nodes": 2, "env": warm.TORCH.job_env()})
        for command in (["bash", "activated.sh"], as_a_module)
    ]
    for job in jobs:
        state, log = client.wait(job.id).state, log_of(client, job)
        ranks = sorted(re.findall(r"\[node (\d)\] rank (\d) of 2", log))
        assert (state, ranks) == ("succeeded", [("0", "0"), ("1", "1")]), log
