import json
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from gardu_agent.hardware import discovery
from tests.support.jobs import await_log, run
from tests.support.processes import ROOT, Service, clean_env, eventually, gardu, is_alive
from tests.support.servers import Redis
from tests.support.stacks import Embedded


def test_gardu_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    def call(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=clean_env(), text=True)

    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    call(sys.executable, "-m", "venv", "--without-pip", "env")
    python = tmp_path / "env/bin/python"
    call(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        "--no-index",
        *tmp_path.glob("*.whl"),
    )
    # The dependencies are borrowed. A path file does not bring the editable install with them.
    [site] = tmp_path.glob("env/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    torchrun = tmp_path / "env/bin/torchrun"
    torchrun.write_text(f'#!/bin/sh\nexec {python} -m torch.distributed.run "$@"\n')
    torchrun.chmod(0o755)
    assert call(python, "-c", "import gardu_server; print(gardu_server.__file__)").startswith(
        str(site)
    )

    printed = call(tmp_path / "env/bin/gardu", "demo")
    before, after, charge = (
        int(re.search(rf"{label} +Rp(\d{{1,3}}(\.\d{{3}})*)\s", printed)[1].replace(".", ""))
        for label in ("Wallet before", "Wallet after", "Charge")
    )
    assert before - after == charge > 0
    assert len(set(re.findall(r"weights sha256 (\w+)", printed))) == 1

    *_, data_dir = shlex.split(printed.splitlines()[-1])
    command = [tmp_path / "env/bin/gardu", "up", "--nodes=0", "--port=0", data_dir]
    up = Service(command, tmp_path / "up.log", env=clean_env(), cwd=tmp_path)
    try:
        link = up.until(lambda: re.search(r"http\S+/link/\S+", up.log_file.read_text()), "a link")
        with httpx.Client(
            base_url=link[0].partition("/link/")[0], follow_redirects=True, timeout=60
        ) as http:
            http.get(link[0])
            assert "succeeded" in http.get("/jobs", headers={"Accept-Language": "en"}).text.lower()
            assert http.get("/static/site.css").is_success
            named = call(
                command[0], "admin", "sign-in-link", "ops@example.com", "--admin", data_dir
            )
            http.cookies.clear()
            assert http.get(named.strip()).url.path == "/admin"
    finally:
        up.stop()
        shutil.rmtree(Path(data_dir.partition("=")[2]).parent)


def test_a_restart_keeps_the_keys_and_the_jobs_and_leaves_no_process_behind(tmp_path):
    with Embedded(tmp_path, nodes=1) as stack:
        credentials, file = stack.credentials, stack.data_dir / "credentials.json"
        assert list(credentials) == ["url", "admin_key", "demo_key", "demo_org_id"]
        assert file.stat().st_mode & 0o777 == 0o600
        assert "already running" in gardu("up", "--data-dir", stack.data_dir, "--port", 0).stderr
        client = stack.client(credentials["demo_key"])
        assert [entry.note for entry in client.wallet_entries()] == ["Demo credit"]
        job = client.submit({"command": "echo up; [ $GARDU_ATTEMPT = 2 ] || sleep 600"})
        await_log(client, job, "up")

        up = stack.services["up"]
        descendants = up.descendants()
        up.process.terminate()
        assert up.process.wait(60) == 0
        assert not any(is_alive(process.pid) for process in descendants)

        stack.start()
        assert json.loads(file.read_text()) == credentials
        assert client.wait(job.id).state == "succeeded"
        assert [kind.price_idr_per_gpu_hour for kind in client.gpu_types()] == [74_000]
        stack.assert_sound()


def test_gardu_up_runs_on_postgresql_and_redis(tmp_path, postgres):
    with closing(Redis(tmp_path)) as redis:
        places = {"database_url": postgres.new_database(), "redis_url": redis.url}
        with Embedded(tmp_path, **places) as stack:
            assert run(stack.customer(), "true", nodes=2)[0].state == "succeeded"
            assert not (stack.data_dir / "gardu.db").exists()
            stack.assert_sound()


def test_a_machine_joins_with_a_token_and_comes_back_without_one(tmp_path):
    with Embedded(tmp_path, nodes=0) as stack:
        assert stack.node_states() == {}
        agent = stack.join("rack-1", slots=3)
        client = stack.customer()
        assert run(client, "true", gpus_per_node=3)[0].attempts[0].nodes == ["rack-1"]

        arguments = agent.command[3:]
        assert "another agent is using" in gardu(*arguments).stderr
        reused = gardu(*arguments, "--name=thief", f"--data-dir={tmp_path / 'thief'}")
        assert (reused.returncode, "used or expired" in reused.stderr) == (3, True)
        assert agent.stop() == 0
        stack.spawn("again", *(part for part in arguments if not part.startswith("--token")))
        assert run(client, "true")[0].state == "succeeded"


def test_the_worker_provisions_a_local_node_again_when_its_agent_dies(tmp_path):
    with Embedded(tmp_path, nodes=1, node_dead_seconds=8) as stack:
        [agent] = stack.services["up"].descendants()
        agent.kill()
        eventually(lambda: not is_alive(agent.pid))
        assert run(stack.customer(), "true")[0].state == "succeeded"


@pytest.mark.gpu
@pytest.mark.parametrize("runtime", ["process", None], ids=["process", "isolated"])
def test_a_job_sees_exactly_the_gpu_that_it_was_given_and_is_measured(tmp_path, runtime):
    found = discovery.discover()
    if not found:
        pytest.skip("this machine has no GPU")
    script = (
        "import time, torch; x = torch.ones(4096, 4096, device='cuda'); end = time.time() + 8\n"
        "while time.time() < end: (x @ x).sum().item()\n"
        "print(torch.cuda.device_count())"
    )
    with Embedded(tmp_path, nodes=1, slots=None, runtime=runtime, telemetry_seconds=2) as stack:
        client = stack.customer()
        job, log = run(client, ["python", "-c", script], gpu_type=found[0].gpu_type)
        assert (job.state, log.split()[-1]) == ("succeeded", "1")
        assert job.energy_kwh > 0
        assert max(sample.temperature_c for sample in client.telemetry(job.id)) > 0
