"""What a job can and cannot do under a runtime that isolates."""

import os
import socket
import zipfile

import psutil
import pytest

from gardu_agent.supervisor.client import SupervisorClient
from gardu_agent.supervisor.process_tree import first_process
from tests.support import live_volume
from tests.support.endpoints import chat, deploy_echo, openai_client
from tests.support.jobs import await_job, await_log, log_of, run, wait_for_file
from tests.support.processes import eventually, free_port, is_alive
from tests.support.stacks import Embedded

PRY = """
import os, signal, sys
paths, pids = sys.argv[1].split(), sys.argv[2].split()
print("read", [path for path in paths if os.path.lexists(path)])
def can_signal(pid):
    try:
        os.kill(pid, signal.SIGKILL)
        return True
    except OSError:
        return False
print("signalled", [pid for pid in pids if can_signal(int(pid))])
print("processes", sum(name.isdigit() for name in os.listdir("/proc")))
status = dict(line.split(":") for line in open("/proc/self/status"))
print("powers", os.getuid() == 0, int(status["CapEff"], 16), int(status["NoNewPrivs"]))
system = "/", "/dev", "/usr", sys.prefix + "/lib"
print("writable", [path for path in system if os.access(path, os.W_OK)])
print("variables", [name for name, value in os.environ.items() if value.startswith("join_")])
"""


def processes_of(job):
    def is_its(process):
        return (process.info["environ"] or {}).get("GARDU_JOB_ID") == job.id

    return [process.pid for process in psutil.process_iter(["environ"]) if is_its(process)]


def supervisor_of(stack, client, job):
    [control] = stack.folder.glob(f"*/attempts/{client.job(job.id).attempts[0].id}/control")
    return psutil.Process(SupervisorClient(control).status().pid)


def test_a_job_cannot_read_the_credential_or_anothers_files_or_signal_its_processes(stack):
    victim, thief, gate = stack.customer(), stack.customer(), stack.exposed / "done"
    leave = "echo x | tee mine /tmp/mine /dev/shm/mine ~/mine $GARDU_CHECKPOINT_DIR/mine"
    job = victim.submit({"command": f"{leave}; echo up; {wait_for_file(gate)}"})
    await_log(victim, job, "up")
    [node] = victim.job(job.id).attempts[0].nodes
    on_the_host = [stack.folder / node / "credential", stack.data_dir / "credentials.json"]
    on_the_host += stack.folder.rglob("mine")
    # Only on a scratch disk, which root makes, is its /tmp among them.
    assert len([path for path in on_the_host if path.exists()]) == (5 if os.geteuid() else 6)
    paths = [*on_the_host, "/tmp/mine", "/dev/shm/mine", "/etc/shadow", "/run/docker.sock"]
    paths.append(os.environ.get("DOCKER_HOST", "/var/run/docker.sock").removeprefix("unix://"))
    pids = [*processes_of(job), stack.services[node].process.pid]
    assert len(pids) >= 2

    arguments = " ".join(map(str, paths)), " ".join(map(str, pids))
    pried, log = run(thief, ["python", "-c", PRY, *arguments])
    assert pried.attempts[0].nodes == [node]
    assert log.splitlines() == [
        *("read []", "signalled []", "processes 3"),
        *("powers False 0 1", "writable []", "variables []"),
    ]
    gate.touch()
    assert victim.wait(job.id).state == "succeeded"


def test_a_jobs_variables_reach_it_as_typed_and_nothing_that_starts_it(stack):
    env = {"ODD": "a'b\"$(id)\n`c` ", "LD_PRELOAD": "/absent.so", "DOCKER_HOST": "unix:///absent"}
    job, log = run(stack.customer(), ["printenv", "ODD"], env=env)
    assert job.state == "succeeded"
    complaint, _, printed = log.partition("\n")
    assert ("/absent.so" in complaint, printed) == (True, env["ODD"] + "\n")


@pytest.mark.runtime("sandbox")
def test_a_block_fails_at_its_line_and_a_list_gets_gardus_variables(stack):
    client = stack.customer()
    job, log = run(client, "yes | head -1\nsh -c 'exit 3' | cat\necho done")
    assert (job.exit_code, log) == (3, "y\n")
    assert "It failed at line 2: sh -c 'exit 3' | cat" in job.reason.message
    command = ["sh", "-c", 'echo "$0" "$OUT" "${PATH##*/bin}"', "$GARDU_OUTPUT_DIR/a 'b'"]
    _, log = run(client, command, env={"OUT": "~/c", "PATH": "$PATH:/x"})
    assert log == "/gardu/output/a 'b' /gardu/home/c :/x\n"
    job, _ = run(client, "sudo apt-get install git")
    assert (job.reason.code, job.gpu_seconds) == ("bad_input", 0)


def test_the_log_keeps_output_and_errors_in_order(stack):
    _, log = run(stack.customer(), "for n in $(seq 200); do echo $n; echo $n >&2; done")
    assert log.split() == [str(n) for n in range(1, 201) for _ in range(2)]


@pytest.mark.runtime("sandbox")
def test_a_gang_trains_on_its_inputs_and_delivers_only_its_own_files(stack, tmp_path):
    client = stack.customer()
    for name in "12":
        (tmp_path / f"{name}.txt").write_text(name)
    (tmp_path / "sum.py").write_text(
        "import os, torch, torch.distributed as dist; from gardu.train import report_progress\n"
        "dist.init_process_group('gloo')\n"
        "[path] = open(os.environ['GARDU_INPUTS_FILE']).read().split()\n"
        "total = torch.tensor([int(open(path).read())]); dist.all_reduce(total)\n"
        "open('sum', 'w').write(str(total.item())); report_progress(7)\n"
        "dist.destroy_process_group()"
    )
    links = f"$PWD/sum {stack.folder}/a/credential /gardu/control/log /gardu/env"
    command = f"torchrun sum.py && ln -s {links} $GARDU_OUTPUT_DIR"
    job, log = run(client, command, nodes=2, inputs="*.txt", code=client.upload_code(tmp_path).id)
    assert (job.state, job.progress) == ("succeeded", {"step": 7}), log
    files = client.download(job.id, tmp_path / "out")
    assert [(file.name, file.read_text()) for file in files] == [("sum", "3")]


def test_a_job_writes_only_to_the_volumes_that_it_may(stack, tmp_path):
    client = stack.customer()
    (tmp_path / "file").write_text("first\n")
    for name in "fixed", "open", "unnamed":
        client.volumes.create(name)
        client.volumes.upload(tmp_path / "file", name, "in/")
    command = """
        ls $GARDU_VOLUME_OPEN/..
        for volume in $GARDU_VOLUME_FIXED $GARDU_VOLUME_OPEN; do
          echo second | tee -a $volume/in/file $volume/in/new >/dev/null 2>&1 || true
          cat $volume/in/*
        done
    """
    job, log = run(client, command, volumes=["fixed:ro", "open"])
    printed = [line for line in log.splitlines() if not line.startswith("[gardu]")]
    assert (job.state, printed) == (
        "succeeded",
        ["fixed", "open", "first", "first", "second", "second"],
    )
    assert [volume.size_bytes for volume in client.volumes] == [6, 20, 6]


@pytest.mark.runtime("sandbox")
def test_a_volume_on_the_mount_is_one_folder_for_both_nodes_until_it_is_deleted(stack, tmp_path):
    client = stack.customer()
    folders = stack.folder / "shared/volumes" / client.org_id

    def is_the_jobs_own_folder(volume):
        assert (folders / volume.id / "files/whole").read_text() == "half"

    live_volume.check(client, tmp_path, live_volume.AS_TWO_NODES, meanwhile=is_the_jobs_own_folder)
    folder = folders / client.volumes.delete("data").id
    eventually(lambda: not folder.exists(), "the folder's removal")


def test_a_stop_gives_the_grace_period_to_what_outlives_the_shell_and_then_kills(stack):
    client = stack.customer()
    saver = "trap 'sleep 2.5; echo saved' TERM; echo up; while :; do sleep 0.1; done 2>/dev/null"
    job = client.submit({"command": f'setsid sh -c "{saver}" | cat; true', "grace_period": 12})
    await_log(client, job, "up")
    pids = processes_of(job)
    client.cancel(job.id)
    assert client.wait(job.id).state == "cancelled"
    assert log_of(client, job).split() == ["up", "saved"]
    assert pids
    assert not any(map(is_alive, pids))


@pytest.mark.parametrize(
    ("command", "exit_code", "words"),
    [
        ("sleep 600 & exit 7", 7, "exited with code 7"),
        pytest.param(["absent"], 127, "not found", marks=pytest.mark.runtime("sandbox")),
        pytest.param(
            "kill -SEGV $$", 139, "SIGSEGV", marks=pytest.mark.runtime("sandbox", "docker")
        ),
    ],
)
def test_a_failure_keeps_its_cause(stack, command, exit_code, words):
    job, _ = run(stack.customer(), command)
    assert (job.exit_code, job.reason.code) == (exit_code, "job_failed")
    assert words in job.reason.message


@pytest.mark.runtime("sandbox", "docker")
def test_a_hung_job_shows_its_stack(stack):
    script = "import time; from gardu.train._progress import report_progress as r\n"
    script += "def stuck_here(): r(1); time.sleep(600)\nstuck_here()"
    job, log = run(stack.customer(), ["python", "-c", script], hang_timeout=1)
    assert (job.reason.code, "stuck_here" in log) == ("hung", True)


def test_a_job_goes_on_through_its_agents_death_and_ends_with_its_supervisor(stack):
    client = stack.customer()
    job = client.submit({"command": "echo up; sleep 600"})
    await_log(client, job, "up")
    agent, pids = stack.services[client.job(job.id).attempts[0].nodes[0]], processes_of(job)
    supervisor = supervisor_of(stack, client, job)
    agent.kill()
    agent.start()
    agent.until(lambda: "adopted an attempt" in agent.log_file.read_text(), "the agent")
    assert all(map(is_alive, pids))
    supervisor.kill()
    assert client.wait(job.id).reason.code == "node_lost"
    eventually(lambda: not any(map(is_alive, pids)))


@pytest.mark.runtime("sandbox")
def test_a_secret_reaches_only_the_job_that_names_it_and_is_masked(stack):
    client, key = stack.customer(), "-----BEGIN KEY-----\nc2VjcmV0LWtleQ\n-----END KEY-----"
    client.set_secret("TOKEN", "hf_abcdef123456")
    client.set_secret("KEY", key)
    show = 'printf "[hf_abc"; sleep 0.3; echo "def123456] ${#TOKEN}"; echo "$KEY"; false'
    job, log = run(client, show.replace("hf_abc", "${TOKEN%def*}"), secrets=["TOKEN", "KEY"])
    assert log.splitlines() == ["[***] 15", "***", "***", "***"]
    assert "c2VjcmV0" not in job.model_dump_json()
    assert run(client, 'echo "[$TOKEN]"', secrets=["KEY"])[1] == "[]\n"
    eventually(lambda: not list(stack.folder.glob("[ab]/attempts/*")))
    for file in filter(os.path.isfile, stack.folder.rglob("*")):
        if file.parent.name != "spare-disks":  # Huge, and no job has had them yet.
            assert b"hf_abcdef123456" not in file.read_bytes(), file


@pytest.mark.runtime("sandbox", "docker")
def test_an_idle_job_is_stopped_and_a_busy_one_is_told_of_its_spare_slot(stack):
    client = stack.customer()
    idle, _ = run(client, "sleep 600", idle_timeout=2)
    assert (idle.state, idle.reason.code) == ("failed", "idle")
    busy = client.submit({"command": "while :; do :; done", "gpus_per_node": 2, "idle_timeout": 3})
    await_job(client, busy, lambda: client.job(busy.id).advice, "advice")
    client.cancel(busy.id)
    busy = client.wait(busy.id)
    [advice] = busy.advice
    assert (busy.state, advice.code, busy.energy_kwh) == ("cancelled", "gpus_idle", None)
    assert 0 < advice.wasted_idr < busy.cost_idr
    assert max(s.utilisation_percent for s in client.telemetry(busy.id) if s.device == 0) > 5


BACKEND = """
import os, shutil
def build_wheel(folder, *_, **__):
    seen = os.path.exists({credential!r}), os.environ["CUDA_VISIBLE_DEVICES"], os.getenv("TOKEN")
    assert seen == (False, "", None), seen
    return os.path.basename(shutil.copy("salam-1-py3-none-any.whl", folder))
"""


def source_package(folder, backend):
    """One whose own code runs while it is installed, and that needs the job's own numpy."""
    folder.mkdir()
    (folder / "backend.py").write_text(backend)
    (folder / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    )
    files = {
        "METADATA": "Metadata-Version: 2.1\nName: salam\nVersion: 1\nRequires-Dist: numpy\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": "[console_scripts]\nsalam = salam:main\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(folder / "salam-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("salam.py", "def main(): import numpy; print('halo')")
        for name, text in files.items():
            wheel.writestr(f"salam-1.dist-info/{name}", text)


@pytest.mark.runtime("sandbox", "docker")
def test_requirements_are_installed_off_the_meter_and_cached_for_one_organisation(stack, tmp_path):
    source_package(tmp_path / "salam", BACKEND.format(credential=f"{stack.folder}/a/credential"))
    spec = {"requirements": ["./salam"], "env": {"PIP_NO_INDEX": "1"}, "secrets": ["TOKEN"]}
    command = "salam; touch $(dirname $(which salam))/x 2>/dev/null || echo read-only"
    first, second, logs = stack.customer(), stack.customer(), []
    for client in (first, first, second):
        client.set_secret("TOKEN", "hf_abcdef123456")
        job, log = run(client, command, code=client.upload_code(tmp_path).id, **spec)
        assert job.state == "succeeded", job.reason
        logs.append(log.split()[-3:])
    assert logs == [[how, "halo", "read-only"] for how in ("installed.", "cached.", "installed.")]
    [script] = stack.folder.glob(f"a/packages/{second.org_id}/*/bin/salam")
    assert script.stat().st_mtime < job.attempts[0].started_at.timestamp()


@pytest.mark.runtime("sandbox")
def test_requirements_that_fail_cost_nothing_and_say_why(stack):
    job, _ = run(stack.customer(), "true", requirements=["absent==9"], env={"PIP_NO_INDEX": "1"})
    assert (job.reason.code, job.gpu_seconds) == ("requirements_failed", 0)
    assert "No matching distribution found for absent==9" in job.reason.message


@pytest.mark.runtime("docker")
def test_an_install_is_ended_at_its_time_limit(stack, tmp_path):
    (tmp_path / "code").mkdir()
    source_package(tmp_path / "code/salam", "import time; time.sleep(600)")
    with Embedded(tmp_path, nodes=0, install_timeout_seconds=4) as hasty:
        hasty.join("a", runtime=next(stack.admin.nodes()).runtime, env=stack.agent_env)
        client = hasty.customer()
        spec = {"requirements": ["./salam"], "code": client.upload_code(tmp_path / "code").id}
        job, _ = run(client, "true", **spec, env={"PIP_NO_INDEX": "1"})
        assert (job.reason.code, job.cost_idr) == ("requirements_failed", 0)
        assert "took more than 4s" in job.reason.message
        assert not first_process(f"gardu-a-{job.attempts[0].id}-chore")


@pytest.mark.runtime("sandbox")
def test_outputs_that_cannot_be_read_fail_only_their_job(stack):
    chain = "import os; [os.symlink(str(n + 1), str(n)) for n in range(1500)]"
    job, _ = run(stack.customer(), f"cd; python -c '{chain}'; ln -s ~/0 $GARDU_OUTPUT_DIR")
    assert job.refunded_idr == 0
    assert run(stack.customer(), "true", nodes=2, gpus_per_node=2)[0].state == "succeeded"


@pytest.mark.runtime("sandbox", "docker")
def test_replicas_on_one_port_answer_the_gateway_and_nothing_else(stack):
    client, port = stack.customer(), free_port()
    command = "yes | head -1\npython engine.py 2>&1 | tee engine.log"
    replicas = deploy_echo(client, min_replicas=2, port=port, command=command).replicas
    api = openai_client(stack.url, client.key)
    assert {chat(api).id for _ in range(2)} == {replica.job_id for replica in replicas}
    with pytest.raises(
        ConnectionRefusedError
    ):  # From the node, and so from any job on its network.
        socket.create_connection(("127.0.0.1", port))
    client.endpoints.delete("echo")
    assert {client.wait(replica.job_id).state for replica in replicas} == {"cancelled"}
