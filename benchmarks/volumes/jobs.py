"""Volumes and outputs as jobs see them, on one node. Its "shared" folder is on the local disk."""

import json
import os
import shlex
import statistics
import subprocess
import threading
import time
from contextlib import closing

from benchmarks.volumes import measuring
from benchmarks.volumes.measuring import GB, SMALL_BYTES, STORES, add_node, report, volume_cp
from gardu_agent.storage.mirror.mirror import Mirror
from gardu_agent.storage.mirror.safe_folder import SafeFolder
from tests.support.jobs import await_log, run, wait_for_file
from tests.support.processes import eventually

TARGET_SHARE, TARGET_CACHED_RATIO, TARGET_GROWTH = 0.9, 10, 1.25
TARGET_FIND_SECONDS, TARGET_START_SECONDS, TARGET_SAVE_SECONDS = 1, 1, 10
MODES = {"with --shared-dir": True, "with no shared folder": False}
PYTHON = "/usr/bin/python3"  # A sandbox has it too.
_ROUNDS = 3
_READ_AND_WRITE = """import json, os, sys, time
folder, mebibytes, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
block, seconds = os.urandom(2**20), {}
def write_large():
    with open("large", "wb") as file:
        for number in range(mebibytes):
            file.write(b"%16d" % number + block[16:])
        file.flush()
        os.fsync(file.fileno())
def read_large():
    with open("large", "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        while file.read(2**20):
            pass
def write_small():
    for number in range(count):
        with open(str(number), "wb") as file:
            file.write(b"%16d" % number + block[16:4096])
def read_small():
    for number in range(count):
        with open(str(number), "rb") as file:
            file.read()
os.chdir(folder)
for step in write_large, read_large, write_small, read_small:
    began = time.monotonic()
    step()
    seconds[step.__name__] = time.monotonic() - began
print(json.dumps(seconds))"""
_WRITE_OUTPUTS = """import os, sys, time
for number in range(int(sys.argv[1])):
    with open(f"{os.environ['GARDU_OUTPUT_DIR']}/{number}", "wb") as file:
        file.write(os.urandom(4096))
print(time.time())"""


def _last_line(client, command, **spec):
    job, log = run(client, command, **spec)
    assert job.state == "succeeded", (job.reason, log)
    return log.splitlines()[-1]


def _start_seconds(client, volume):
    """From just before the POST to the job's first instruction."""
    began = time.time()
    return float(_last_line(client, "date +%s.%N", volumes=[volume]).split()[-1]) - began


def inside(folder, scale):
    """One script runs in turn in a plain folder, and in a sandboxed job's new volume.

    It writes and flushes a large file, reads that back from the disk, and then writes and reads
    small files. The agent saves them meanwhile, on the same cores, and has finished before the
    plain folder's next turn. The figures are medians of three.
    """
    sizes = [str(max(1, int(512 * scale))), str(int(5000 * scale))]
    for mode, is_shared in MODES.items():
        print(f"In a job, {sizes[0]} MiB and {sizes[1]} files of 4 KiB, {mode}:", flush=True)
        plain, in_job = [], []
        with measuring.platform(folder) as (stack, client):
            add_node(stack, is_shared=is_shared, runtime="sandbox")
            for number in range(_ROUNDS):
                place = stack.folder / f"plain-{number}"
                place.mkdir()
                os.sync()
                script = [PYTHON, "-c", _READ_AND_WRITE]
                plain.append(json.loads(subprocess.check_output([*script, place, *sizes])))
                client.volumes.create(f"v{number}")
                os.sync()
                command = f'{shlex.join(script)} "$GARDU_VOLUME_V{number}" {shlex.join(sizes)}'
                line = _last_line(client, command, volumes=[f"v{number}"])
                in_job.append(json.loads(line[line.index("{") :]))
        for step in plain[0]:
            other, own = (statistics.median(one[step] for one in runs) for runs in (plain, in_job))
            figure = f"{step}: {own:.3f} s, the plain folder {other:.3f} s, so {other / own:.0%}"
            report(figure, other / own >= TARGET_SHARE)


def many(folder, scale):
    """A new platform with a shared folder gets 10,000 files of 4 KiB, and another one 100,000.

    They are uploaded, filled into the shared folder, used by jobs and downloaded. Each process's
    peak resident memory is then compared between the two.
    """
    few, more = (_use_many(folder, int(count * scale)) for count in (10_000, 100_000))
    print("Peak memory, at ten times the files:")
    for name in few:
        is_flat = more[name] <= TARGET_GROWTH * few[name]
        report(f"{name}: {few[name]:.0f} MB, then {more[name]:.0f} MB", is_flat)


def _use_many(folder, count):
    print(f"A shared volume of {count:,} files:", flush=True)
    with measuring.platform(folder) as (stack, client):
        agent = add_node(stack, is_shared=True)
        source = measuring.write_files(stack.folder / "source", count, SMALL_BYTES)
        volume = client.volumes.create("data")
        up = volume_cp(stack, client, f"{source}/", "data:/")
        waited_seconds = _start_seconds(client, "data")  # The folder is still being filled.
        down = volume_cp(stack, client, "data:/", stack.folder / "back")
        print(f"  up: {up.seconds:.1f} s; a job started {waited_seconds:.1f} s after that", end="")
        print(f"; down: {down.seconds:.1f} s", flush=True)
        seconds = _start_seconds(client, "data")
        report(f"a later job's start: {seconds:.2f} s", seconds < TARGET_START_SECONDS)
        seconds = _arrival_seconds(stack, client)
        figure = f"from a job's closing a file to its arrival, worst of three: {seconds:.2f} s"
        report(figure, seconds < TARGET_SAVE_SECONDS)
        (source / "0/0").write_bytes(b"changed")
        seconds = volume_cp(stack, client, f"{source}/", "data:/").seconds
        assert next(client.volumes.files("data", "0/0")).size_bytes == len(b"changed")
        report(f"volume cp again, with one change: {seconds:.2f} s", seconds < TARGET_FIND_SECONDS)
        peaks = {"the client, up": up.peak_mb, "the client, down": down.peak_mb}
        peaks["the server"] = measuring.peak_mb(stack.services["up"])
        peaks["the agent"] = measuring.peak_mb(agent)
        agent.stop()
        seconds = _scan_seconds(stack.folder / "shared/volumes" / client.org_id / volume.id)
        report(f"the agent's scan, with one change: {seconds:.2f} s", seconds < TARGET_FIND_SECONDS)
    return peaks


def _arrival_seconds(stack, client):
    """The job changes a file whenever it is told to. The first time is just after its start."""
    steps = [
        f'{wait_for_file(stack.folder / f"go-{n}")}; echo >"$GARDU_VOLUME_DATA/0/new-{n}"; '
        f"echo closed-{n} $(date +%s.%N)"
        for n in range(_ROUNDS)
    ]
    command = "; ".join(["echo started", *steps, wait_for_file(stack.folder / "end")])
    job, delays = client.submit({"command": command, "volumes": ["data"]}), []
    await_log(client, job, "started")
    for number in range(_ROUNDS):
        (stack.folder / f"go-{number}").touch()
        deadline = time.monotonic() + 120
        while not client.volumes.kind_at("data", f"0/new-{number}"):
            assert time.monotonic() < deadline, "the file never arrived"
            time.sleep(0.05)
        arrived_at = time.time()
        delays.append(arrived_at - float(await_log(client, job, rf"closed-{number} (\S+)")[0]))
    (stack.folder / "end").touch()
    eventually(lambda: client.job(job.id).state == "succeeded", "the job's end")
    return max(delays)


def _scan_seconds(home):
    """The agent's own code, on its own index. It scans like this when it has no events to go by."""
    (home / "files/0/1").write_bytes(b"changed")
    index_folder = next(home.rglob("index.sqlite")).parent
    mirror = Mirror(None, "", SafeFolder(home / "files"), index_folder, threading.Event(), "")
    with closing(mirror):
        began = time.monotonic()
        found = [path for paths in mirror.differences() for path in paths]
        seconds = time.monotonic() - began
    assert "0/1" in found
    return seconds


def outputs(folder, scale):
    """A job writes its outputs as fast as it can and ends, so almost none is saved by then."""
    count = int(10_000 * scale)
    print(f"{count:,} outputs of 4 KiB, from the command's end to `succeeded`:", flush=True)
    for store in STORES:
        with measuring.platform(folder, store) as (stack, client):
            add_node(stack, is_shared=False)
            job, log = run(client, [PYTHON, "-c", _WRITE_OUTPUTS, str(count)])
            seconds = time.time() - float(log.split()[-1])
            assert job.state == "succeeded", log
            assert sum(1 for _ in client.volumes.files(f"{job.id}.outputs")) == count
        report(f"in {store}: {seconds:.1f} s", seconds < TARGET_SAVE_SECONDS)


def cached(folder, scale):
    """A job is given a read-only volume of 1 GB, twice.

    The store is on the same machine and its data is in memory, which flatters the first start.
    """
    size_bytes = int(GB * scale)
    sources = {n: measuring.write_files(folder / str(n), n, size_bytes // n) for n in (8, 1000)}
    for store in STORES:
        print(
            f"Starting on {size_bytes / GB:g} GB in {store}, and then from the cache:", flush=True
        )
        with measuring.platform(folder, store) as (stack, client):
            add_node(stack, is_shared=False)
            for count, source in sources.items():
                client.volumes.create(f"set-{count}")
                client.volumes.upload(source, f"set-{count}")
                os.sync()
                first, second = (_start_seconds(client, f"set-{count}:ro") for _ in range(2))
                figure = f"{count} files: {first:.2f} s, then {second:.2f} s"
                ratio = first / second
                report(f"{figure}, {ratio:.0f} times as fast", ratio >= TARGET_CACHED_RATIO)
