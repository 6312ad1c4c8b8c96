import json
import random
import re
from pathlib import Path

import pytest

from tests.support.jobs import await_log, log_of, run, wait_for_file
from tests.support.processes import eventually, is_alive

PRINT_ENV = [
    "python",
    "-c",
    "import json, os; print(json.dumps(dict(os.environ, CWD=os.getcwd())))",
]
# Leaves its session, loses its parent, drops its environment and ignores SIGTERM.
ESCAPEE = "(setsid env -i sh -c 'trap \"\" TERM; echo pid $$; exec sleep 600' &)"


@pytest.fixture
def client(embedded):
    return embedded.customer()


def test_a_job_gets_the_contracts_variables_and_nothing_of_the_platforms(client):
    typed = {"PYTHON": "3.10", "CODE": "007", "FLAG": "no", "ODD": "$(id) 'é\" \n"}
    job, log = run(client, PRINT_ENV, nodes=2, gpus_per_node=2, env=typed)
    first, second = (json.loads(line.partition("] ")[2]) for line in sorted(log.splitlines()))
    for rank, env in enumerate((first, second)):
        assert env.items() >= typed.items()
        assert (env["NODE_RANK"], env["PET_NODE_RANK"], env["GARDU_SHARD_INDEX"]) == (
            str(rank),
        ) * 3
        assert {
            env[name]
            for name in ("NNODES", "PET_NNODES", "PET_NPROC_PER_NODE", "GARDU_SHARD_COUNT")
        } == {"2"}
        assert (env["GARDU_JOB_ID"], env["GARDU_ATTEMPT"], env["CUDA_VISIBLE_DEVICES"]) == (
            job.id,
            "1",
            "",
        )
        assert not {"GARDU_JOIN_TOKEN", "GARDU_HOLD_SECONDS", "XDG_CONFIG_HOME"} & set(env)
    for shared in ("MASTER_ADDR", "MASTER_PORT", "GARDU_CHECKPOINT_DIR"):
        assert first[shared] == second[shared]
    for own in ("CWD", "HOME", "TMPDIR", "GARDU_OUTPUT_DIR"):
        assert first[own] != second[own]
        eventually(lambda own=own: not Path(first[own]).exists(), f"the removal of {own}")


def test_jobs_side_by_side_have_their_own_devices_and_ports(client):
    spec = {"command": "echo $GARDU_DEVICES $MASTER_PORT; sleep 600"}
    jobs = [client.submit(spec) for _ in range(4)]
    seen = [await_log(client, job, r"(\d+) (\d+)")[0] for job in jobs]
    nodes = [client.wait(client.cancel(job.id).id).attempts[0].nodes[0] for job in jobs]
    assert len({(node, device) for node, (device, _) in zip(nodes, seen, strict=True)}) == 4
    assert len({port for _, port in seen}) == 4


def test_stopping_ends_every_process_even_one_that_escaped(client):
    job = client.submit(
        {"command": f"{ESCAPEE}; trap '' TERM; echo pid $$; sleep 600", "grace_period": 1}
    )
    pids = await_log(client, job, r"pid (\d+)", count=2)
    assert client.wait(client.cancel(job.id).id).state == "cancelled"
    assert not any(is_alive(int(pid)) for pid in pids)


def test_what_a_finished_command_left_running_is_ended_too(client):
    job, log = run(client, f"{ESCAPEE} | head -1")
    assert job.state == "succeeded"
    assert not is_alive(int(log.split()[1]))


@pytest.mark.parametrize("rest", ["; echo never", " 2>&1 | tee train.log"])
def test_a_program_under_a_shell_gets_one_sigterm_and_its_time_to_save(client, tmp_path, rest):
    (tmp_path / "save.py").write_text(
        "import signal, time\n"
        "seen = []\n"
        "signal.signal(signal.SIGTERM, lambda *_: seen.append(1))\n"
        "print('up')\n"
        "while not seen: time.sleep(0.01)\n"
        "time.sleep(1)\n"
        "print('saved after', len(seen))\n"
    )
    job = client.submit(
        {"command": f"python save.py{rest}", "code": client.upload_code(tmp_path).id}
    )
    await_log(client, job, "up")
    client.wait(client.cancel(job.id).id)
    assert log_of(client, job) == "up\nsaved after 1\n"


def test_one_nodes_failure_ends_the_whole_gang(client, tmp_path):
    ready = tmp_path / "ready"
    command = f"""
        if [ $NODE_RANK = 0 ]; then echo pid $$; touch {ready}; sleep 600; fi
        {wait_for_file(ready)}; exit 3"""
    job, log = run(client, command, nodes=2)
    assert (job.state, job.exit_code, job.reason.code) == ("failed", 3, "job_failed")
    assert job.attempts[0].nodes[1] in job.reason.message
    assert not is_alive(int(re.search(r"pid (\d+)", log)[1]))


@pytest.mark.parametrize(
    ("command", "exit_code", "words"),
    [(["no-such-program"], 127, "Cannot run 'no-such-program'"), ("kill -SEGV $$", 139, "SIGSEGV")],
)
def test_a_command_that_cannot_run_or_crashes_says_so(client, command, exit_code, words):
    job, log = run(client, command)
    assert (job.state, job.exit_code) == ("failed", exit_code)
    assert words in log + job.reason.message


def test_an_argv_is_never_read_by_a_shell(client):
    assert run(client, ["echo", "$HOME; *"])[1] == "$HOME; *\n"


def test_a_retry_finds_the_checkpoint_of_the_attempt_before(client):
    command = (
        "cd $GARDU_CHECKPOINT_DIR; echo $GARDU_ATTEMPT >> seen; cat seen; [ $GARDU_ATTEMPT = 2 ]"
    )
    job, log = run(client, command, retries=1)
    assert (job.state, job.exit_code, log) == ("succeeded", 0, "1\n[gardu] Attempt 2\n1\n2\n")


def test_max_runtime_stops_a_job(client):
    job, _ = run(client, "sleep 600", max_runtime=1)
    assert (job.state, job.reason.code, job.exit_code) == ("failed", "max_runtime", None)


def test_past_the_log_limit_the_job_goes_on_and_its_last_lines_are_kept(client):
    job, log = run(client, "yes 0123456789 | head -c 50000000; echo; echo the end")
    assert (job.state, log[-8:]) == ("succeeded", "the end\n")
    assert "bytes were left out" in log
    assert 2**21 < len(log) < 2**21 + 2**17


def test_code_goes_up_and_outputs_come_down_byte_for_byte(client, tmp_path):
    code, data = tmp_path / "code", random.Random(1).randbytes(3_000_000)
    code.mkdir()
    for name, content in {"data.bin": data, ".env": b"secret", ".gitignore": b".env\n"}.items():
        (code / name).write_bytes(content)
    stages = []
    code_id = client.upload_code(code, on_progress=lambda *step: stages.append(step)).id
    assert client.upload_code(code).id == code_id
    assert stages[-1] == ("uploading", stages[-1][2], stages[-1][2])
    command = """
        ls -A; O=$GARDU_OUTPUT_DIR; mkdir "$O/a b"; cp data.bin "$O/a b/é#?.bin"
        touch $O/empty; ln -s /etc/passwd $O/leak; exit 1"""
    job, log = run(client, command, code=code_id)
    files = client.download(job.id, tmp_path / "out")
    assert {file.name: file.read_bytes() for file in files} == {"é#?.bin": data, "empty": b""}
    assert log.splitlines()[:2] == [".gitignore", "data.bin"]
    assert "Not collected" in log


def test_outputs_past_the_limit_fail_the_job_and_the_rest_are_kept(client):
    job, _ = run(client, "cd $GARDU_OUTPUT_DIR; truncate -s 9M big; echo > small", retries=3)
    assert (job.state, job.reason.code, len(job.attempts)) == ("failed", "outputs_too_large", 1)
    assert [output.path for output in client.outputs(job.id)] == ["small"]


def test_inputs_that_match_nothing_fail_before_anything_is_billed(client, tmp_path):
    job, _ = run(
        client,
        "true",
        kind="inference",
        nodes=2,
        inputs="*.csv",
        code=client.upload_code(tmp_path).id,
    )
    assert (job.state, job.reason.code, job.cost_idr) == ("failed", "no_inputs", 0)
