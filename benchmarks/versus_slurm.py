"""Gardu beside tuned Slurm, one after the other, each on two nodes of eight slots. It needs root.

`races.py` has the method. Gardu has the `process` runtime, its default settings and the Python
client, and its databases write through to the disk. Slurm is the testbed's, which schedules as
soon as its queue changes, and keeps no accounts.
"""

import json
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

from benchmarks import races
from tests.support.servers import Postgres
from tests.support.stacks import Embedded, Separate
from tests.testbeds import slurm_cluster
from tests.testbeds.testbed import Testbed

CREDIT_IDR = 10**10
SET_UPS = "embedded", "PostgreSQL + Redis"


class Gardu:
    def __init__(self, stack):
        self._stack, self._own = stack, threading.local()
        self._client, self._succeeded = stack.customer(CREDIT_IDR), 0

    def submit(self, line):
        if not hasattr(self._own, "client"):
            self._own.client = self._stack.client(self._client.key)
        self._own.client.submit({"command": line})

    def await_successes(self, count):
        client = self._client
        while next(client.jobs(state="queued", limit=1), None) or client.wallet().held_idr:
            time.sleep(0.1)
        ended, self._succeeded = time.monotonic(), self._succeeded + count
        jobs = list(client.jobs(state="succeeded"))
        assert len(jobs) == self._succeeded
        assert all(job.cost_idr for job in jobs)
        assert client.wallet().balance_idr == CREDIT_IDR - sum(job.cost_idr for job in jobs)
        return ended


@contextmanager
def platform(set_up, nodes=2, **settings):
    with tempfile.TemporaryDirectory() as folder:
        if set_up == "embedded":
            with Embedded(Path(folder), nodes, 8, **settings) as stack:
                yield stack
        else:
            with (
                closing(Postgres()) as postgres,
                Separate(Path(folder), postgres, nodes, 8, **settings) as stack,
            ):
                yield stack


def main():
    with Testbed() as testbed:
        slurm_cluster.start(testbed)
        slurm = json.loads(testbed.run(sys.executable, races.__file__).stdout)
    print("Slurm:", {race: round(figure, 1) for race, figure in slurm.items()})
    for set_up in SET_UPS:
        with platform(set_up) as stack:
            own = races.run_all(Gardu(stack))
            stack.assert_sound()
        print(f"Gardu, {set_up}:", {race: round(figure, 1) for race, figure in own.items()})
        for name, figure, target in (
            ("times as fast to start", slurm["start_ms"] / own["start_ms"], 4),
            ("times the jobs/s", own["jobs_per_s"] / slurm["jobs_per_s"], 1.5),
            ("submits/s", own["submits_per_s"], 100),
        ):
            print(f"  {figure:.1f} {name} (target {target}{', MISSED' * (figure < target)})")


if __name__ == "__main__":
    main()
