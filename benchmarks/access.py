"""The way into a sandboxed job, beside OpenSSH's own server on the same machine.

Echo: `ssh -tt HOST cat`, from writing one key to reading it back, with the real `ssh` both ways.
Port: one connection downloads from a program that only sends, through `gardu forward` and `ssh -L`.
Stall: while connections that nobody reads are open, the node must stay ready with a timeout of 3 s,
and the echo is timed again.
"""

import os
import socket
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from tests.support.inside import Inside
from tests.support.jobs import await_log
from tests.support.processes import GARDU, Service, clean_env, eventually, free_port
from tests.support.stacks import Embedded
from tests.testbeds.commands import run
from tests.worker.providers.rigs import Sshd

KEYS, DOWNLOAD_BYTES, DOWNLOADS, STALLED, STALL_SECONDS = 300, 10**9, 3, 8, 45
ECHO_TARGET_MS, PORT_TARGET_MB_PER_S = 5, 100
SOURCE = """
import socket, sys, threading
server, data = socket.create_server(("127.0.0.1", int(sys.argv[1]))), bytes(2**20)
def send(client):
    try:
        while True:
            client.sendall(data)
    except OSError:
        client.close()
print("listening", flush=True)
while True:
    threading.Thread(target=send, args=server.accept()[:1]).start()
"""


def echo_ms(ssh, env):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*ssh, "-tt", "echo ready; cat"], env=env, bufsize=0, **pipes) as session:
        session.stdout.readline()
        times = []
        for _ in range(KEYS):
            time.sleep(0.02)
            began = time.perf_counter()
            session.stdin.write(b"x")
            assert session.stdout.read(1) == b"x"
            times.append((time.perf_counter() - began) * 1000)
        session.kill()
    return statistics.median(times)


def download_mb_per_s(port):
    rates, buffer = [], bytearray(2**20)
    for _ in range(DOWNLOADS):
        with socket.create_connection(("127.0.0.1", port)) as connection:
            began, size_bytes = time.perf_counter(), 0
            while size_bytes < DOWNLOAD_BYTES:
                count = connection.recv_into(buffer)
                assert count, "the connection ended"
                size_bytes += count
            rates.append(size_bytes / 1e6 / (time.perf_counter() - began))
    return statistics.median(rates)


def with_openssh(folder, exits):
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "id")
    sshd = exits.enter_context(closing(Sshd(folder / "sshd", folder / "id")))
    ssh = ["ssh", "-F/dev/null", f"-i{folder}/id", f"-p{sshd.port}", "-oStrictHostKeyChecking=no"]
    ssh += ["-oUserKnownHostsFile=/dev/null", "127.0.0.1"]
    local, remote = free_port(), free_port()
    source = Service(["python3", "-c", SOURCE, remote], folder / "source.txt")
    exits.callback(source.stop)
    tunnel = Service([*ssh, "-vN", f"-L{local}:127.0.0.1:{remote}"], folder / "ssh.txt")
    exits.callback(tunnel.stop)
    eventually(lambda: "interactive session" in tunnel.log_file.read_text(), "ssh -L")
    return echo_ms(ssh, os.environ), download_mb_per_s(local)


def verdict(is_met):
    return "met" if is_met else "MISSED"


def main():
    with tempfile.TemporaryDirectory() as name, ExitStack() as exits:
        folder = Path(name)
        direct_ms, direct_rate = with_openssh(folder, exits)
        stack = Embedded(folder, nodes=1, runtime="sandbox", node_dead_seconds=3)
        stack.is_cold = True
        client = exits.enter_context(stack).customer()
        job = client.submit({"command": ["python", "-c", SOURCE, "8000"], "gpus_per_node": 2})
        inside = Inside(stack, client, job)
        await_log(client, job, "listening")
        for which in "first", "next":
            began = time.perf_counter()
            run(*GARDU, "exec", job.id, "--", "true", env=clean_env(**inside.env))
            print(f"The {which} gardu exec: {time.perf_counter() - began:.2f} s")

        ssh = ["ssh", "-F", inside.write_ssh_config(folder / "config"), job.id]
        own_ms = echo_ms(ssh, clean_env(**inside.env))
        is_met = own_ms - direct_ms <= ECHO_TARGET_MS
        print(f"Echo: {own_ms:.2f} ms, direct {direct_ms:.2f} ms ({verdict(is_met)})")
        _, port = inside.forward("forward", 8000)
        rate = download_mb_per_s(port)
        is_met = rate >= min(PORT_TARGET_MB_PER_S, direct_rate / 2)
        print(f"Port: {rate:.0f} MB/s, ssh -L {direct_rate:.0f} MB/s ({verdict(is_met)})")

        stalled = [socket.create_connection(("127.0.0.1", port)) for _ in range(STALLED)]
        time.sleep(STALL_SECONDS)
        stalled_ms, after = echo_ms(ssh, clean_env(**inside.env)), client.job(job.id)
        is_met = (after.state, len(after.attempts)) == ("running", 1)
        for connection in stalled:
            with connection, connection.makefile("rb") as file:
                is_met &= len(file.read(50 * 2**20)) == 50 * 2**20
        print(f"With {STALLED} stalled: echo {stalled_ms:.2f} ms; all went on ({verdict(is_met)})")


if __name__ == "__main__":
    main()
