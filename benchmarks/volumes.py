"""Staging from the node's cache, and the memory that moving a large file takes.

Each runs on an embedded platform with one node, with a folder and with SeaweedFS as its store.

Staging: a job that prints the time is given a volume of 1 GB of random bytes, twice. The figure
runs from just before the POST to that print, so it holds the whole start and not only the copying.
The store is on the same machine and its data is in memory, which flatters the first run.

Memory: `gardu volume cp` moves 5 GB of random bytes in and out. The figures are each process's
peak resident memory, as the kernel counts it. The server is all of `gardu up` but its agent.
"""

import filecmp
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from tests.support.jobs import run
from tests.support.processes import GARDU, clean_env
from tests.support.servers import Seaweed
from tests.support.stacks import Embedded

GB = 10**9
TARGET_RATIO, TARGET_MB = 10, 300
# From a small process, since a child's peak starts at its parent's.
PEAK_KIB = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def write_random(file, size_bytes):
    file.parent.mkdir(exist_ok=True)
    with file.open("wb") as out:
        for start in range(0, size_bytes, 10**7):
            out.write(os.urandom(min(10**7, size_bytes - start)))


def start_seconds(client, volume):
    before_ns = time.time_ns()
    job, log = run(client, "date +%s%N", volumes=[volume])
    assert job.state == "succeeded", log
    return (int(log.split()[-1]) - before_ns) / 1e9


def staging(client, folder, files):
    name = f"set-of-{files}"
    for number in range(files):
        write_random(folder / name / str(number), GB // files)
    client.volumes.create(name)
    client.volumes.upload(folder / name, name)
    first, second = (start_seconds(client, name) for _ in range(2))
    verdict = "met" if first / second >= TARGET_RATIO else "MISSED"
    print(f"  1 GB in {files} files: {first:.2f} s, then {second:.2f} s", end=", ")
    print(f"{first / second:.0f} times as fast ({verdict})")


def copy(stack, client, source, target):
    """The seconds that it took, and the command's peak memory in MB."""
    env, began = clean_env(GARDU_URL=stack.url, GARDU_API_KEY=client.key), time.monotonic()
    command = [sys.executable, "-S", "-c", PEAK_KIB, *GARDU, "volume", "cp", source, target]
    peak_kib = int(subprocess.check_output(command, env=env).split()[-1])
    return time.monotonic() - began, peak_kib * 1024 / 1e6


def memory(stack, client, folder):
    write_random(folder / "large", 5 * GB)
    client.volumes.create("large")
    up_s, up_mb = copy(stack, client, folder / "large", "large:/")
    down_s, down_mb = copy(stack, client, "large:/large", folder / "back")
    assert filecmp.cmp(folder / "large", folder / "back", shallow=False)
    status = Path(f"/proc/{stack.services['up'].process.pid}/status").read_text()
    server_mb = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e6
    verdict = "met" if max(up_mb, down_mb, server_mb) < TARGET_MB else "MISSED"
    print(f"  5 GB in: {up_s:.0f} s, {up_mb:.0f} MB; out: {down_s:.0f} s, {down_mb:.0f} MB", end="")
    print(f"; the server: {server_mb:.0f} MB ({verdict})")


def main():
    for store in ("a folder", "SeaweedFS"):
        with ExitStack() as exits:
            folder, settings = Path(exits.enter_context(tempfile.TemporaryDirectory())), {}
            if store == "SeaweedFS":
                (folder / "weed").mkdir()
                settings["store"] = exits.enter_context(closing(Seaweed(folder / "weed"))).url
            stack = exits.enter_context(Embedded(folder, nodes=1, **settings))
            client = stack.customer()
            print(f"In {store}:", flush=True)
            memory(stack, client, folder)
            for files in (8, 1000):
                staging(client, folder, files)


if __name__ == "__main__":
    main()
