"""A session is confined exactly as the job's own command is."""

import json

import httpx
import pytest

from tests.support.inside import Inside
from tests.support.jobs import await_log, log_of
from tests.support.processes import PLAIN_HTTP, eventually, gardu

FACTS = (
    "id; pwd; cat /proc/self/cgroup /proc/self/oom_score_adj; ls /gardu; readlink /proc/self/ns/*; "
    "grep -E '^(Cap|NoNewPrivs|Seccomp)' /proc/self/status; ulimit -a; "
    "env | grep -vE '^(_|SHELL|SHLVL|OLDPWD)=' | sort"
)


def test_a_session_has_what_the_job_has_and_no_more(stack):
    client = stack.customer()
    (stack.exposed / "facts").write_text(FACTS)
    line = f"sh {stack.exposed}/facts >facts; exec python -m http.server -b 127.0.0.1 8000"
    job = client.submit({"command": line, "env": {"LD_PRELOAD": "", "KOTA": "Solo"}})
    inside = Inside(stack, client, job)
    await_log(client, job, "Serving HTTP")
    of_session = inside.output(f"sh {stack.exposed}/facts")
    assert "KOTA=Solo" in of_session
    forward, port = inside.forward(f"forward-{job.id}", 8000)
    assert httpx.get(f"http://127.0.0.1:{port}/facts", **PLAIN_HTTP).text == of_session
    on_terminal = inside.exec("sh", "-c", "tty; grep SigIgn /proc/self/status", options=["-t"])
    terminal, _, ignored = on_terminal.stdout.split()
    assert (terminal, int(ignored, 16) % 2**31) == ("/dev/pts/0", 0)  # The rest are libc's own.

    session = stack.spawn(f"shell-{job.id}", "exec", job.id, "--", "sleep", "999", env=inside.env)
    eventually(lambda: "sleep" in inside.output("cat /proc/*/comm 2>/dev/null; true"))
    client.cancel(job.id)
    assert client.wait(job.id).gpu_seconds > 0
    assert (session.process.wait(180) != 0, forward.process.wait(180)) == (True, 0)
    assert "Traceback" not in log_of(client, job)


@pytest.mark.runtime("sandbox")
def test_stacks_and_top_see_into_a_confined_job(stack):
    client = stack.customer()
    script = "import os, signal\nheld = b'x' * 2**26\n"
    script += "def hold(): os.fork() or signal.pause(); print('pid', os.getpid()); signal.pause()\n"
    job = client.submit({"command": ["python", "-Sc", script + "hold()"], "memory": "512MiB"})
    env = Inside(stack, client, job).env
    [pid] = await_log(client, job, r"pid (\d+)")
    [group] = json.loads(gardu("stacks", job.id, "--json", **env).stdout)["groups"]
    assert group["members"][0] == {"node": 0, "rank": None, "pid": int(pid)}
    assert (len(group["members"]), group["threads"][0]["frames"][0]["function"]) == (2, "hold")
    table = gardu("top", job.id, **env)
    heading, row = table.stdout.splitlines()
    assert (table.returncode, "GPU" in heading, " / 512 MiB" in row) == (0, False, True)
    client.cancel(job.id)
    client.wait(job.id)
