"""From the start of POST /v1/jobs to the job's first instruction, on an idle embedded platform.

The job is `date +%s%N` in a shell, on the clock that the POST was timed with. Jobs are a random
pause apart, so a timer that hid between submit and start would show.
"""

import random
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.stacks import Embedded

WARM_UPS, RUNS = 3, 40
TARGET_MS = 100


def start_ms(client, nodes, **spec):
    time.sleep(random.uniform(0.3, 0.8))
    before_ns = time.time_ns()
    job = client.submit({"command": "date +%s%N", "nodes": nodes, **spec})
    lines = "".join(client.logs(job.id, follow=True)).splitlines()
    lines = [line for line in lines if "[gardu]" not in line]
    return (max(int(line.split()[-1]) for line in lines) - before_ns) / 1e6


def main():
    with tempfile.TemporaryDirectory() as folder, Embedded(Path(folder)) as stack:
        client = stack.customer()
        for nodes in (1, 2):
            times = [start_ms(client, nodes) for _ in range(WARM_UPS + RUNS)][WARM_UPS:]
            median, slow = statistics.median(times), statistics.quantiles(times, n=20)[-1]
            verdict = "met" if median <= TARGET_MS else "MISSED"
            print(f"{nodes} node(s): median {median:.0f} ms ({verdict}), p95 {slow:.0f} ms")


if __name__ == "__main__":
    main()
