"""The three races against Slurm, each run the same way for any contestant.

A contestant submits a one-slot shell job, and can wait until every job has ended. As a script, this
runs them on the Slurm that its environment names, and prints the figures as JSON.
"""

import json
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

START_JOBS, BURST_JOBS, CLIENTS, JOBS_PER_CLIENT = 15, 200, 8, 100


def start_ms(contestant):
    """On an idle fleet. The pauses spread the submits evenly over any timer of up to 3 s."""
    times = []
    with tempfile.TemporaryDirectory() as folder:
        for number in range(START_JOBS):
            time.sleep(3 * (number * 0.618 % 1))
            stamp, began_ns = Path(folder, str(number)), time.time_ns()
            contestant.submit(f"date +%s%N > {stamp}")
            while not stamp.exists():
                time.sleep(0.05)
            contestant.await_successes(1)
            times.append((int(stamp.read_text()) - began_ns) / 1e6)
    return statistics.median(times)


def jobs_per_s(contestant):
    """From one client's first submit to the last job's end."""
    began = time.monotonic()
    for _ in range(BURST_JOBS):
        contestant.submit("true")
    return BURST_JOBS / (contestant.await_successes(BURST_JOBS) - began)


def submits_per_s(contestant):
    """The jobs start and end meanwhile, on the same cores."""
    jobs, began = CLIENTS * JOBS_PER_CLIENT, time.monotonic()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(contestant.submit, ["true"] * jobs))
    return jobs / (time.monotonic() - began)


def run_all(contestant):
    for _ in range(3):  # The first jobs after a start are slower.
        contestant.submit("true")
        contestant.await_successes(1)
    return {race.__name__: race(contestant) for race in (start_ms, jobs_per_s, submits_per_s)}


class Slurm:
    def __init__(self):
        self._completed = 0

    def submit(self, line):
        command = ["sbatch", "--gres=gpu:1", "--output=/dev/null", "--wrap", line]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def await_successes(self, count):
        while self._jobs():
            time.sleep(0.1)
        ended, self._completed = time.monotonic(), self._completed + count
        assert len(self._jobs("--states=COMPLETED")) == self._completed
        return ended

    def _jobs(self, *which):
        return subprocess.check_output(["squeue", "--noheader", "--format=%i", *which]).split()


if __name__ == "__main__":
    print(json.dumps(run_all(Slurm())))
