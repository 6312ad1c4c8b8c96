"""`gardu dev`, from its first start to its deletion."""

import json
import os
import pty
import subprocess

import pytest

from tests.support.inside import Inside
from tests.support.jobs import await_job, log_of
from tests.support.processes import GARDU, clean_env, eventually, gardu
from tests.support.wheels import wheel

WORK = "echo mine >train.py; ln -s train.py latest; touch -d @1000000000 ~/rc; chmod 640 ~/rc"
LOOK = "cat train.py; readlink latest; stat -c '%a %Y' ~/rc; ls -A; salam; whoami"
TYPED_AT = "stat -c %y $TMPDIR/.gardu-ssh"


@pytest.mark.runtime("sandbox", "docker")
def test_it_keeps_its_files_and_its_options_from_one_start_to_the_next(stack, tmp_path):
    client, folder = stack.customer(), tmp_path / "My Lab"
    (folder / ".git").mkdir(parents=True)
    for name, text in {"train.py": "local", ".gitignore": ".env", ".env": "secret"}.items():
        (folder / name).write_text(text)
    wheel(folder, "salam", 1)
    env = {"GARDU_URL": stack.url, "GARDU_API_KEY": client.key}

    def dev(*arguments, exit_code=0):
        done = gardu("dev", *arguments, cwd=tmp_path, **env)
        assert done.returncode == exit_code, done.stderr
        return done

    first = dev(folder, "--memory=384MiB", "--env=KOTA=Solo")
    assert ("an hour" in first.stderr, "only you and the owners" in first.stderr) == (True, True)
    assert dev("my-lab", "--memory=384MiB").stdout == first.stdout
    assert "other options" in dev("my-lab", "--memory=1GiB", exit_code=2).stderr
    inside = Inside(stack, client, client.job(first.stdout.strip()))
    config = inside.write_ssh_config(tmp_path / "ssh")
    assert inside.output(f"cat train.py; {WORK}") == "local"
    installed = inside.exec("sh", "-c", "pip install --no-index salam-*.whl && rm salam-*.whl")
    assert installed.returncode == 0, installed.stderr
    assert inside.exec("sh", "-c", "head -c 1G /dev/zero | tail >/dev/null").returncode == 137
    assert inside.output("echo $KOTA") == "Solo\n"
    dev("my-lab", "--stop")
    [machine] = json.loads(dev("--list", "--json").stdout)
    assert (machine["name"], machine["job"]["state"]) == ("my-lab", "cancelled")

    job = client.job(dev(folder).stdout.strip())
    assert (job.memory, job.env, job.id != inside.job.id) == ("384MiB", {"KOTA": "Solo"}, True)
    seen = inside.openssh("ssh", "-F", config, "my-lab.gardu", f"cd work; {LOOK}").decode()
    assert seen.splitlines() == [
        *("mine", "train.py", "640 1000000000"),
        *(".git", ".gitignore", "latest", "train.py"),
        *("salam 1", "gardu"),
    ]
    dev("my-lab", "--delete")
    assert list(client.volumes) == []
    assert "nor a machine" in dev("my-lab", exit_code=2).stderr


@pytest.mark.runtime("sandbox")
def test_it_stops_with_a_shell_left_open_but_not_while_a_process_works(stack):
    client, gate, programs = stack.customer(), stack.exposed / "trained", stack.exposed / "busy"
    # A new machine runs `cp`. This one leaves it busy, however long the test takes to get in.
    programs.mkdir()
    (programs / "cp").write_text(f'until [ -e {gate} ]; do :; done &\nexec /bin/cp "$@"')
    for path in (programs, programs / "cp"):
        path.chmod(0o755)
    client.volumes.create("home")
    spec = {"kind": "dev", "name": "lab", "volumes": ["home"], "idle_timeout": 4}
    job = client.submit(spec | {"env": {"PATH": f"{programs}:$PATH"}})
    inside = Inside(stack, client, job)
    eventually(lambda: "work" in [one.path for one in client.volumes.entries("home")], "its folder")
    untyped = inside.output(TYPED_AT)
    ours, theirs = pty.openpty()
    command, env = [*GARDU, "dev", "lab"], clean_env(**inside.env)
    shell = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env)
    try:
        os.write(ours, b"echo $((6 * 7)) >answer\n")
        eventually(lambda: any(client.volumes.files("home", "work/answer")), "the answer")
        assert inside.output(TYPED_AT) != untyped
        since = client.job(job.id).gpu_seconds
        await_job(client, job, lambda: client.job(job.id).gpu_seconds > since + 6, "its timeout")
        assert (client.job(job.id).state, shell.poll()) == ("running", None)
        gate.touch()
        assert client.wait(job.id, timeout_seconds=180).state == "succeeded"
        assert "idle for 4s" in log_of(client, job)
        shell.wait(180)
        resumed = gardu("dev", "lab", "--idle-timeout=1h", **inside.env).stdout.strip()
        assert Inside(stack, client, client.job(resumed)).output("cat answer") == "42\n"
        client.cancel(resumed)
        client.wait(resumed)
    finally:
        gate.touch()
        shell.kill()
        os.close(ours), os.close(theirs)
