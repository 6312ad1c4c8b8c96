"""Which versions an attempt runs with. The names of the packages' folders tell."""

import os
import platform
import sys
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

from pydantic import ValidationError

from gardu.protocol.agent import MOST_PACKAGES, Software
from gardu_agent.attempts.software import layers
from gardu_agent.attempts.software.in_job.venvs import SITE, versions_in
from gardu_agent.context import AttemptContext
from gardu_agent.storage import file_tree

MOST_FILE_BYTES = 2**20
_TIMEOUT_SECONDS = 60
_MOST_IMAGES = 100
_of_images: dict[tuple[str, str | None], Software] = {}  # By organisation and image id.


async def of_image(context: AttemptContext) -> Software:
    """Asking takes a container's start, so only an organisation's first job with it does."""
    key = context.assignment.org_id, context.image
    if key in _of_images:
        return _of_images[key]
    mounts = {name: context.mounts[name] for name in ("work", "home", "/tmp")}
    mounts[layers.TOOLS], name = layers.tools(context), ".gardu-versions"
    command = layers.install_command(context, "describe", mounts["/tmp"].target / name)
    await context.run_setup(command, {}, _TIMEOUT_SECONDS, mounts)
    said = file_tree.read_from(context.workspace.tmp / name, 0, MOST_FILE_BYTES)
    with suppress(OSError):
        (context.workspace.tmp / name).unlink()
    if len(_of_images) >= _MOST_IMAGES:
        del _of_images[next(iter(_of_images))]
    try:
        _of_images[key] = Software.model_validate_json(said)
    except ValidationError:  # It has no Python, or one before 3.7.
        _of_images[key] = Software()
    return _of_images[key]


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
    # Not by realpath, which a long chain of links makes raise. That would count as our fault.
    parts = [*reversed(Path(SITE).parents), Path(SITE)]
    if any(os.path.islink(folder / part) for part in parts):
        return {}
    return versions_in(folder / SITE)


def bounded(versions: dict[str, str]) -> dict[str, str]:
    return dict(islice(sorted(versions.items()), MOST_PACKAGES))


def of_attempt(context: AttemptContext) -> Software:
    """With what the job itself has installed by now."""
    below = context.software or Software(python=platform.python_version(), inherited=of_the_agent())
    installed = dict(below.installed)
    for name in "setup", "python":
        if name in context.mounts:
            installed |= in_layer(context.mounts[name].source)
    return below.model_copy(update={"image": context.image, "installed": bounded(installed)})
