"""Finds the Pythons that the node has besides its agent's, for a job with no image."""

import os
import re
from pathlib import Path

from gardu_agent.runtimes.base import Mount

_PARTS = "bin", "include", "lib"


def of_version(version: str) -> list[Path]:
    """Those of its minor version that are on the agent's PATH, pyenv's or uv's. Newest first."""
    name = "python" + ".".join(version.split(".")[:2])
    pyenv = os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv")
    uv = os.environ.get("UV_PYTHON_INSTALL_DIR") or os.path.expanduser("~/.local/share/uv/python")
    programs = [Path(folder, name) for folder in os.get_exec_path()]
    programs += [*Path(pyenv, "versions").glob(f"*/bin/{name}"), *Path(uv).glob(f"*/bin/{name}")]
    found = {Path(os.path.realpath(program)) for program in programs if os.path.isfile(program)}
    # Not pyenv's shims, which are scripts.
    real = [one for one in found if os.path.isfile(one.parent.parent / "lib" / name / "os.py")]
    return sorted(real, key=_numbers_in, reverse=True)


def _numbers_in(path: Path) -> tuple[list[int], Path]:
    return [int(digits) for digits in re.findall(r"\d+", str(path))], path


def mounts(programs: list[Path]) -> dict[str, Mount]:
    """Every job sees /usr."""
    folders = [one.parent.parent / part for one in programs for part in _PARTS]
    shown = [folder for folder in folders if folder.is_dir() and not folder.is_relative_to("/usr")]
    return {f"interpreter:{folder}": Mount(folder, folder) for folder in shown}
