"""A gang's nodes start work on each other, with a private network and without one."""

import asyncio
import json
import math
import os
import re
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import asyncssh
import pytest

from gardu.spec.loading import load_spec
from gardu_agent.access.in_job import gang
from gardu_agent.runtimes import agent_python
from tests.support import warm
from tests.support.jobs import await_log, log_of, run, wait_for_file
from tests.support.processes import ROOT, gardu, program
from tests.support.stacks import PRICE_IDR, Embedded

HEAD = {"nodes": 2, "launch": "head"}
on_a_shared_network = pytest.mark.parametrize("fleet", ["process"], indirect=True)


@pytest.fixture(scope="module")
def fleets(tmp_path_factory):
    """One platform for each runtime, started when a test first needs it."""
    made = {}
    with ExitStack() as exits:

        def of(runtime):
            if runtime not in made:
                folder = tmp_path_factory.mktemp(runtime)
                stack = exits.enter_context(Embedded(folder, nodes=0, node_dead_seconds=600))
                for name in "ab":
                    stack.join(name, runtime=runtime)
                made[runtime], stack.runtime = stack, runtime
            return made[runtime]

        yield of
        for stack in made.values():
            stack.assert_sound()


@pytest.fixture(params=["process", "sandbox"])
def fleet(request, fleets):
    if request.param == "sandbox":
        program("bwrap", "bubblewrap")
    return fleets(request.param)


def run_example(client, name, **overrides):
    spec = load_spec(ROOT / "examples" / name / "job.yaml", **overrides)
    code = client.upload_code(ROOT / "examples" / name)
    job = client.wait(client.submit(spec.model_copy(update={"code": code.id})).id)
    assert job.state == "succeeded", (job.reason, log_of(client, job))
    return log_of(client, job)


def test_node_0_reaches_every_host_and_the_job_ends_with_it(fleet):
    command = """
        for host in $(cut -d ' ' -f 1 "$GARDU_HOSTFILE"); do
          ssh -o BatchMode=yes "me@$host" -n echo '"rank $NODE_RANK has $KOTA"'
        done
        cut -d ' ' -f 2 "$GARDU_HOSTFILE"
        head -c 3000000 /dev/urandom >"$TMPDIR/sent"
        ssh node-1 cat <"$TMPDIR/sent" | cmp - "$TMPDIR/sent"
        ssh node-1 'echo saved >result; sleep 999 >/dev/null 2>&1 &'
        ssh node-1 'echo no >&2; exit 9' || echo "status $?"
    """
    client = fleet.customer()
    code = client.upload_code(ROOT / "examples/mpi").id
    job, log = run(client, command, **HEAD, gpus_per_node=2, env={"KOTA": "Solo"}, code=code)
    expected = ["rank 0 has Solo", "rank 1 has Solo", "slots=2", "slots=2", "no", "status 9"]
    assert (job.state, log) == ("succeeded", "".join(f"[node 0] {line}\n" for line in expected))
    assert [Path(output.path).name for output in client.outputs(job.id)] == ["result"]
    [attempt] = job.attempts
    seconds = math.ceil((attempt.ended_at - attempt.started_at).total_seconds())
    assert job.cost_idr == 4 * seconds * PRICE_IDR // 3600


def test_mpirun_spans_the_job(fleet):
    program("mpirun", "openmpi-bin")
    env = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    env |= {"OMPI_MCA_mpi_yield_when_idle": "1"}
    log = run_example(fleet.customer(), "mpi", env=env, requirements=[])
    assert "pi is 3.141592654, from ranks on the nodes 0 0 1 1" in log


@pytest.mark.skipif(not os.environ.get("TEST_RAY"), reason="it installs Ray; run make test-ray")
@pytest.mark.timeout(900)
def test_a_ray_cluster_spans_the_job(fleets):
    log = run_example(fleets("sandbox").customer(), "ray")
    assert "9592 primes, counted on the nodes 0 1" in log


@on_a_shared_network
def test_a_head_fails_the_job_and_hangs_it_although_the_others_only_wait(fleet):
    client = fleet.customer()
    failed = client.submit({"command": "exit 7", **HEAD})
    hung = client.submit({"command": "sleep 999", "hang_timeout": 1, **HEAD})
    assert client.wait(failed.id).exit_code == 7
    assert client.wait(hung.id).reason.code == "hung"


@on_a_shared_network
def test_a_job_on_one_node_has_a_hostfile_and_its_head_an_ssh(fleet):
    client = fleet.customer()
    assert run(client, 'cat "$GARDU_HOSTFILE"')[1] == "localhost slots=1\n"
    assert run(client, "ssh localhost echo here", launch="head")[1] == "here\n"


@on_a_shared_network
def test_any_other_host_is_left_to_openssh(fleet):
    program("ssh", "openssh-client")
    _, log = run(fleet.customer(), "ssh -F /dev/null -G -p 2222 elsewhere", **HEAD)
    assert "hostname elsewhere" in log


def test_a_connection_outlives_the_agent_and_the_next_agent_takes_calls(fleet):
    checkpoints = '"$GARDU_CHECKPOINT_DIR"'
    command = f"""
        ssh node-1 'echo waiting; {wait_for_file(f"{checkpoints}/go")}; echo survived'
        ssh node-1 echo again
    """
    client = fleet.customer()
    job = client.submit({"command": command, **HEAD})
    await_log(client, job, "waiting")
    name = client.job(job.id).attempts[0].nodes[1]
    fleet.services[name].kill()
    fleet.join(name, runtime=fleet.runtime)
    [folder] = fleet.folder.glob(f"shared/**/{job.id}")
    (folder / "go").touch()
    assert client.wait(job.id).state == "succeeded"
    assert re.findall("survived|again", log_of(client, job)) == ["survived", "again"]


@on_a_shared_network
def test_a_stranger_neither_starts_a_server_nor_gets_in(fleet, tmp_path):
    client, gate = fleet.customer(), tmp_path / "go"
    command = f'echo "$NODE_RANK $GARDU_HOSTFILE $TMPDIR"; {wait_for_file(gate)}'
    job = client.submit({"command": command, "nodes": 2})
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


def sbatch(fleet, client, script, *options):
    login = {"GARDU_URL": fleet.url, "GARDU_API_KEY": client.key}
    return gardu("run", script, *options, **login)


STEPS = """#!/bin/bash
#SBATCH -N 2 --ntasks-per-node=2 --gpus-per-node=2 -J steps
#SBATCH --output=%j.out
hosts=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
export GREETING="it's
me"
mkdir -p "$GARDU_CHECKPOINT_DIR/meet"
cd data
echo "$SLURM_JOB_NAME $SLURM_NTASKS ${#hosts[@]} $((SLURM_JOB_ID > 0))"
srun -l bash -c 'echo $NODE_RANK $SLURM_NODEID $SLURM_LOCALID $GREETING $(cat rows)' | sort
echo fed | srun -N1 -n1 -w "${hosts[1]}" --cpu-bind=cores show.sh --n 5 -K
# Four steps that wait for each other must each have a GPU of its own.
for step in 1 2 3 4; do
  srun -n1 --gres=gpu:1 bash -c 'cd "$GARDU_CHECKPOINT_DIR/meet"; touch $NODE_RANK-$GARDU_DEVICES
    until [ $(ls | wc -l) = 4 ]; do sleep 0.1; done' &
done
wait
echo $(ls "$GARDU_CHECKPOINT_DIR/meet")
srun --pty true || srun -N3 true || true
srun sh -c '[ $SLURM_PROCID != 3 ] || exit 6; exec sleep 999'
"""


def test_a_slurm_script_runs_its_steps_and_ends_at_a_failed_task(fleet, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows").write_text("rows")
    (tmp_path / "data/show.sh").write_text('echo $(cat) $NODE_RANK "$@"')
    (tmp_path / "job.sbatch").write_text(STEPS)
    done = sbatch(fleet, fleet.customer(), tmp_path / "job.sbatch")
    assert done.stdout.replace("[node 0] ", "").splitlines() == [
        "steps 4 2 1",
        *(f"{task}: {task // 2} {task // 2} {task % 2} it's me rows" for task in range(4)),
        "[gardu] srun: --cpu-bind is not honoured.",
        "fed 1 --n 5 -K",
        "0-0 0-1 1-0 1-1",
        "[gardu] srun: --pty cannot be honoured; remove it",
        "[gardu] srun: the step needs 3 nodes, and may use 2",
    ], done.stderr
    assert (done.returncode, "line 3: --output: not honoured" in done.stderr) == (6, True)


@on_a_shared_network
def test_a_stop_reaches_the_tasks_on_every_node_and_they_may_save(fleet):
    task = 'trap "sleep 3; echo saved $NODE_RANK; exit" TERM; echo up; sleep 999 & wait'
    client = fleet.customer()
    job = client.submit({"command": f"srun sh -c '{task}'", "grace_period": 120, **HEAD})
    await_log(client, job, "up", count=2)
    assert client.wait(client.cancel(job.id).id).state == "cancelled"
    assert sorted(re.findall(r"saved \d", log_of(client, job))) == ["saved 0", "saved 1"]


@on_a_shared_network
def test_an_array_runs_once_for_each_index(fleet, tmp_path):
    script, client = tmp_path / "array.sbatch", fleet.customer()
    script.write_text("#SBATCH -a 3,5\nsrun printenv SLURM_ARRAY_TASK_ID SLURM_NTASKS\n")
    assert sbatch(fleet, client, script).returncode == 0
    assert sorted(log_of(client, job) for job in client.jobs()) == ["3\n1\n", "5\n1\n"]


@on_a_shared_network
def test_the_slurm_example_trains_on_both_nodes(fleet):
    env = (f"--env={name}={value}" for name, value in warm.TORCH.job_env().items())
    done = sbatch(fleet, fleet.customer(), ROOT / "examples/slurm/train.sbatch", *env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert sorted(re.findall(r"rank (\d) of 2 has the slope 3.000", done.stdout)) == ["0", "1"]


def test_mpirun_does_not_take_a_slurm_script_for_slurm(fleets, tmp_path):
    program("mpirun", "openmpi-bin")
    script, fleet = tmp_path / "mpi.sbatch", fleets("process")
    script.write_text("#SBATCH -N 2\nmpirun --allow-run-as-root printenv NODE_RANK | sort\n")
    assert sbatch(fleet, fleet.customer(), script).stdout == "[node 0] 0\n[node 0] 1\n"
