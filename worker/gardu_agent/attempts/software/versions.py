"""Which versions an attempt runs with. It reads only the names of folders."""

import os
import platform
import sys
from functools import lru_cache
from itertools import islice
from pathlib import Path

from gardu.protocol.agent import MOST_PACKAGES, Software
from gardu_agent.attempts.software.in_job.venvs import SITE, versions_in
from gardu_agent.context import AttemptContext


def of_the_agent() -> dict[str, str]:
    folders = [folder for folder in sys.path if folder.endswith("-packages")]
    return _of_folders(*((one, os.stat(one).st_mtime_ns) for one in filter(os.path.isdir, folders)))


@lru_cache(maxsize=1)
def _of_folders(*with_times: tuple[str, int]) -> dict[str, str]:
    found: dict[str, str] = {}
    for folder, _ in reversed(with_times):
        found |= versions_in(Path(folder))
    return bounded(found)


def in_layer(folder: Path) -> dict[str, str]:
    """Nothing if the job has put a link to some other place there."""
    site = folder.resolve() / SITE
    return versions_in(site) if os.path.realpath(site) == str(site) else {}


def bounded(versions: dict[str, str]) -> dict[str, str]:
    return dict(islice(sorted(versions.items()), MOST_PACKAGES))


def of_attempt(context: AttemptContext) -> Software:
    """With what the job itself has installed by now."""
    below = context.software
    if below is None:  # To ask an image would take a container's start.
        own = Software(python=platform.python_version(), inherited=of_the_agent())
        below = Software() if context.image else own
    installed = dict(below.installed)
    for name in "setup", "python":
        if name in context.mounts:
            installed |= in_layer(context.mounts[name].source)
    return below.model_copy(update={"image": context.image, "installed": bounded(installed)})
