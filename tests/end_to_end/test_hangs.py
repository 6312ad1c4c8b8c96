"""Real jobs that report no steps: a deadlock is stopped, and silent work goes on."""

import re
from itertools import product

import pytest

from tests.support.jobs import await_log, log_of
from tests.support.processes import FAST_START, eventually, program
from tests.support.stacks import Embedded

RUNTIMES = "process", "sandbox"
DEADLOCK = """
import torch
from torch import distributed
def wait_for_the_other_rank():
    distributed.recv(torch.zeros(1), 1 - distributed.get_rank())
distributed.init_process_group("gloo")
distributed.barrier()
print("joined")
wait_for_the_other_rank()
"""
# Node 0 only waits. Node 1 does each kind of work for longer than a hang takes to be seen.
SILENT = """
import os, socket, sys, threading, time
def download():
    server = socket.create_server(("127.0.0.1", 0))
    link, sender = socket.create_connection(server.getsockname()), server.accept()[0]
    return lambda: (sender.send(b"x"), link.recv(1), time.sleep(0.2))
def write():
    file = open("part", "wb", 0)
    return lambda: (file.write(b"x"), time.sleep(0.2))
def compute():
    return lambda: (sum(range(10**6)), time.sleep(0.02))
def greet(place):
    while (link := socket.socket()).connect_ex(place):
        time.sleep(0.1)
    return link
port = int(os.environ["MASTER_PORT"])
if os.environ["NODE_RANK"] == "0":
    sys.exit(len(socket.create_server(("", port)).accept()[0].recv(1)))
peer, step = greet((os.environ["MASTER_ADDR"], port)), globals()[sys.argv[1]]()
end = time.monotonic() + 11
while time.monotonic() < end:
    step()
"""


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """A region of two nodes for each runtime that needs no engine."""
    program("bwrap", "bubblewrap")
    with Embedded(tmp_path_factory.mktemp("hangs"), nodes=0, node_dead_seconds=60) as made:
        for runtime, number in product(RUNTIMES, (0, 1)):
            token = made.admin.create_join_token(region=runtime).token
            made.join(f"{runtime}-{number}", slots=6, runtime=runtime, token=token)
        yield made
        made.assert_sound()


def submit(client, folder, script, command, **spec):
    (folder / "job.py").write_text(script)
    code_id = client.upload_code(folder).id
    return client.submit(
        {"command": command, "code": code_id, "nodes": 2, "env": FAST_START, **spec}
    )


def test_a_deadlock_is_stopped_though_an_agent_restarts_and_silent_work_is_not(stack, tmp_path):
    client = stack.customer(10**9)
    silent = [
        submit(client, tmp_path, SILENT, f"python job.py {work}", hang_timeout=3, region=runtime)
        for work, runtime in product(("download", "write", "compute"), RUNTIMES)
    ]
    # This rendezvous sends a heartbeat every 5 s, and polls its store between them.
    torchrun = "torchrun --rdzv-backend=c10d --rdzv-endpoint=$MASTER_ADDR:$MASTER_PORT job.py"
    deadlock = submit(client, tmp_path, DEADLOCK, torchrun, hang_timeout=7, region="sandbox")
    await_log(client, deadlock, "joined", 2)
    assert [client.wait(job.id).state for job in silent] == ["succeeded"] * 6

    agent = stack.services["sandbox-1"]
    agent.process.kill()
    agent.process.wait()
    agent.start()
    eventually(lambda: client.job(deadlock.id).state == "failed")
    job, log = client.job(deadlock.id), log_of(client, deadlock)
    assert (job.reason.code, len(job.attempts), job.refunded_idr) == ("hung", 1, 0)
    for node in (0, 1):
        assert re.search(rf"\[node {node}\] .*wait_for_the_other_rank", log), log
