"""A two-node training loses a node, with default settings and a spare node.

It measures the time from the kill to the new attempt's start, and sets the bill beside that of an
undisturbed run plus one start-up.
"""

import re
import tempfile
import time
from pathlib import Path

from tests.support.jobs import log_of
from tests.support.processes import ROOT, eventually
from tests.support.stacks import PRICE_IDR, Embedded

TARGET_SECONDS = 20
KILL_AT_STEP = 55


def weights(client, job):
    return set(re.findall(r"weights (\w+)", log_of(client, job)))


def main(stack):
    agents = {name: stack.join(name, slots=1) for name in "abc"}
    client = stack.customer()
    spec = {
        "command": "torchrun train.py",
        "nodes": 2,
        "code": client.upload_code(ROOT / "examples/resumable").id,
        "env": {"STEP_SECONDS": 0.2, "SAVE_EVERY": 20},
    }
    calm = client.wait(client.submit(spec).id)

    job = client.submit(spec)
    eventually(lambda: (client.job(job.id).progress or {"step": 0})["step"] >= KILL_AT_STEP)
    victim = agents[client.job(job.id).attempts[0].nodes[1]]
    killed_at = time.time()
    victim.kill(with_descendants=True)
    job = client.wait(job.id)

    seconds = job.attempts[1].started_at.timestamp() - killed_at
    print(
        f"kill to new start: {seconds:.1f} s ({'met' if seconds <= TARGET_SECONDS else 'MISSED'})"
    )
    print(f"same weights: {weights(client, job) == weights(client, calm)}")
    start_up_idr = round(calm.goodput.starting_seconds * 2 * PRICE_IDR / 3600)
    paid_idr = job.cost_idr - job.refunded_idr
    verdict = "met" if paid_idr <= calm.cost_idr + start_up_idr else "MISSED"
    print(f"paid Rp{paid_idr} after Rp{job.refunded_idr} refunded ({verdict})")
    print(f"undisturbed Rp{calm.cost_idr}, and one start-up Rp{start_up_idr}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Embedded(Path(folder), nodes=0) as embedded:
        main(embedded)
