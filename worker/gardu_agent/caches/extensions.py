"""Finds the builds of `torch.utils.cpp_extension` that a later job must not be given."""

import os
import re
from pathlib import Path

from gardu_agent.storage import file_tree

_MOST_BUILD_FILE_BYTES = 2**20
# Paths that hold other files in each job.
_JOBS_OWN_FILES = re.compile(rb"(\s|-I)'?/gardu/(?!caches/|packages/)|/volumes/")


def remove_unusable(folder: Path) -> None:
    """No job may be using the folder."""
    for name in file_tree.names_in(folder):
        build = folder / name
        if build.is_symlink():
            continue
        # torch would wait for ever for the lock of a build that was killed.
        is_unfinished = os.path.lexists(build / "lock")
        # ninja goes by times, so it would miss a changed source that is older than the build.
        rules = file_tree.read_from(build / "build.ninja", 0, _MOST_BUILD_FILE_BYTES)
        if is_unfinished or _JOBS_OWN_FILES.search(rules):
            file_tree.remove(build)
