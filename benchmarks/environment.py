"""What a cached environment adds to a job's start, in a sandbox, on an idle embedded platform.

The package has 5,000 files, so that work for each file would show. Each kind of job is timed in
turn with a bare one that has the same code.
"""

import statistics
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from benchmarks.start_latency import start_ms
from tests.support.stacks import Embedded
from tests.support.wheels import wheel

RUNS, FILES = 9, 5000
TARGET_MS = 1000
PROJECT = """
[project]
name = "mine"
version = "1"
requires-python = ">=3.11"
dependencies = ["large"]
[tool.uv]
no-index = true
find-links = ["wheels"]
"""
SETUP = "pip install --quiet large; echo built | tee built ~/built"
KINDS = {
    "bare": {},
    "requirements": {"requirements": ["large"]},
    "setup": {"setup": SETUP},
    "uv.lock": {"requirements": ["uv.lock"]},
    "python, requirements and setup": {
        "python": "{}.{}".format(*sys.version_info),
        "requirements": ["large"],
        "setup": SETUP,
    },
}


def write_code(folder):
    wheel(folder / "wheels", "large", 1)
    with zipfile.ZipFile(next(folder.glob("wheels/*")), "a") as made:
        for number in range(FILES):
            made.writestr(f"parts/part{number}.txt", "")
    (folder / "pyproject.toml").write_text(PROJECT)
    lock = [sys.executable, "-m", "uv", "lock", "--offline", "--quiet", "-p", sys.executable]
    subprocess.run(lock, cwd=folder, check=True)


def main():
    with tempfile.TemporaryDirectory() as name, Embedded(Path(name), 1, runtime="sandbox") as stack:
        client, code = stack.customer(), Path(name, "code")
        write_code(code)
        shared = {"code": client.upload_code(code).id}
        shared["env"] = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "wheels", "UV_OFFLINE": "1"}
        times = {kind: [] for kind in KINDS}
        for _ in range(1 + RUNS):
            for kind, spec in KINDS.items():
                times[kind].append(start_ms(client, 1, **shared, **spec))
    bare_ms = statistics.median(times.pop("bare")[1:])
    print(f"bare: median {bare_ms:.0f} ms")
    for kind, (first_ms, *cached) in times.items():
        added_ms = statistics.median(cached) - bare_ms
        verdict = "met" if added_ms < TARGET_MS else "MISSED"
        print(f"{kind}: first start {first_ms:.0f} ms, cached adds {added_ms:.0f} ms ({verdict})")


if __name__ == "__main__":
    main()
