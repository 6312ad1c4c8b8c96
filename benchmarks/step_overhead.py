"""A training step under Gardu beside the same step under bare torchrun.

A shared machine's speed drifts by more than the effect, so the two runs are alive together and take
turns of three steps. During the bare run's turns the platform and its agent are frozen, so all
that they do falls in the other's turns. The script is the same, and reports after every step.
A second pass freezes only the agent, since in production the server is on another machine.
"""

import socket
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.support.processes import Service, clean_env, free_port
from tests.support.stacks import Embedded

PAIRS, TURNS = 4, 130
TARGET_PERCENT = 1
SCRIPT = """
import socket, sys, time, torch
from gardu.train import report_progress
torch.distributed.init_process_group("gloo")
layers = [torch.nn.Linear(256, 256) for _ in range(4)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer, inputs, step = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(1024, 256), 0
referee = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
while referee.recv(1):
    began = time.perf_counter()
    for step in range(step + 1, step + 4):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
        report_progress(step)
    referee.send(str((time.perf_counter() - began) / 3).encode())
torch.distributed.destroy_process_group()
"""


def step_seconds(run, frozen=()):
    for process in frozen:
        process.suspend()
    try:
        run.send(b".")
        return float(run.recv(100))
    finally:
        for process in frozen:
            process.resume()


def one_pair(folder, with_server):
    """The step times of each turn, bare and under Gardu, after some turns to warm up."""
    code = folder / "code"
    code.mkdir()
    (code / "train.py").write_text(SCRIPT)
    with ExitStack() as exits:
        referee = exits.enter_context(socket.create_server(("127.0.0.1", 0)))
        referee.settimeout(120)
        script = ["train.py", str(referee.getsockname()[1])]
        stack = exits.enter_context(Embedded(folder, nodes=1))
        up = stack.services["up"]
        platform = up.descendants() + [psutil.Process(up.process.pid)] * with_server
        client = stack.customer()
        client.submit({"command": ["torchrun", *script], "code": client.upload_code(code).id})
        managed = exits.enter_context(referee.accept()[0])

        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master-port={free_port()}"]
        env = clean_env(OMP_NUM_THREADS=1, GLOO_SOCKET_IFNAME="lo")
        exits.callback(Service([*torchrun, *script], folder / "bare.log", cwd=code, env=env).stop)
        bare = exits.enter_context(referee.accept()[0])
        return [(step_seconds(bare, platform), step_seconds(managed)) for _ in range(TURNS + 9)][9:]


def measure(with_server):
    turns = []
    for _ in range(PAIRS):
        with tempfile.TemporaryDirectory() as folder:
            turns += one_pair(Path(folder), with_server)
    bare_ms, managed_ms = (statistics.mean(times) * 1000 for times in zip(*turns, strict=True))
    percents = [100 * (managed - bare) * 1000 / bare_ms for bare, managed in turns]
    percent, margin = statistics.mean(percents), 2 * statistics.stdev(percents) / len(turns) ** 0.5
    verdict = "met" if percent <= TARGET_PERCENT else "MISSED"
    print(f"bare {bare_ms:.2f} ms a step, under Gardu {managed_ms:.2f} ms")
    print(f"difference {percent:+.1f}%, give or take {margin:.1f} ({verdict})")


if __name__ == "__main__":
    print("the whole platform")
    measure(with_server=True)
    print("the node's part alone")
    measure(with_server=False)
