"""Real jobs under their processor, memory and process limits."""

import asyncio
import os
import subprocess
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from gardu_agent import runtimes
from gardu_agent.command import RuntimeCommand
from gardu_agent.limits import cgroup, resources, sandbox_cgroups
from gardu_agent.runtimes.base import probe_spec
from gardu_agent.runtimes.limits_probe import enable_limits
from gardu_agent.supervisor.client import Options, SupervisorClient
from gardu_agent.supervisor.process_tree import first_process
from tests.agent.runtimes.test_isolation import supervisor_of
from tests.support.jobs import await_log, log_of, run, wait_for_file
from tests.support.processes import eventually

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 and not os.environ.get("CI"), reason="cgroups need root"
)

HOG = "python -S -c 'b\"x\" * 2**28'"
# Where Ray and the JVM look, on version 2 and on version 1.
SHOW = """
cd /sys/fs/cgroup
cat memory.max 2>/dev/null || cat memory/memory.limit_in_bytes
cut -d' ' -f1 cpu.max 2>/dev/null || cat cpu/cpu.cfs_quota_us
cat pids.max 2>/dev/null || cat pids/pids.max
df -B1 --output=size /dev/shm | tail -n 1
echo $OMP_NUM_THREADS $PYTHON_CPU_COUNT
find . -name 'gardu*' | wc -l
grep -E '^0:|memory' /proc/self/cgroup | cut -d: -f3 | sort -u
"""


@pytest.fixture(scope="module", autouse=True)
def small(stack):
    """The only node that takes jobs. Its process limits are low enough to reach."""
    runtime = "sandbox" if stack.kind == "sandbox" else "container"
    options = {"env": stack.agent_env, "expose": stack.exposed, "cpus": 1, "memory": "3GiB"}
    agent = stack.join("small", slots=32, runtime=runtime, **options)
    for name in "ab":
        stack.admin.cordon(name)
    yield agent
    stack.admin.remove_node("small")
    for name in "ab":
        stack.admin.resume(name)


def cgroups_of(client, job):
    """Once it has printed `up`."""
    await_log(client, job, "up")
    pid = first_process(f"gardu-small-{client.job(job.id).attempts[0].id}")
    folders = cgroup.folders_of(pid)
    return [Path(folders[controller]) for controller in cgroup.CONTROLLERS]


def test_a_job_sees_its_own_limits_and_no_other_jobs_and_leaves_no_cgroup(stack):
    client, gate = stack.customer(), stack.exposed / "shown"
    command = f"{SHOW}echo up; {wait_for_file(gate)}"
    by_share = client.submit({"command": command, "gpus_per_node": 8})
    folders = cgroups_of(client, by_share)
    asking = client.submit({"command": command, "cpus": 0.5, "memory": "96MiB"})
    folders += cgroups_of(client, asking)
    gate.touch()
    processes = resources.of_node(resources.of_this_process(), 1, 3072).processes
    for job, memory_mib, quota_us, slots in (by_share, 768, 100_000, 8), (asking, 96, 50_000, 1):
        assert client.wait(job.id).state == "succeeded"
        limits = [memory_mib * 2**20, quota_us, processes * slots // 32, memory_mib * 2**20]
        assert log_of(client, job).split() == [*map(str, limits), "1", "1", "0", "/", "up"]
    eventually(lambda: not any(map(Path.exists, folders)))


@pytest.mark.runtime("sandbox")
def test_the_jvm_finds_every_hierarchy_that_it_needs(stack):
    _, log = run(stack.customer(), "ls /sys/fs/cgroup")
    assert "memory.max" in log or log.split() == ["cpu", "cpuacct", "cpuset", "memory", "pids"]


@pytest.mark.runtime("sandbox")
def test_a_busy_job_is_held_to_its_processors(stack):
    throttled = "grep -qs 'nr_throttled [1-9]' /sys/fs/cgroup/cpu.stat /sys/fs/cgroup/cpu/cpu.stat"
    job, _ = run(stack.customer(), f"until {throttled}; do :; done", cpus=0.1, max_runtime=120)
    assert job.state == "succeeded"


@pytest.mark.runtime("sandbox", "docker")
def test_a_job_whose_worker_passes_its_memory_is_stopped_and_its_neighbour_not_blamed(stack):
    client, gate = stack.customer(), stack.exposed / "hogged"
    neighbour = client.submit({"command": f"echo up; {wait_for_file(gate)}; kill -KILL $$"})
    await_log(client, neighbour, "up")
    job, log = run(stack.customer(), f"{HOG} & sleep 600", memory="96MiB")
    assert (job.reason.code, job.exit_code, job.refunded_idr) == ("out_of_memory", 137, 0)
    assert "limit of 96 MiB" in job.reason.message
    assert "passed its memory limit" in log
    gate.touch()
    assert client.wait(neighbour.id).reason.code == "job_failed"


@pytest.mark.parametrize("command", [f"{HOG} || true", "cat /dev/zero >/dev/shm/full"])
def test_a_job_cannot_hide_that_it_passed_its_memory(stack, command):
    job, _ = run(stack.customer(), command, memory="96MiB")
    assert (job.reason.code, "limit of 96 MiB" in job.reason.message) == ("out_of_memory", True)


@pytest.mark.runtime("sandbox", "docker")
def test_a_job_that_reaches_its_process_limit_is_told_the_limit(stack):
    script = "import _thread, time\nfor _ in range(2000): _thread.start_new(time.sleep, (600,))"
    job, _ = run(stack.customer(), ["python", "-S", "-c", script])
    limit = resources.of_node(resources.of_this_process(), 1, 3072).processes // 32
    assert (job.reason.code, job.refunded_idr) == ("process_limit", 0)
    assert f"limit of {limit} processes" in job.reason.message


@pytest.mark.runtime("sandbox")
def test_an_install_has_the_jobs_limits(stack, tmp_path):
    (tmp_path / "hog").mkdir()
    (tmp_path / "hog/backend.py").write_text("b'x' * 2**29")
    build = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    (tmp_path / "hog/pyproject.toml").write_text(build)
    client = stack.customer()
    spec = {"requirements": ["./hog"], "code": client.upload_code(tmp_path).id, "memory": "256MiB"}
    job, _ = run(client, "true", env={"PIP_NO_INDEX": "1"}, **spec)
    assert (job.reason.code, job.cost_idr) == ("out_of_memory", 0)
    assert "limit of 256 MiB" in job.reason.message


@pytest.mark.runtime("sandbox")
def test_limits_hold_and_cgroups_go_when_the_agent_is_killed(stack, small):
    client, gate = stack.customer(), stack.exposed / "orphaned"
    command = f"echo up; {wait_for_file(gate)}; {HOG} & sleep 600"
    hog = client.submit({"command": command, "memory": "96MiB"})
    of_hog = cgroups_of(client, hog)
    lost = client.submit({"command": "echo up; sleep 600"})
    of_lost = cgroups_of(client, lost)
    its_supervisor = supervisor_of(stack, client, lost)
    # Any agent on this machine would remove them once they were empty.
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as occupant:
        for folder in of_lost:
            (folder / "cgroup.procs").write_text(str(occupant.pid))
        small.kill()
        its_supervisor.kill()
        gate.touch()
        eventually(lambda: not any(map(Path.exists, of_hog)))
    small.start()
    assert client.wait(hog.id).reason.code == "out_of_memory"
    assert client.wait(lost.id).reason.code == "node_lost"
    eventually(lambda: not any(map(Path.exists, of_lost)))


@pytest.mark.runtime("sandbox")
@pytest.mark.parametrize(
    ("end", "expected"),
    [("exit 0", (0, False, None)), ("kill -KILL $BASHPID", (137, True, ("memory", 96 * 2**20)))],
    ids=["goes-on", "is-killed-too"],
)
def test_a_notebook_fails_by_its_memory_only_if_it_is_killed_itself(stack, tmp_path, end, expected):
    runtime, supervisor = runtimes.choose("sandbox"), SupervisorClient(tmp_path)
    assert enable_limits(runtime) == []
    options = Options(600, 0, 2**20, masks=[], survives_limits=True)

    async def run_until_noted(spec):
        command = RuntimeCommand(runtime, spec, supervisor, options, network=None)
        await command.create(None)
        await command.confine(None, threading.Event())
        command.start(runtime.launch(spec, {}, ()))
        await asyncio.to_thread(eventually, lambda: "memory limit" in supervisor.last_output())
        (spec.cwd / "noted").touch()
        return await supervisor.ended()

    with probe_spec(runtime, f"{HOG}; {wait_for_file('noted')}; {end}") as spec:
        status = asyncio.run(run_until_noted(replace(spec, limits=resources.Limits(1, 96, 50))))
    assert (status.exit_code, status.interrupted, status.passed_limit) == expected


@pytest.mark.runtime("sandbox")
@pytest.mark.parametrize(
    ("settings", "words"), [({}, "did not take effect (pids)"), ({"pids.max": "x"}, "Invalid")]
)
def test_a_limit_that_is_dropped_or_refused_is_missing(stack, monkeypatch, settings, words):
    usual = sandbox_cgroups._settings
    monkeypatch.setattr(
        sandbox_cgroups, "_settings", lambda *given: settings if "pids" in given else usual(*given)
    )
    runtime = runtimes.choose("sandbox")
    [missing] = enable_limits(runtime)
    assert (missing.protection, runtime.controllers) == ("processes", {"cpu", "memory"})
    assert words in str(missing.reason)
