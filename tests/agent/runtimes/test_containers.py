"""What only a container engine gives."""

import json
import os
import shutil
import threading
import time
from contextlib import closing

import pytest

from gardu_agent import runtimes
from gardu_agent.hardware.nvidia import Nvidia
from gardu_agent.hardware.vendor import Gpu
from gardu_agent.limits import resources
from gardu_agent.runtimes.engine import Engine, Pull
from gardu_agent.runtimes.images import PulledImages
from tests.agent.runtimes.conftest import POOL, QUICK_PIP
from tests.support.inside import Inside
from tests.support.jobs import await_log, run, wait_for_file
from tests.support.processes import program
from tests.support.wheels import wheel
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


def test_a_jobs_user_has_a_name_beside_those_of_its_image(stack):
    command = "whoami; id -gn; getent passwd $(id -u) | cut -d: -f6; id -un 0; id -gn 0"
    job, log = run(stack.customer(), command, image=IMAGE)
    assert log.split() == ["gardu", "gardu", "/gardu/home", "root", "root"], job.reason
    assert run(stack.customer(), "whoami")[1] == "gardu\n"
    assert containers(stack) == []


def test_a_private_image_needs_its_login_even_once_it_is_on_the_node(stack, tmp_path):
    owner, other = stack.customer(), stack.customer()
    (tmp_path / "Dockerfile").write_text("FROM scratch\nCOPY Dockerfile /\n")
    call("docker", "build", "--tag=bare", tmp_path)
    # A small one, since a push compresses it and each engine's pull unpacks it.
    (programs := tmp_path / "private/bin").mkdir(parents=True)
    shutil.copy(program("busybox", "busybox-static"), programs)
    for name in "sh", "sleep", "stat":
        (programs / name).symlink_to("busybox")
    recipe = f"FROM scratch\nCOPY bin /bin\nENV MARK={stack.kind}\nVOLUME /tmp /v\n"
    programs.with_name("Dockerfile").write_text(recipe)
    call("docker", "build", "--tag=private", programs.parent)
    with closing(Registry(tmp_path / "registry")) as registry:
        allow = f'[[registry]]\nlocation = "{registry.address}"\ninsecure = true\n'
        stack.registries_file.write_text(allow)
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


@pytest.mark.runtime("docker")
def test_an_image_with_no_bash_keeps_its_own_paths_and_stops_at_a_failure(stack, tmp_path):
    (tmp_path / "Dockerfile").write_text(
        f"FROM {IMAGE}\nRUN rm -f /bin/bash /usr/bin/bash\n"
        "ENV PATH=/own/bin:/usr/bin:/bin LD_LIBRARY_PATH=/own/lib\n"
    )
    call("docker", "build", "--network=none", "--tag=localhost/plain", tmp_path)
    client, image = stack.customer(), "localhost/plain"
    env = {name: f"${name}:/x" for name in ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")}
    command = "set -o pipefail\necho $PATH $LD_LIBRARY_PATH $PYTHONPATH\nfalse | cat\necho done"
    job, log = run(client, command, image=image, env=env)
    assert log.split() == [
        "/gardu/python/bin:/own/bin:/usr/bin:/bin:/x",
        "/own/lib:/x",
        "/gardu/python/lib/python/site-packages:/x",
    ], job.reason
    assert "It failed at line 3: false | cat" in job.reason.message
    for command, words in ("[[ a ]] && echo a", "needs bash"), ("python a.py", "may have python3"):
        job, _ = run(client, command, image=image)
        assert (words in job.reason.message, job.gpu_seconds) == (True, 0)


@pytest.mark.runtime("docker")
def test_a_pools_default_image_trains_on_two_nodes(stack):
    script = "import sys, torch.distributed as d; d.init_process_group('gloo'); d.barrier(); "
    script += "print(sys.prefix); d.destroy_process_group()"
    command = ["torchrun", "--nproc-per-node=1", "--no-python", "python", "-c", script]
    stack.admin.apply_pool(POOL | {"image": os.environ["TEST_JOB_IMAGE"]})
    try:
        job, log = run(stack.customer(), command, nodes=2)
    finally:
        stack.admin.apply_pool(POOL)
    assert (job.state, log.count("] /opt/gardu\n")) == ("succeeded", 2), log
    assert containers(stack) == []


@pytest.mark.runtime("docker")
def test_an_image_takes_a_setup_and_pip_and_tells_its_versions(stack, tmp_path):
    client = stack.customer()
    for name in "salam", "sapa":
        wheel(tmp_path, name, 1)
    spec = {"image": os.environ["TEST_JOB_IMAGE"], "code": client.upload_code(tmp_path).id}
    spec["env"] = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "."} | QUICK_PIP
    spec["setup"] = "pip install -q salam; id -u >~/user"
    command = "test $(cat ~/user) != 0; salam; pip install -q sapa; sapa"
    for how in "done", "cached":
        job, log = run(client, command, **spec)
        assert log.endswith(f"The setup is {how}.\nsalam 1\nsapa 1\n"), (job.reason, log)
        software = client.software(job.id)
        assert (software.installed, "torch" in software.packages) == (["salam", "sapa"], True)


def test_an_engine_with_no_gpu_toolkit_is_found_out(stack, monkeypatch):
    monkeypatch.setenv("PATH", stack.agent_env.get("PATH", os.environ["PATH"]))
    with pytest.raises(runtimes.Unusable, match="NVIDIA Container Toolkit"):
        runtimes.choose("container").probe_gpus(Nvidia(), [Gpu("GPU-0", "none", None)])


def test_only_images_that_the_agent_pulled_and_nothing_needs_are_collected(
    stack, tmp_path, monkeypatch
):
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(tmp_path / "registries.conf"))
    with closing(Registry(tmp_path / "registry")) as registry:
        allow = f'[[registry]]\nlocation = "{registry.address}"\ninsecure = true\n'
        (tmp_path / "registries.conf").write_text(allow)
        engine = Engine(shutil.which(stack.kind))
        images, never = PulledImages(engine, tmp_path / "images"), threading.Event()

        def publish(name, content):
            (tmp_path / "build").mkdir(exist_ok=True)
            (tmp_path / "build/Dockerfile").write_text(f"FROM scratch\nCOPY Dockerfile /{content}")
            call("docker", "build", "--tag=made", tmp_path / "build")
            remote = registry.push("made", f"team/{name}:1")
            call("docker", "rmi", "made")
            return remote

        def pull(name):
            login = f"{registry.user}:{registry.password}"
            engine.pull_as_a_customer(Pull(name, time.monotonic() + 180, never), login, tmp_path)
            return engine.local_image(name).id

        names = {n: publish(n, n) for n in ("unused", "in-use", "pool", "operators", "moved")}
        pull(names["operators"])
        ids = {}
        for key, name in names.items():
            with images.pulling(name):
                ids[key] = pull(name)
        with images.pulling(publish("moved", "newer")):
            ids["newer"] = pull(names["moved"])
    images.set_pool_image(names["pool"])

    def left_after(days, is_disk_short):
        for record in (tmp_path / "images").glob("*.json"):
            os.utime(record, (time.time() - days * 86400,) * 2)
        images.collect([ids["in-use"]], is_disk_short=is_disk_short)
        return {key for key, image_id in ids.items() if engine.local_image(image_id)}

    assert left_after(days=0, is_disk_short=True) == set(ids)
    assert left_after(days=8, is_disk_short=False) == {"in-use", "pool", "operators"}


def test_a_session_and_a_gangs_ssh_need_only_a_shell_in_the_image(stack, tmp_path):
    """It has no Python, no SSH server, and not even a C library."""
    (tmp_path / "bin").mkdir()
    shutil.copy(program("busybox", "busybox-static"), tmp_path / "bin")
    for name in "sh", "sleep", "cat", "tty":
        (tmp_path / "bin" / name).symlink_to("busybox")
    call("tar", "-C", tmp_path, "-cf", tmp_path / "image.tar", "bin")
    call(stack.kind, "import", tmp_path / "image.tar", "localhost/busybox")
    client = stack.customer()
    job = client.submit({"command": "sleep 999", "image": "localhost/busybox", "env": {"A": "b"}})
    inside = Inside(stack, client, job)
    config = inside.write_ssh_config(tmp_path / "config")
    inside.openssh("scp", "-F", config, config, f"{job.id}:")
    assert inside.output("cat ~/config; echo $A") == config.read_text() + "b\n"
    assert inside.exec("tty", options=["-t"]).stdout.startswith("/dev/pts/")
    client.cancel(job.id)
    client.wait(job.id)

    command = "ssh node-1 'echo rank $NODE_RANK'"
    job, log = run(client, command, image="localhost/busybox", nodes=2, launch="head")
    assert (job.state, log) == ("succeeded", "[node 0] rank 1\n"), job.reason
