"""A gang's nodes start work on each other, with a private network and without one."""

import asyncio
import json
import math
import re
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import asyncssh
import pytest

from gardu.spec.loading import load_spec
from gardu_agent.access.in_job import gang
from gardu_agent.runtimes import agent_python
from tests.support.jobs import await_log, log_of, run, wait_for_file
from tests.support.processes import ROOT, gardu, program
from tests.support.stacks import PRICE_IDR, Embedded

RUNTIMES = "process", "sandbox"
HEAD = {"nodes": 2, "launch": "head"}
# For Open MPI on the machine's own network.
ON_LOOPBACK = {"OMPI_MCA_btl_tcp_if_include": "lo", "OMPI_MCA_oob_tcp_if_include": "lo"}
in_each_runtime = pytest.mark.parametrize("runtime", RUNTIMES)


def join(stack, runtime, name):
    token = stack.admin.create_join_token(region=runtime).token
    stack.join(name, runtime=runtime, token=token)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """A region of two nodes for each runtime. Only the sandbox's jobs have private networks."""
    program("bwrap", "bubblewrap")
    with Embedded(tmp_path_factory.mktemp("gangs"), nodes=0, node_dead_seconds=600) as made:
        made.forks_agents = True
        for runtime in RUNTIMES:
            for number in range(2):
                join(made, runtime, f"{runtime}-{number}")
        yield made
        made.assert_sound()


def run_example(client, name, **overrides):
    spec = load_spec(ROOT / "examples" / name / "job.yaml", requirements=[], **overrides)
    code = client.upload_code(ROOT / "examples" / name)
    job = client.wait(client.submit(spec.model_copy(update={"code": code.id})).id)
    assert job.state == "succeeded", f"{job.reason}\n{log_of(client, job)}"
    return log_of(client, job)


@in_each_runtime
def test_node_0_reaches_every_host_also_past_an_agents_restart_and_ends_the_job(stack, runtime):
    command = f"""
        for host in $(cut -d ' ' -f 1 "$GARDU_HOSTFILE"); do
          ssh -o BatchMode=yes "me@$host" -n echo '"rank $NODE_RANK has $KOTA"'
        done
        cut -d ' ' -f 2 "$GARDU_HOSTFILE"
        ssh -F /dev/null -G -o Port=2222 node-1 2>/dev/null | grep '^port'  # Left to OpenSSH.
        head -c 3000000 /dev/urandom >"$TMPDIR/sent"
        ssh node-1 'echo waiting >&2; {wait_for_file("$GARDU_CHECKPOINT_DIR/go")}; cat' \\
          <"$TMPDIR/sent" | cmp - "$TMPDIR/sent"
        scp -q "$GARDU_HOSTFILE" me@node-1:by-scp
        rsync pi.py node-1:by-rsync
        ssh node-1 'cat by-scp by-rsync; rm by-*' | cmp - <(cat "$GARDU_HOSTFILE" pi.py)
        ssh node-1 'echo saved >result; sleep 999 >/dev/null 2>&1 & exit 9' || echo "status $?"
    """
    program("ssh", "openssh-client")
    program("rsync", "rsync")
    client = stack.customer()
    spec = {"command": command, "gpus_per_node": 2, "env": {"KOTA": "Solo"}, "region": runtime}
    job = client.submit(spec | HEAD | {"code": client.upload_code(ROOT / "examples/mpi").id})
    await_log(client, job, "waiting")
    name = client.job(job.id).attempts[0].nodes[1]
    stack.services[name].kill()
    join(stack, runtime, name)
    [checkpoints] = stack.folder.glob(f"shared/**/{job.id}")
    (checkpoints / "go").touch()

    job = client.wait(job.id)
    assert re.findall(r"\[node 0\] (.*)", log_of(client, job)) == [
        *("rank 0 has Solo", "rank 1 has Solo", "slots=2", "slots=2"),
        *("port 2222", "waiting", "status 9"),
    ]
    assert job.state == "succeeded"
    assert [Path(output.path).name for output in client.outputs(job.id)] == ["result"]
    [attempt] = job.attempts
    seconds = math.ceil((attempt.ended_at - attempt.started_at).total_seconds())
    assert job.cost_idr == 4 * seconds * PRICE_IDR // 3600


@in_each_runtime
def test_mpirun_spans_the_job(stack, runtime):
    program("mpirun", "openmpi-bin")
    env = {"OMPI_MCA_mpi_yield_when_idle": "1"} | (ON_LOOPBACK if runtime == "process" else {})
    log = run_example(stack.customer(), "mpi", env=env, region=runtime)
    assert "pi is 3.141592654, from ranks on the nodes 0 0 1 1" in log


@pytest.mark.timeout(600)
def test_a_ray_cluster_spans_the_job(stack):
    client = stack.customer()
    client.set_outbound(False)
    patient = {  # A loaded machine must not look broken to Ray.
        "RAY_memory_monitor_refresh_ms": "0",
        "RAY_health_check_failure_threshold": "100",
        "RAY_raylet_start_wait_time_s": "300",
        "RAY_agent_register_timeout_ms": "300000",
        "RAY_worker_register_timeout_seconds": "300",
    }
    log = run_example(client, "ray", region="sandbox", env=patient)
    assert "9592 primes, counted on the nodes 0 1" in log


def test_a_quiet_head_hangs_the_job_although_the_others_only_wait(stack):
    job, _ = run(stack.customer(), "srun sleep 999", hang_timeout=1, region="process", **HEAD)
    assert job.reason.code == "hung"


def test_on_a_shared_network_a_stranger_neither_starts_a_server_nor_gets_in(stack, tmp_path):
    client, gate = stack.customer(), tmp_path / "go"
    command = f'echo "$NODE_RANK $GARDU_HOSTFILE $TMPDIR"; {wait_for_file(gate)}'
    job = client.submit({"command": command, "nodes": 2, "region": "process"})
    [(hostfile, tmp)] = await_log(client, job, r"\] 1 (\S+) (\S+)")
    nodes = gang.Gang.read(Path(hostfile).parent)
    _, address, port = nodes.members[1]
    assert address == "127.0.0.1"

    with socket.create_connection((address, port)) as stranger:
        stranger.sendall(gang.knock("another job's key", 1))
        assert stranger.recv(1) == b""
    assert not Path(tmp, gang.SOCKET_NAME).exists()

    async def enter(key):
        knocked = socket.create_connection((address, port))
        knocked.sendall(gang.knock(nodes.key, 1))  # Which anybody on the way could have read.
        keys = key and [asyncssh.import_private_key(gang.user_key(key))]
        options = {"config": None, "known_hosts": None, "agent_path": None, "client_keys": keys}
        async with asyncssh.connect(sock=knocked, username="gardu", **options) as connection:
            return (await connection.run("echo $NODE_RANK")).stdout

    for key in None, "another job's key":
        with pytest.raises(asyncssh.PermissionDenied):
            asyncio.run(enter(key))
    assert asyncio.run(enter(nodes.key)) == "1\n"
    gate.touch()
    assert client.wait(job.id).state == "succeeded"


def test_a_squatter_on_the_port_is_found_out_before_it_is_sent_anything(tmp_path):
    users = []

    class Squatter(asyncssh.SSHServer):
        def begin_auth(self, username):
            users.append(username)
            return False

    async def call(listener):
        argv = [*agent_python.argv("gardu_agent.access.in_job.ssh"), tmp_path, "node-1", "true"]
        caller = await asyncio.create_subprocess_exec(*argv, stderr=subprocess.PIPE)
        connection, _ = await asyncio.to_thread(listener.accept)
        heard = await asyncio.to_thread(connection.recv, gang.KNOCK_BYTES, socket.MSG_WAITALL)
        keys = [asyncssh.generate_private_key("ssh-ed25519")]
        with suppress(asyncssh.Error, OSError):
            await asyncssh.run_server(connection, server_factory=Squatter, server_host_keys=keys)
        return heard, (await caller.communicate())[1], caller.returncode

    with socket.create_server(("127.0.0.1", 0)) as listener:
        members = [gang.Member(f"node-{rank}", *listener.getsockname()) for rank in (0, 1)]
        (tmp_path / gang.FILE_NAME).write_text(json.dumps(gang.Gang("k" * 64, 0, members, {})))
        heard, said, code = asyncio.run(call(listener))
    assert (users, code, b"is not this job" in said) == ([], 255, True)
    assert heard not in gang.user_key("k" * 64) + gang.host_key("k" * 64, 1)


def sbatch(stack, client, script, *options, runtime="process"):
    login = {"GARDU_URL": stack.url, "GARDU_API_KEY": client.key}
    return gardu("run", script, f"--region={runtime}", *options, **login)


STEPS = """#!/bin/bash
#SBATCH -N 2 --ntasks-per-node=2 --gpus-per-node=2 -J steps
#SBATCH --output=%j.out
hosts=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
export GREETING="it's
me"
mkdir -p "$GARDU_CHECKPOINT_DIR/meet"
cd data
echo "$SLURM_JOB_NAME $SLURM_NTASKS $SLURM_TASKS_PER_NODE ${#hosts[@]} $((SLURM_JOB_ID > 0))"
srun -l bash -c 'echo $NODE_RANK $SLURM_NODEID $SLURM_LOCALID $GREETING $(cat rows)' | sort
echo fed | srun -N1 -n1 -w "${hosts[1]}" --cpu-bind=cores show.sh --n 5 -K
# Four steps that wait for each other must each have a GPU of its own.
for step in 1 2 3 4; do
  srun -n1 --gres=gpu:1 bash -c 'cd "$GARDU_CHECKPOINT_DIR/meet"; touch $NODE_RANK-$GARDU_DEVICES
    until [ $(ls | wc -l) = 4 ]; do sleep 0.1; done' &
done
wait
echo $(ls "$GARDU_CHECKPOINT_DIR/meet")
srun -N3 true || true
srun sh -c '[ $SLURM_PROCID != 3 ] || exit 6; exec sleep 999'
"""


@in_each_runtime
def test_a_slurm_script_runs_its_steps_and_ends_at_a_failed_task(stack, runtime, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows").write_text("rows")
    (tmp_path / "data/show.sh").write_text(
        'echo $(cat) $NODE_RANK "$@"; [ . -ef "$GARDU_WORK_DIR/data" ]'
    )
    (tmp_path / "job.sbatch").write_text(STEPS)
    done = sbatch(stack, stack.customer(), tmp_path / "job.sbatch", runtime=runtime)
    assert done.stdout.replace("[node 0] ", "").splitlines() == [
        "steps 4 2(x2) 2 1",
        *(f"{task}: {task // 2} {task // 2} {task % 2} it's me rows" for task in range(4)),
        "[gardu] srun: --cpu-bind is not honoured.",
        "fed 1 --n 5 -K",
        "0-0 0-1 1-0 1-1",
        "[gardu] srun: the step needs 3 nodes, and may use 2",
    ], done.stderr
    assert (done.returncode, "line 3: --output: not honoured" in done.stderr) == (6, True)


def test_exclusive_steps_take_turns_and_what_a_task_leaves_running_holds_no_step(stack, tmp_path):
    script = tmp_path / "farm.sbatch"
    script.write_text("""#SBATCH -N 2 -c 1 --gres=gpu:1
        for step in 1 2 3; do
          srun -n1 -w node-0 --exclusive sh -c 'mkdir turn && sleep 1 && rmdir turn' &
        done
        wait
        srun -K0 sh -c 'echo $SLURM_GTIDS $SLURM_STEP_GPUS; sleep 999 & exit $((4 + NODE_RANK))'
    """)
    done = sbatch(stack, stack.customer(), script)
    said = sorted(done.stdout.replace("[node 0] ", "").splitlines())
    assert (done.returncode, said) == (5, ["0 0", "1 0"]), done.stderr


def test_a_stop_reaches_the_tasks_on_every_node_and_they_may_save(stack):
    task = '(trap "sleep 7; echo saved $NODE_RANK; exit" TERM; echo up; sleep 999 & wait); true'
    client, spec = stack.customer(), {"grace_period": 120, "region": "sandbox"}
    job = client.submit({"command": f"srun sh -c '{task}'"} | spec | HEAD)
    await_log(client, job, "up", count=2)
    assert client.wait(client.cancel(job.id).id).state == "cancelled"
    assert sorted(re.findall(r"saved \d", log_of(client, job))) == ["saved 0", "saved 1"]


def test_an_array_runs_once_for_each_index_under_one_id(stack, tmp_path):
    script, client = tmp_path / "array.sbatch", stack.customer()
    script.write_text(
        "#SBATCH -a 3,5 -G 1\n"
        'echo $SLURM_ARRAY_TASK_ID $SLURM_ARRAY_JOB_ID $SLURM_JOB_ID $(cat "$GARDU_HOSTFILE")\n'
    )
    assert sbatch(stack, client, script).returncode == 0
    first, second = sorted(log_of(client, job).split() for job in client.jobs())
    assert (first[0], second[0], first[3:]) == ("3", "5", ["localhost", "slots=1"])
    assert (first[1] == second[1], first[2] == second[2]) == (True, False)


def test_with_no_gpu_slots_are_processors_and_mpirun_starts_a_rank_for_each_task(stack, tmp_path):
    program("mpirun", "openmpi-bin")
    script, client = tmp_path / "mpi.sbatch", stack.customer()
    script.write_text(
        "#SBATCH -N 2 -n 3 --mem=512\n"
        'echo $(cat "$GARDU_HOSTFILE") $OMP_NUM_THREADS $(mpirun printenv NODE_RANK | sort)\n'
    )
    done = sbatch(stack, client, script, runtime="sandbox")
    assert done.stdout == "[node 0] node-0 slots=2 node-1 slots=2 1 0 0 1\n", done.stderr
    assert [job.gpus_per_node for job in client.jobs()] == [0]
