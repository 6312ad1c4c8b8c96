"""What only a container engine gives."""

import json
import os
from contextlib import closing

import pytest

from gardu_agent import runtimes
from gardu_agent.hardware.nvidia import Nvidia
from gardu_agent.hardware.vendor import Gpu
from gardu_agent.limits import resources
from tests.support.jobs import await_log, run, wait_for_file
from tests.support.processes import eventually
from tests.testbeds.commands import run as call
from tests.testbeds.registry import Registry

IMAGE = os.environ.get("TEST_BASE_IMAGE")


def containers(stack):
    return call(stack.kind, "ps", "--all", "--quiet", "--filter=label=gardu=job").stdout.split()


def test_a_job_runs_in_its_image_within_its_share_and_leaves_no_container(stack):
    client, gate = stack.customer(), stack.exposed / "limits"
    command = f"which python3; df -B1 --output=size /dev/shm | tail -n 1; {wait_for_file(gate)}"
    job = client.submit({"command": command, "image": IMAGE})
    [shm_bytes] = await_log(client, job, r"/usr/bin/python3\s+(\d+)")
    [found] = json.loads(call(stack.kind, "inspect", *containers(stack)).stdout)
    node = resources.of_node(resources.of_this_process())
    limits, half_bytes = found["HostConfig"], node.memory_bytes / 2
    assert (limits["Memory"], int(shm_bytes)) == pytest.approx((half_bytes, half_bytes), rel=0.01)
    assert limits["NanoCpus"] == max(1, node.cpus / 2) * 10**9
    assert (limits["PidsLimit"], limits["Privileged"]) == (min(node.processes // 2, 32_768), False)
    assert limits["ReadonlyRootfs"]
    assert "NVIDIA_VISIBLE_DEVICES=void" in found["Config"]["Env"]
    gate.touch()
    assert client.wait(job.id).state == "succeeded"
    assert containers(stack) == []


def test_a_job_on_one_node_reaches_neither_the_hosts_loopback_nor_another_job(stack):
    victim, gate = stack.customer(), stack.exposed / "network"
    serve = f"hostname -I; python3 -m http.server 8000 & {wait_for_file(gate)}"
    job = victim.submit({"command": serve, "image": IMAGE})
    [address] = await_log(victim, job, r"^([\d.]+)[\s\S]*Serving")
    script = "import socket\nfor place in {}:\n"
    script += "  s = socket.socket(); s.settimeout(1); print(s.connect_ex(place) == 0)"
    places = [("127.0.0.1", stack.port), (address, 8000)]
    _, log = run(stack.customer(), ["python3", "-c", script.format(places)], image=IMAGE)
    assert log.split() == ["False", "False"]
    gate.touch()
    victim.wait(job.id)


def test_a_private_image_needs_its_login_even_once_it_is_on_the_node(stack, tmp_path):
    owner, other = stack.customer(), stack.customer()
    (tmp_path / "Dockerfile").write_text("FROM scratch\nCOPY Dockerfile /\n")
    call("docker", "build", "--tag=bare", tmp_path)
    with closing(Registry(tmp_path / "registry")) as registry:
        allow = f'[[registry]]\nlocation = "{registry.address}"\ninsecure = true\n'
        stack.registries_file.write_text(allow)
        (tmp_path / "Dockerfile").write_text(
            f"FROM {IMAGE}\nENV MARK={stack.kind}\nVOLUME /tmp /v\n"
        )
        call("docker", "build", "--tag=private", "--file", tmp_path / "Dockerfile", stack.exposed)
        image, bare = registry.push("private", "team/app:1"), registry.push("bare", "team/bare:1")
        owner.set_secret("LOGIN", f"{registry.user}:{registry.password}")
        job, log = run(
            owner, 'echo "$MARK[$LOGIN]" $(stat -fc %T /v)', image=image, registry_secret="LOGIN"
        )
        assert (job.state, log) == ("succeeded", f"{stack.kind}[] tmpfs\n"), job.reason
        image_id = call(stack.kind, "inspect", "--format={{.Id}}", image).stdout.strip()
        other.set_secret("LOGIN", "customer:wrong")
        for spec in {}, {"registry_secret": "LOGIN"}:
            job, _ = run(other, "true", image=image, **spec)
            assert (job.reason.code, job.gpu_seconds) == ("image_error", 0)
        assert run(other, "true", image=image_id[-64:][:12])[0].reason.code == "image_error"
        job, _ = run(owner, "true", image=bare, registry_secret="LOGIN")
        assert (job.reason.code, "no /bin/sh" in job.reason.message) == ("image_error", True)


def test_an_image_with_no_bash_keeps_its_own_paths_and_stops_at_a_failure(stack, tmp_path):
    (tmp_path / "Dockerfile").write_text(
        f"FROM {IMAGE}\nRUN rm -f /bin/bash /usr/bin/bash\n"
        "ENV PATH=/own/bin:/usr/bin:/bin LD_LIBRARY_PATH=/own/lib\n"
    )
    call("docker", "build", "--network=none", "--tag=localhost/plain", tmp_path)
    if stack.kind == "podman":
        call("docker", "save", "--output", tmp_path / "image.tar", "localhost/plain")
        call("podman", "load", "--input", tmp_path / "image.tar")
    client, image = stack.customer(), "localhost/plain"
    env = {name: f"${name}:/x" for name in ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")}
    command = "set -o pipefail\necho $PATH $LD_LIBRARY_PATH $PYTHONPATH\nfalse | cat\necho done"
    job, log = run(client, command, image=image, env=env)
    assert log == "/own/bin:/usr/bin:/bin:/x /own/lib:/x /x\n", job.reason
    assert "It failed at line 3: false | cat" in job.reason.message
    for command, words in ("[[ a ]] && echo a", "needs bash"), ("python a.py", "may have python3"):
        job, _ = run(client, command, image=image)
        assert (words in job.reason.message, job.gpu_seconds) == (True, 0)


def test_a_pools_default_image_trains_on_two_nodes(stack):
    if stack.kind == "podman":
        pytest.skip("the job image is built only in Docker")
    pool = {"name": "p", "provider": "manual", "gpu_type": "cpu", "gpus_per_node": 3}
    stack.admin.apply_pool(pool | {"image": os.environ["TEST_JOB_IMAGE"]})
    for name in "cd":
        token = stack.admin.create_join_token(pool="p").token
        stack.join(name, slots=3, runtime="container", token=token)
    script = "import sys, torch.distributed as d; d.init_process_group('gloo'); d.barrier(); "
    script += "print(sys.prefix); d.destroy_process_group()"
    command = ["torchrun", "--nproc-per-node=1", "--no-python", "python", "-c", script]
    job, log = run(stack.customer(), command, nodes=2, gpus_per_node=3)
    assert (job.state, log.count("] /opt/gardu\n")) == ("succeeded", 2), log
    for name in "cd":
        stack.admin.remove_node(name)
    eventually(lambda: not containers(stack))


def test_an_engine_with_no_gpu_toolkit_is_found_out(stack, monkeypatch):
    monkeypatch.setenv("PATH", stack.agent_env.get("PATH", os.environ["PATH"]))
    with pytest.raises(runtimes.Unusable, match="NVIDIA Container Toolkit"):
        runtimes.choose("container").probe_gpus(Nvidia(), [Gpu("GPU-0", "none", None)])
