"""`gardu exec`, `ssh`, `forward`, `stacks` and `top`. Each runtime has a test of its own."""

import json
import os
import pty
import random
import re
import select
import signal
import socket
import subprocess
import termios

import pytest

from tests.support.inside import Inside
from tests.support.jobs import await_log, log_of
from tests.support.processes import GARDU, clean_env, eventually, gardu, is_alive
from tests.support.stacks import Embedded

DATA = random.Random(1).randbytes(3 * 2**20)
# Answers with what it was sent, backwards, once that has ended.
REVERSER = """
import socket
server = socket.create_server(("127.0.0.1", 0))
print("port", server.getsockname()[1])
while True:
    with server.accept()[0] as client:
        client.sendall(client.makefile("rb").read()[::-1])
"""
# Two ranks on each node, each with a child. Rank 2 waits elsewhere, in a function with a bad name.
RANKS = """
for n in 0 1; do RANK=$((NODE_RANK * 2 + n)) python -S ranks.py & done
n=0; while [ $NODE_RANK = 0 ]; do
  n=$((n + 1)); echo "{\\"step\\": $n}" >> $GARDU_PROGRESS_FILE; sleep 0.2
done
wait
"""
RANK = """
import os, signal
def all_reduce(): print(f"waits {os.getpid()};"); signal.pause()
def load(): print(f"waits {os.getpid()};"); signal.pause()
load.__code__ = load.__code__.replace(co_qualname="load\\x1b[2J\\nAll agree")
os.fork() or signal.pause()
load() if os.environ["RANK"] == "2" else all_reduce()
"""


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    with Embedded(tmp_path_factory.mktemp("access"), nodes=0, node_dead_seconds=600) as stack:
        stack.join("a"), stack.join("b")
        yield stack
        stack.assert_sound()


@pytest.fixture(scope="module")
def client(embedded):
    return embedded.customer()


@pytest.fixture(scope="module")
def inside(embedded, client):
    client.set_secret("TOKEN", "rahasia besar")
    spec = {"nodes": 2, "env": {"KOTA": "Bandung 'x'"}, "secrets": ["TOKEN"]}
    job = client.submit({"command": ["python", "-c", REVERSER], **spec})
    yield Inside(embedded, client, job)
    assert "Traceback" not in log_of(client, job)
    client.cancel(job.id)


def reversed_through(port, data):
    with socket.create_connection(("127.0.0.1", port), timeout=180) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile("rb") as answer:
            return answer.read()


def test_exec_passes_arguments_streams_and_status_through(inside):
    script = 'cat; echo "$NODE_RANK $KOTA $TOKEN $1"; '
    script += '[ "$PWD" = "$GARDU_WORK_DIR" ] && echo é >&2; exit 7'
    done = inside.exec("sh", "-c", script, "sh", "$HOME; `x` *", node=1, stdin="in\n")
    assert done.stdout == "in\n1 Bandung 'x' rahasia besar $HOME; `x` *\n"
    assert (done.returncode, done.stderr) == (7, "é\n")
    assert inside.exec("sh", "-c", "kill -9 $$").returncode == 137
    assert inside.exec("no-such-program").returncode == 127
    assert inside.exec("tty", options=["-t"]).stdout.startswith("/dev/pts/")
    wrong = inside.exec("true", node=2)
    assert (wrong.returncode, wrong.stderr) == (2, "error: node: the job has nodes 0 to 1\n")


def test_a_shell_has_a_terminal_with_its_size_and_ctrl_c(inside):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (33, 111))
    before, seen = termios.tcgetattr(theirs), bytearray()
    command, env = [*GARDU, "ssh", inside.job.id], clean_env(**inside.env)
    shell = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env)

    def shows(keys, text):
        os.write(ours, keys)
        if select.select([ours], [], [], 0.5)[0]:
            seen.extend(os.read(ours, 2**16))
        return text in seen

    try:
        eventually(lambda: termios.tcgetattr(theirs) != before, "raw mode")
        eventually(lambda: shows(b"stty size\r", b"33 111"))
        termios.tcsetwinsize(ours, (44, 122))
        shell.send_signal(signal.SIGWINCH)
        eventually(lambda: shows(b"stty size\r", b"44 122"))
        os.write(ours, b"sh -c 'echo $((6 * 7))s; exec sleep 999'\r")
        eventually(lambda: shows(b"", b"42s"))
        eventually(lambda: shows(b"\x03", b"^C"))
        eventually(lambda: shows(b"exit 5\r", b"never") or shell.poll() is not None)
        assert (shell.returncode, termios.tcgetattr(theirs)) == (5, before)
    finally:
        shell.kill()
        os.close(ours), os.close(theirs)


def test_openssh_scp_and_rsync_work_as_they_are(inside, client, tmp_path, monkeypatch):
    (tmp_path / "typer.py").write_text("raise SystemExit(1)")  # It must not be imported.
    monkeypatch.chdir(tmp_path)
    config, host = inside.write_ssh_config(tmp_path / "config"), inside.job.id
    assert client.key not in config.read_text()
    (tmp_path / "tree/deep").mkdir(parents=True)
    (tmp_path / "tree/deep/data").write_bytes(DATA)
    inside.openssh("scp", "-F", config, "-r", tmp_path / "tree", f"{host}-1:~/")
    inside.openssh("rsync", "-ae", f"ssh -F {config}", f"{host}-1:tree/", tmp_path / "back")
    assert (tmp_path / "back/deep/data").read_bytes() == DATA
    # As VS Code does: a script on standard input, which leaves a server running, and then a port.
    script = b'nohup sleep 999 >/dev/null 2>&1 &\necho $! $NODE_RANK "$KOTA"\n'
    pid, rest = inside.openssh("ssh", "-F", config, "-T", host, stdin=script).split(maxsplit=1)
    assert rest == b"0 Bandung 'x'\n"
    [port] = await_log(client, inside.job, r"node 0\] port (\d+)")
    through = "-W", f"127.0.0.1:{port}"
    assert inside.openssh("ssh", "-F", config, *through, host, stdin=DATA) == DATA[::-1]
    assert is_alive(int(pid))


def test_forward_leads_only_to_the_jobs_own_port_and_a_revoked_key_loses_everything(
    embedded, client, inside
):
    key = client.create_key("laptop")
    own = Inside(embedded, client, inside.job, key.api_key)
    [port] = await_log(client, inside.job, r"node 1\] port (\d+)")
    forward, local = own.forward("forward", port, node=1)
    assert [reversed_through(local, data) for data in (DATA, b"")] == [DATA[::-1], b""]
    # These nodes share the machine's network, on which the API listens too.
    astray, local = own.forward("astray", embedded.port)
    with pytest.raises(OSError):  # noqa: PT011 - the reset may meet any of its calls
        reversed_through(local, b"GET / HTTP/1.0\r\n\r\n")
    assert f"nothing in the job listens on port {embedded.port}" in astray.log_file.read_text()

    line = "echo pid $$; exec sleep 999"
    session = embedded.spawn("session", "exec", own.job.id, "--", "sh", "-c", line, env=own.env)
    pid = session.until(lambda: session.log_file.read_text().split()[1:], "the session")[0]
    client.revoke_key(key.id)
    assert [one.process.wait(180) for one in (forward, astray, session)] == [3, 3, 3]
    eventually(lambda: not is_alive(int(pid)), "the end of its command")


def test_the_way_in_outlasts_the_agent_and_ends_with_the_job(embedded, client):
    job = client.submit({"command": "until [ -e done ]; do sleep 0.05; done"})
    inside = Inside(embedded, client, job)
    pid = inside.output("setsid sleep 999 >/dev/null 2>&1 & echo $!")
    forward, _ = inside.forward("until-the-end", 80)
    [name] = client.job(job.id).attempts[0].nodes
    embedded.services[name].kill()
    embedded.services[name].start()
    eventually(lambda: inside.exec("touch", "again").returncode == 0)
    inside.exec("mv", "again", "done")
    assert (client.wait(job.id).state, forward.process.wait(180)) == ("succeeded", 0)
    assert not is_alive(int(pid))
    late = inside.exec("true")
    assert (late.returncode, "The job has ended" in late.stderr) == (1, True)


def test_stacks_and_top_look_at_every_node_and_name_a_silent_one(embedded, client, tmp_path):
    (tmp_path / "ranks.py").write_text(RANK)
    spec = {"name": "ranks", "nodes": 2, "memory": "600MiB", "cpus": 0.25}
    job = client.submit({"command": RANKS, "code": client.upload_code(tmp_path).id, **spec})
    env = Inside(embedded, client, job).env
    pids = await_log(client, job, r"waits (\d+);", 4)

    shown = gardu("stacks", "ranks", **env)
    assert shown.stdout.startswith("Ranks 0-1, 3 on nodes 0-1, innermost call first:\n"), shown
    assert "    load\ufffd[2J\ufffdAll agree (ranks.py:4)\n" in shown.stdout
    assert shown.stdout.endswith("\n\nThe odd one is rank 2 on node 1.\n")

    def figures():
        nodes = json.loads(gardu("top", "ranks", "--json", **env).stdout)["nodes"]
        return (nodes[0]["progress"] or {}).get("steps_per_second") and nodes

    first, second = eventually(figures, "a step rate")
    assert (first["cpus"], first["memory_bytes"], first["gpus"]) == (0.25, 600 * 2**20, [])
    assert (first["memory_used_bytes"] > 2**20, second["progress"]) == (True, None)

    silent = embedded.services[client.job(job.id).attempts[0].nodes[1]].process
    screen, terminal = pty.openpty()
    seen, command = bytearray(), [*GARDU, "top", job.id]

    def shows(pattern):
        if select.select([screen], [], [], 0.5)[0]:
            seen.extend(os.read(screen, 2**16))
        return re.search(pattern, seen, re.DOTALL)

    silent.send_signal(signal.SIGSTOP)
    env_of_terminal = clean_env(**env, TERM="xterm", COLUMNS=120, LINES=24)
    top = subprocess.Popen(command, stdout=terminal, stderr=terminal, env=env_of_terminal)
    try:
        try:
            late = json.loads(gardu("stacks", job.id, "--timeout=1", "--json", **env).stdout)
            assert late["unread"][-1]["problem"] == "it did not answer within 1 s"
            eventually(lambda: shows(rb"(\n0 [^\n]*/ 600 MiB.*Node 1: .*){2}"), "two tables")
        finally:
            silent.send_signal(signal.SIGCONT)
        eventually(lambda: shows(rb"\n1 [^\n]*/ 600 MiB"), "the node's return")
        assert all(is_alive(int(pid)) for pid in pids)
        client.cancel(job.id)
        eventually(lambda: shows(b"has ended\\.") and top.poll() is not None, "its end")
        assert top.returncode == 0
    finally:
        top.kill(), top.wait()
        os.close(screen), os.close(terminal)


@pytest.mark.parametrize("ports", ["80:0", "a", "1:2:3", "70000", "8080:"])
def test_a_mistyped_port_is_named(ports):
    refused = gardu("forward", "job_1", ports)
    assert (refused.returncode, f"{ports!r} is not LOCAL:REMOTE" in refused.stderr) == (2, True)
