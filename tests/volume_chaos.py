"""`make chaos-volumes`: the model test of volumes at length, which also checks the 10 seconds."""

import argparse
import random
import shutil
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tests.support.file_model import SIZES_BYTES, Model
from tests.support.two_nodes import two_nodes

WINDOW_SECONDS = 10
LARGE_BYTES = 70 * 2**20  # Several chunks, in the lane of large files.


def play(model, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        events = [model.kill_agent, model.kill_server, model.lose_node, model.snapshot]
        events += [model.hold_files_open, model.close_files]
        model.random.shuffle(events)
        for event in events:
            for _ in range(model.random.randint(3, 30)):
                model.change(2)
                time.sleep(0.2)
            event()
    model.hold_files_open()
    model.end()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=120, help="for each mode, at least")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--mode", action="append", choices=["apart", "shared", "fuse"])
    options, worst_seconds = parser.parse_args(), 0
    for mode in options.mode or ["apart", "shared"]:
        folder = Path(tempfile.mkdtemp(prefix="gardu-chaos-"))
        folder.chmod(0o711)
        print(
            f"{mode}, seed {options.seed}; the logs stay in {folder} if a check fails", flush=True
        )
        sizes_bytes = [*SIZES_BYTES * 8, LARGE_BYTES]
        with (
            two_nodes(folder, mode) as stack,
            closing(Model(stack, folder / "model", options.seed, sizes_bytes)) as model,
        ):
            play(model, options.seconds)
        shutil.rmtree(folder)
        for name, count in sorted(model.done.items()):
            print(f"{count:8} x {name}")
        for name, seconds in sorted(model.worst_seconds.items()):
            print(f"{seconds:8.1f} s at worst: {name}", flush=True)
        # The promise is about closed files. A removal waits on purpose, and a log has an interval.
        closed = [s for name, s in model.worst_seconds.items() if name.startswith("a closed file")]
        worst_seconds = max(worst_seconds, *closed)
    if worst_seconds > WINDOW_SECONDS:
        raise SystemExit(f"A closed file took {worst_seconds:.1f} s.")
    print("All checks passed.")


if __name__ == "__main__":
    main()
