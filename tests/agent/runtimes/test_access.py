"""A session is confined exactly as the job's own command is."""

import httpx

from tests.support.inside import Inside
from tests.support.jobs import await_log, log_of
from tests.support.processes import NO_CERTIFICATES, eventually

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
    assert httpx.get(f"http://127.0.0.1:{port}/facts", verify=NO_CERTIFICATES).text == of_session
    on_terminal = inside.exec("sh", "-c", "tty; grep SigIgn /proc/self/status", options=["-t"])
    terminal, _, ignored = on_terminal.stdout.split()
    assert (terminal, int(ignored, 16) % 2**31) == ("/dev/pts/0", 0)  # The rest are libc's own.

    session = stack.spawn(f"shell-{job.id}", "exec", job.id, "--", "sleep", "999", env=inside.env)
    eventually(lambda: "sleep" in inside.output("cat /proc/*/comm 2>/dev/null; true"))
    client.cancel(job.id)
    assert client.wait(job.id).gpu_seconds > 0
    assert (session.process.wait(180) != 0, forward.process.wait(180)) == (True, 0)
    assert "Traceback" not in log_of(client, job)
