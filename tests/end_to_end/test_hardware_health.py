"""A real agent and server, with a stand-in for NVML. Nothing here runs on a GPU."""

import itertools
import json
import sys
import zipfile

import pytest

from tests.support.jobs import await_log, log_of, run, wait_for_file
from tests.support.processes import ROOT, Service, clean_env, eventually, gardu
from tests.support.stacks import Embedded

MARKS = itertools.count(100)  # Temperatures by which a test knows its own readings.


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hardware")

    def set_hardware(**state):
        (folder / "draft").write_text(json.dumps(state))
        (folder / "draft").replace(folder / "hardware")

    set_hardware()
    with Embedded(folder, nodes=0, max_restarts=0, telemetry_seconds=0.5) as made:
        made.set_hardware = set_hardware
        made.admin.set_price("h100", 3_600_000)
        command = [sys.executable, "-m", "tests.support.nvml_agent", folder / "hardware", "agent"]
        command += [f"--url={made.url}", f"--token={made.admin.create_join_token().token}"]
        command += ["--name=g", f"--data-dir={folder / 'g'}", "--runtime=process"]
        agent = made.services["g"] = Service(command, folder / "g.log", cwd=ROOT, env=clean_env())
        agent.until(lambda: made.node_states() == {"g": "ready"}, "the agent")
        yield made
        made.assert_sound()


def started(client, **spec):
    job = client.submit({"command": "echo up; sleep 600", **spec})
    await_log(client, job, "up")
    return job


def after_a_self_test(stack):
    assert stack.admin.resume("g").state == "testing"
    return eventually(lambda: (node := stack.admin.node("g")).state != "testing" and node)


def test_a_job_with_no_gpu_is_shown_none(stack):
    command = 'echo "[$CUDA_VISIBLE_DEVICES]" $PET_NPROC_PER_NODE'
    job, log = run(stack.customer(), command, gpus_per_node=0, cpus=0.5, memory="128MiB")
    assert (job.state, log) == ("succeeded", "[] 1\n")


def test_a_job_is_given_what_was_discovered_and_is_measured(stack, tmp_path):
    stack.set_hardware(gpu={"utilisation_percent": 80, "energy_joules": None, "power_watts": 500})
    client = stack.customer(10**9)
    command = f"{wait_for_file(tmp_path / 'go')}; echo $CUDA_VISIBLE_DEVICES $NCCL_SOCKET_IFNAME"
    job = client.submit({"command": command, "gpus_per_node": 2})
    eventually(lambda: sum(s.power_watts == 500 for s in client.telemetry(job.id)) > 2)
    (tmp_path / "go").touch()
    job = client.wait(job.id)
    assert log_of(client, job) == "GPU-0,GPU-1 =lo\n"
    hardware = stack.admin.node("g").hardware
    assert (hardware["links"][0], hardware["memory_mib"]) == (["X", "NVLINK"], 81_559)
    assert hardware["infiniband"] == ["mlx5_0:1 at 400 Gbit/s"]
    last = next(sample for sample in client.telemetry(job.id) if sample.device == 0)
    assert (round(last.utilisation_percent), round(last.power_watts)) == (80, 500)
    assert job.energy_kwh > 0
    printed = gardu("admin", "node", "g", GARDU_URL=stack.url, GARDU_API_KEY=stack.admin_key).stdout
    assert all(word in printed for word in ("NVLINK", "H100", "500W"))


def test_top_shows_each_gpus_reading_beside_its_limits(stack):
    stack.set_hardware(gpu={"utilisation_percent": 83, "power_watts": 512})
    client = stack.customer(10**9)
    job = started(client, gpus_per_node=2)
    eventually(lambda: [s for s in client.telemetry(job.id) if s.utilisation_percent == 83])
    table = gardu("top", job.id, GARDU_URL=stack.url, GARDU_API_KEY=client.key).stdout
    _, first, second = table.splitlines()
    assert all(text in first for text in (" 83% ", " / 79.6 GiB ", " 512 W / ")), table
    assert second.split()[:2] == ["0", "1"]
    client.cancel(job.id)
    client.wait(job.id)


def test_only_a_hardware_xid_cordons_the_node_and_ends_only_the_job_on_that_gpu(stack):
    client = stack.customer(10**9)
    struck, spared = started(client), started(client)
    stack.set_hardware(xid=31, gpu={"temperature_c": 61})
    eventually(lambda: [s for s in client.telemetry(struck.id) if s.temperature_c == 61][1:])
    assert (stack.node_states()["g"], client.job(struck.id).state) == ("ready", "running")

    stack.set_hardware(xid=48, bad_memory="it read back wrong")
    struck = client.wait(struck.id)
    assert (struck.reason.code, struck.refunded_idr) == ("gpu_error", struck.cost_idr)
    assert "Xid 48" in stack.admin.node("g").reason
    assert (stack.node_states()["g"], client.job(spared.id).state) == ("cordoned", "running")
    client.cancel(spared.id)
    failed = after_a_self_test(stack)
    assert (failed.state, failed.reason) == ("cordoned", "GPU 0: it read back wrong")
    set_and_await(stack)
    assert after_a_self_test(stack).state == "ready"


@pytest.mark.parametrize(
    ("state", "words", "hurts"),
    [
        ({"gpu": {"ecc_errors": 1}}, "uncorrectable", True),
        ({"gpu": {"is_lost": True}}, "answer", True),
        ({"gpu": {"nvlinks": [True, False, True, True]}}, "3 of its 4 links", True),
        ({"port_is_down": True}, "mlx5_0:1 is down", False),
    ],
)
def test_broken_hardware_cordons_the_node_until_it_is_mended(stack, state, words, hurts):
    client = stack.customer(10**9)
    job = started(client, gpus_per_node=2)
    stack.set_hardware(**state)
    assert words in eventually(lambda: stack.admin.node("g").reason)
    if not hurts:
        client.cancel(job.id)
    assert client.wait(job.id).reason.code == ("gpu_error" if hurts else "cancelled")
    assert after_a_self_test(stack).state == "cordoned"
    set_and_await(stack)
    assert after_a_self_test(stack).state == "ready"


def test_a_job_with_no_gpu_outlives_a_fault_and_does_not_hold_up_the_self_test(stack):
    client = stack.customer(10**9)
    job = started(client, gpus_per_node=0, cpus=0.1, memory="128MiB")
    stack.set_hardware(gpu={"ecc_errors": 1})
    eventually(lambda: stack.admin.node("g").reason)
    set_and_await(stack)
    assert after_a_self_test(stack).state == "ready"
    assert [attempt.reason for attempt in client.job(job.id).attempts] == [None]
    client.cancel(job.id)
    client.wait(job.id)


def set_and_await(stack, **state):
    """Until the agent's stand-in has read it."""
    mark = next(MARKS)
    stack.set_hardware(**state | {"gpu": state.get("gpu", {}) | {"temperature_c": mark}})
    eventually(lambda: any(s.temperature_c == mark for s in stack.admin.telemetry("g", limit=8)))


def test_where_cuda_cannot_start_the_job_never_runs_and_the_node_leaves_service(stack):
    set_and_await(stack, no_cuda={"GPU-1": "cuInit failed with error 802"})
    client = stack.customer(10**9)
    job, log = run(client, "echo on the CPU", gpus_per_node=2)
    assert (job.reason.code, job.cost_idr, log) == ("gpu_error", 0, "")
    assert (
        stack.admin.node("g").reason == "CUDA cannot start on GPU 1: cuInit failed with error 802"
    )
    assert after_a_self_test(stack).state == "cordoned"
    set_and_await(stack)
    assert after_a_self_test(stack).state == "ready"


def test_a_job_never_starts_on_a_gpu_that_an_earlier_jobs_process_holds(stack, tmp_path):
    stray = Service(["sleep", "600"], tmp_path / "log", env={"GARDU_JOB_ID": "job_earlier"})
    try:
        set_and_await(stack, gpu={"processes": [[stray.process.pid, 9000, "C"]]})
        job, log = run(stack.customer(10**9), "echo started", gpus_per_node=2)
        assert (job.reason.code, job.cost_idr, log) == ("gpu_error", 0, "")
        assert f"GPU 0 is in use by process {stray.process.pid}" in stack.admin.node("g").reason
        assert after_a_self_test(stack).state == "cordoned"
    finally:
        stray.stop()
    set_and_await(stack)
    assert after_a_self_test(stack).state == "ready"


@pytest.mark.parametrize("is_true", [False, True])
def test_a_jobs_word_that_cuda_failed_counts_only_if_the_agent_finds_the_same(
    stack, tmp_path, is_true
):
    client = stack.customer(10**9)
    claim = "echo RuntimeError: CUDA driver initialization failed; exit 3"
    job = started(client, command=f"echo up; {wait_for_file(tmp_path / 'go')}; {claim}")
    set_and_await(stack, no_cuda={"GPU-0": "cuInit failed with error 999"} if is_true else {})
    (tmp_path / "go").touch()
    job = client.wait(job.id)
    expected = ("gpu_error", job.cost_idr, "cordoned") if is_true else ("job_failed", 0, "ready")
    assert job.cost_idr > 0
    assert (job.reason.code, job.refunded_idr, stack.node_states()["g"]) == expected
    if is_true:
        set_and_await(stack)
        assert after_a_self_test(stack).state == "ready"


@pytest.mark.parametrize("is_in_use", [True, False])
def test_a_failed_job_is_not_kept_on_a_broken_gpu_and_one_that_it_uses_is_not_probed(
    stack, tmp_path, is_in_use
):
    client = stack.customer(10**9)
    command = f"echo up; {wait_for_file(tmp_path / 'go')}; exit 3"
    job = started(client, command=command, gpus_per_node=2, keep_on_failure="1h")
    gpu = {"processes": [[1, 9000, "C"]] if is_in_use else []}
    set_and_await(stack, gpu=gpu, no_cuda={"GPU-0": "no memory is free"})
    (tmp_path / "go").touch()
    if is_in_use:
        await_log(client, job, "is kept until")
        set_and_await(stack)
        client.cancel(job.id)
    job = client.wait(job.id)
    expected = ("job_failed", 0, "ready") if is_in_use else ("gpu_error", job.cost_idr, "cordoned")
    assert (job.reason.code, job.refunded_idr, stack.node_states()["g"]) == expected
    assert ("is kept until" in log_of(client, job)) == is_in_use
    if not is_in_use:
        set_and_await(stack)
        assert after_a_self_test(stack).state == "ready"


def test_requirements_that_bring_a_torch_for_the_cpu_are_refused_before_any_charge(stack, tmp_path):
    with zipfile.ZipFile(wheel := tmp_path / "torch-2.9.0-py3-none-any.whl", "w") as files:
        files.writestr("torch/__init__.py", "")
        files.writestr("torch/version.py", "__version__ = '2.9.0+cpu'\ncuda = None\n")
        about = "torch-2.9.0.dist-info"
        files.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: torch\nVersion: 2.9.0\n")
        files.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        files.writestr(f"{about}/RECORD", "")
    client, spec = stack.customer(10**9), {"requirements": [f"torch @ {wheel.as_uri()}"]}
    job, _ = run(client, "true", retries=1, **spec)
    assert (job.reason.code, job.cost_idr, len(job.attempts)) == ("torch_unusable", 0, 1)
    assert "torch 2.9.0+cpu is built without CUDA" in job.reason.message
    assert stack.node_states()["g"] == "ready"
    assert run(client, "true", env={"GARDU_ALLOW_CPU_TORCH": "1"}, **spec)[0].state == "succeeded"


def test_a_spinning_gpu_and_the_process_that_spins_with_it_are_no_life(stack):
    stack.set_hardware(
        gpu={"utilisation_percent": 100, "power_watts": 130, "memory_busy_percent": 0}
    )
    client = stack.customer(10**9)
    job = started(client, command="echo up; while :; do :; done", gpus_per_node=2, hang_timeout=1)
    assert client.wait(job.id).reason.code == "hung"
    stack.set_hardware()


def test_an_agent_offers_no_gpu_on_which_cuda_has_not_started(stack):
    agent = stack.services["g"]
    agent.stop()
    stack.set_hardware(no_cuda={"GPU-0": "libcuda.so.1 cannot be loaded"})
    agent.start()
    assert "cannot be loaded" in eventually(lambda: stack.admin.node("g").reason)
    assert stack.node_states()["g"] == "cordoned"
    set_and_await(stack)
    assert after_a_self_test(stack).state == "ready"


def test_a_driver_that_hangs_cordons_the_node(stack):
    stack.set_hardware(driver_hangs=True)
    assert "does not answer" in eventually(lambda: stack.admin.node("g").reason)
    stack.set_hardware()
    assert after_a_self_test(stack).state == "ready"


def test_a_revoked_agent_ends_its_jobs_and_rejoins_only_with_a_new_credential(stack):
    client, agent = stack.customer(10**9), stack.services["g"]
    job, old = started(client), (stack.folder / "g/credential").read_text()
    descendants = agent.descendants()
    stack.admin.revoke_node("g")
    assert agent.process.wait(60) == 3
    assert not any(process.is_running() for process in descendants)
    assert client.wait(job.id).reason.code == "node_lost"
    agent.command.append(f"--token={stack.admin.create_join_token().token}")
    agent.start()
    agent.until(lambda: stack.node_states() == {"g": "ready"}, "the agent")
    assert (stack.folder / "g/credential").read_text() != old


def test_the_doctor_says_how_to_fix_each_finding(stack, tmp_path):
    (tmp_path / "hardware").write_text(json.dumps({"gpu": {"ecc_errors": 2}}))
    command = [sys.executable, "-m", "tests.support.nvml_agent", tmp_path / "hardware", "doctor"]
    command += ["--json", f"--url={stack.url}", f"--data-dir={tmp_path}", "--memory-test"]
    doctor = Service(command, tmp_path / "out", cwd=ROOT, env=clean_env(PATH="/absent"))
    assert doctor.process.wait(60) == 1
    findings = {found["text"]: found for found in json.loads(doctor.log_file.read_text())}
    assert findings[f"{stack.url} answers"]["level"] == "ok"
    assert findings["GPU 0 has had uncorrectable memory errors"]["level"] == "failure"
    assert "no container runtime: neither Docker nor Podman is installed" in findings
    assert all(bool(found["fix"]) == (found["level"] != "ok") for found in findings.values())


def test_with_no_way_to_isolate_an_agent_refuses_and_gardu_up_says_that_it_falls_back(tmp_path):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho no user namespaces >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    refused = gardu("agent", "--url=http://127.0.0.1:1", f"--data-dir={tmp_path}", PATH=tmp_path)
    assert (refused.returncode, "no user namespaces" in refused.stderr) == (1, True)
    assert "--runtime process" in refused.stderr
    stack = Embedded(tmp_path, nodes=1, runtime=None)
    stack.env["PATH"] = tmp_path
    with stack:
        assert [node.runtime for node in stack.admin.nodes()] == ["process"]
        assert "Falling back to the process runtime" in (tmp_path / "up.log").read_text()
        assert [node.sharing for node in stack.admin.nodes()] == ["first_org"]
