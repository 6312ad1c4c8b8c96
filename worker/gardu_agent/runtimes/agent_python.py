"""Runs the agent's own Python inside a job, whose image may have none, or another C library.

Python is started by the node's dynamic loader with the node's libraries, so it takes nothing
from the image. A container sees those folders, read-only, below `IN_IMAGE`.
"""

import os
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from gardu_agent.storage.file_tree import outermost
from gardu_agent.storage.workspace import INSIDE

IN_IMAGE = INSIDE / "agent"
# What an image preloads may not suit the node's C library. Sessions get it back.
PRELOAD_ASIDE = 'export GARDU_PRELOAD="$LD_PRELOAD"; unset LD_PRELOAD'
_PACKAGE = Path(__file__).parents[1]
_RUN_MAIN = (
    "import importlib, os, sys; sys.path += sys.argv.pop(1).split(os.pathsep); "
    "importlib.import_module(sys.argv.pop(1)).main()"
)


class _Parts(NamedTuple):
    loader: Path
    program: Path
    libraries: list[Path]
    packages: list[Path]


@cache
def _parts() -> _Parts:
    mapped = [Path(one.path) for one in psutil.Process().memory_maps() if ".so" in one.path]
    loader = next(file for file in mapped if file.name.startswith("ld-"))
    program = Path(sys.base_prefix, "bin", "python{}.{}".format(*sys.version_info))
    packages = [Path(folder) for folder in sys.path if folder.endswith("-packages")]
    packages = list(filter(Path.is_dir, packages))
    of_python = [folder.resolve() for folder in (_standard_library(), *packages)]
    folders = {file.parent for file in mapped if not any(map(file.is_relative_to, of_python))}
    # The system's come last, as they did when the agent started.
    libraries = sorted(folders, key=lambda folder: (folder == loader.parent, folder))
    return _Parts(loader, program, libraries, packages)


def _standard_library() -> Path:
    return Path(os.__file__).parent


def paths() -> list[Path]:
    """All that it needs, with none inside another."""
    parts = _parts()
    needed = [parts.program, _standard_library(), _PACKAGE, *parts.libraries, *parts.packages]
    return outermost(sorted(needed))


def below(root: Path, path: Path) -> Path:
    return root / path.relative_to("/")


def argv(module: str, root: Path = Path("/")) -> list[str]:
    """It calls the module's `main`. `root` is where the job sees the node's files."""
    parts = _parts()

    def joined(*folders: Path) -> str:
        return os.pathsep.join(str(below(root, folder)) for folder in folders)

    return [
        *(joined(parts.loader), "--library-path", joined(*parts.libraries)),
        *(joined(parts.program), "-I", "-S", "-B", "-X", "utf8", "-c", _RUN_MAIN),
        *(joined(_PACKAGE.parent, *parts.packages), module),
    ]
