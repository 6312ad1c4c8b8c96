"""What the sections share: data, platforms, timed commands and verdicts."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.support.processes import GARDU, clean_env
from tests.support.servers import Seaweed
from tests.support.stacks import Embedded

GB = 10**9
SMALL_BYTES = 4096
STORES = "a folder", "SeaweedFS"
_FILES_IN_A_FOLDER = 1000
_AS_FOR_A_USER = {"PYTHONPATH": ""}  # Without the tests' own tuning of the garbage collector.
# From a small process, since a child's peak starts at its parent's.
_TIMER = """import resource, subprocess, sys, time
began = time.monotonic()
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.monotonic() - began, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6)"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float


def report(figure, is_met):
    print(f"  {figure} ({'met' if is_met else 'MISSED'})", flush=True)


def write_files(folder, count, size_bytes):
    """Random bytes, so that nothing can be compressed or stored only once."""
    for number in range(count):
        inner = folder / str(number // _FILES_IN_A_FOLDER)
        if number % _FILES_IN_A_FOLDER == 0:
            inner.mkdir(parents=True)
        with (inner / str(number)).open("wb") as file:
            for start in range(0, size_bytes, 10**7):
                file.write(os.urandom(min(10**7, size_bytes - start)))
    return folder


@contextmanager
def platform(parent, store=STORES[0]):
    """An embedded platform with no node yet, and a customer. Its data goes with it."""
    with ExitStack() as exits:
        folder, settings = Path(exits.enter_context(tempfile.TemporaryDirectory(dir=parent))), {}
        folder.chmod(0o755)
        if store == "SeaweedFS":
            (folder / "weed").mkdir()
            settings["store"] = exits.enter_context(closing(Seaweed(folder / "weed"))).url
        stack = Embedded(folder, nodes=0, **settings)
        stack.is_cold = True  # A fork would begin with its parent's memory.
        stack.env |= _AS_FOR_A_USER
        exits.enter_context(stack)
        yield stack, stack.customer()


def add_node(stack, *, is_shared, runtime="process"):
    options = {} if is_shared else {"shared-dir": None}
    return stack.join("node", runtime=runtime, env=_AS_FOR_A_USER, **options)


def timed(command, **env):
    os.sync()  # So that it does not pay for what was written before it.
    timer = [sys.executable, "-S", "-c", _TIMER, *map(str, command)]
    printed = subprocess.run(
        timer, env=clean_env(**env, **_AS_FOR_A_USER), capture_output=True, text=True
    )
    assert printed.returncode == 0, printed.stderr
    return Cost(*map(float, printed.stdout.split()[-3:]))


def volume_cp(stack, client, source, target):
    command = [*GARDU, "volume", "cp", source, target]
    return timed(command, GARDU_URL=stack.url, GARDU_API_KEY=client.key)


def peak_mb(service):
    status = Path(f"/proc/{service.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e6
