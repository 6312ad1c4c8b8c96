"""A training step under Gardu beside the same step under bare torchrun.

The script is the same, and reports progress after every step. Runs take turns in the order ABBA,
so that a drift of the machine cancels out. During a bare run the platform is not running at all.
"""

import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.jobs import run
from tests.support.processes import clean_env, free_port
from tests.support.stacks import Embedded

PAIRS = 8
TARGET_PERCENT = 1
SCRIPT = """
import statistics, time, torch
from gardu.train import report_progress
torch.distributed.init_process_group("gloo")
layers = [torch.nn.Linear(256, 256) for _ in range(4)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer, inputs, times = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(1024, 256), []
for step in range(400):
    began = time.perf_counter()
    optimizer.zero_grad()
    model(inputs).square().mean().backward()
    optimizer.step()
    report_progress(step)
    times.append(time.perf_counter() - began)
print("step_ms", statistics.mean(times[50:]) * 1000)
torch.distributed.destroy_process_group()
"""


def bare(code):
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master-port={free_port()}"]
    env = clean_env(OMP_NUM_THREADS=1, GLOO_SOCKET_IFNAME="lo")
    return subprocess.check_output([*torchrun, "train.py"], cwd=code, env=env, text=True)


def under_gardu(code):
    with tempfile.TemporaryDirectory() as folder, Embedded(Path(folder), nodes=1) as stack:
        client = stack.customer()
        return run(client, "torchrun train.py", code=client.upload_code(code).id)[1]


def main(code):
    (code / "train.py").write_text(SCRIPT)
    times = {bare: [], under_gardu: []}
    for pair in range(PAIRS):
        for way in (bare, under_gardu) if pair % 2 else (under_gardu, bare):
            times[way].append(float(re.search(r"step_ms (\S+)", way(code))[1]))
    for way, found in times.items():
        print(
            f"{way.__name__}: median {statistics.median(found):.2f} ms a step, "
            f"from {min(found):.2f} to {max(found):.2f}"
        )
    percent = 100 * (statistics.median(times[under_gardu]) / statistics.median(times[bare]) - 1)
    print(f"difference {percent:+.1f}% ({'met' if percent <= TARGET_PERCENT else 'MISSED'})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
