"""Gives an attempt its organisation's cached folders. These run in a thread, off the meter.

A job with a scratch disk sees each through an overlay, so what it adds is within its limit until
it ends. Any other job writes to the folder itself.
"""

import functools
import hashlib
import os
import platform
import sys
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from gardu_agent.caches import extensions
from gardu_agent.context import AttemptContext
from gardu_agent.storage import folder_changes
from gardu_agent.storage.cache import Cache
from gardu_agent.storage.folder_cache import CachedFolder
from gardu_agent.storage.workspace import make_own

# The kinds of folder. The last two are a recipe's.
DOWNLOADS, KERNELS, EXTENSIONS = "downloads", "kernels", "extensions"
MODEL, TOKENS = "model", "tokens"

# Links at the libraries' default places. Variables would override a script's own HF_HOME, and the
# whole of HF_HOME would pass the token of `hf auth login` on to other members' jobs.
_LINKS_IN_HOME = {
    "hub": Path(".cache/huggingface/hub"),
    "datasets": Path(".cache/huggingface/datasets"),
    "torch": Path(".cache/torch/hub"),
}
# Compilers record absolute paths, so they need a place that is the same in every job. Each
# variable comes with its folder, and with the more general one by which a job may move it.
_VARIABLES = {
    "TORCHINDUCTOR_CACHE_DIR": (KERNELS, "inductor", None),
    "TRITON_CACHE_DIR": (KERNELS, "triton", "TRITON_HOME"),
    "TORCH_EXTENSIONS_DIR": (EXTENSIONS, "", "XDG_CACHE_HOME"),
}


def lend_defaults(context: AttemptContext, *, with_downloads: bool) -> None:
    cache = context.node.warm_cache
    if not cache.limit_bytes:
        return
    try:
        software = _software(context)
        lend(context, cache, KERNELS, software)
        confine(context, KERNELS)
        # Two jobs that built different sources under one name would each load either result.
        built = lend(context, cache, EXTENSIONS, software, is_exclusive=True)
        extensions.remove_unusable(built.files)
        confine(context, EXTENSIONS)
        if with_downloads:
            lend(context, cache, DOWNLOADS)
            confine(context, DOWNLOADS)
            _link_downloads(context)
    except OSError as error:
        for kind in (KERNELS, EXTENSIONS, DOWNLOADS):
            give_back(context, kind)
        context.note(f"Downloads and compiled code are not cached: {error.strerror}.")


def lend(
    context: AttemptContext, cache: Cache, kind: str, key: str = "", *, is_exclusive: bool = False
) -> CachedFolder:
    """Mount the folder itself. Each `key` has a folder of its own."""
    job, links = context.assignment, context.workspace.cache_leases
    name = f"{kind}-{hashlib.sha256(key.encode()).hexdigest()[:16]}" if key else kind
    holder = context.node.container_name(job.attempt_id)
    lease = cache.folders.lease(job.org_id, name, holder, is_exclusive=is_exclusive)
    links.mkdir(exist_ok=True)
    (links / kind).symlink_to(lease)
    folder = CachedFolder.of_lease(lease)
    make_own(folder.files, context.node.runtime.job_user)
    context.add_mount(folder.files, mount_name(kind))
    return folder


def confine(context: AttemptContext, kind: str) -> None:
    """From now on, what the job writes there goes to its scratch disk, if it has one."""
    disk, name = context.workspace.disk, mount_name(kind)
    if not disk.exists():
        return
    source = context.mounts[name].source
    if folder_changes.has_files(source):
        source = disk.add_overlay(layer_name(kind), source)
    else:  # A mount would only slow the start.
        source = disk.changes_of(layer_name(kind))
        make_own(source, context.node.runtime.job_user)
    context.add_mount(source, name)


def give_back(context: AttemptContext, kind: str) -> None:
    context.mounts.pop(mount_name(kind), None)
    link = context.workspace.cache_leases / kind
    with suppress(OSError):
        link.readlink().unlink()
    with suppress(OSError):
        link.unlink()


def mount_name(kind: str) -> str:
    return f"caches/{kind}"


def layer_name(kind: str) -> str:
    return f"cache-{kind}"


def variables(context: AttemptContext, already_set: Container[str]) -> dict[str, str]:
    """`already_set` are the names in the job's `env` and in its image."""
    found = {}
    for name, (kind, part, general_name) in _VARIABLES.items():
        is_chosen = name in already_set or (general_name and general_name in already_set)
        if mount_name(kind) in context.mounts and not is_chosen:
            found[name] = str(context.mounts[mount_name(kind)].target / part)
    return found


def _software(context: AttemptContext) -> str:
    """What was compiled suits only the same programs and the same kind of machine."""
    node, packages = context.node, context.workspace.packages_link
    python = context.image or (sys.prefix, sys.version)
    key = packages.readlink().name.partition("-")[0] if packages.is_symlink() else None
    installed = key or context.assignment.requirements, context.software, context.assignment.setup
    place = platform.machine(), _cpu_features(), node.inventory.gpu_type, node.runtime.has_own_files
    return repr((python, installed, place))


@functools.cache
def _cpu_features() -> list[str]:
    """Inductor compiles with -march=native."""
    with open("/proc/cpuinfo") as lines:
        return next((line.split() for line in lines if line.startswith(("flags", "Features"))), [])


def _link_downloads(context: AttemptContext) -> None:
    mount, user = context.mounts[mount_name(DOWNLOADS)], context.node.runtime.job_user
    home = context.workspace.home
    for part, link in _LINKS_IN_HOME.items():
        folder_changes.make_folders(mount.source, Path(part), user)
        # A package's build may have put something of its own there.
        with suppress(FileExistsError, NotADirectoryError):
            folder_changes.make_folders(home, link.parent, user)
            with folder_changes.opened(home, *link.parent.parts) as parent:
                os.symlink(mount.target / part, link.name, dir_fd=parent)
