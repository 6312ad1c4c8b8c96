"""python -m benchmarks.volumes [--scale FRACTION] [SECTION...]"""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.volumes import jobs, transfers
from benchmarks.volumes.measuring import GB

SECTIONS = {
    "large": transfers.large,
    "small": transfers.small,
    "inside": jobs.inside,
    "many": jobs.many,
    "outputs": jobs.outputs,
    "cached": jobs.cached,
}
DISK_BYTES = 25 * GB  # The large file, its copy in each tool's store, one download, and drafts.


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size and count")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - SECTIONS.keys():
        parser.error(f"there is no section {min(unknown)}; choose from {', '.join(SECTIONS)}")
    if not 0.001 <= arguments.scale <= 10:
        parser.error("--scale must be from 0.001 to 10")
    needed_bytes = DISK_BYTES * arguments.scale
    if shutil.disk_usage(tempfile.gettempdir()).free < needed_bytes:
        sys.exit(f"{tempfile.gettempdir()} needs {needed_bytes / GB:.1f} GB free")
    if arguments.scale != 1:
        print(f"At a scale of {arguments.scale}. The targets are meant for a scale of 1.")
    for name in arguments.sections or SECTIONS:
        began = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="gardu-benchmark-") as folder:
            Path(folder).chmod(0o755)  # A sandboxed job is another user.
            SECTIONS[name](Path(folder), arguments.scale)
        print(f"({name} took {time.monotonic() - began:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
