"""Makes the environment that a job's `python` and `requirements` describe."""

from __future__ import annotations

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from . import venvs

NO_INTERPRETER_EXIT_CODE = 66
RESULT_FILE = "installed.json"
_PIP = "-I", "-m", "pip", "--no-input", "--no-cache-dir", "--disable-pip-version-check"
_PRINT_VERSION = "import platform; print(platform.python_version())"
_NOT_INSTALLED = """#!/bin/sh
echo "[gardu] '${0##*/}' is not in the job's Python. Add its package to 'requirements'." >&2
exit 127
"""


def main(plan_file: str) -> None:
    try:
        _install(json.loads(Path(plan_file).read_bytes()))
    except subprocess.CalledProcessError:  # It has said why.
        sys.exit(1)


def describe(result_file: str) -> None:
    """This Python, as it is before anything is installed."""
    result = {"python": platform.python_version(), "inherited": _own_versions()}
    Path(result_file).write_text(json.dumps(result))


def _own_versions() -> dict[str, str]:
    found: dict[str, str] = {}
    for place in reversed(sys.path):
        found.update(venvs.versions_in(Path(place)))
    return found


def _install(plan: dict[str, Any]) -> None:
    folder = Path(plan["folder"])
    python, packages = str(folder / "bin/python"), folder / venvs.SITE
    base = sys.executable
    if plan["python"]:
        base = _interpreter(plan["python"], plan["interpreters"], folder)
    is_on_top = base == sys.executable and not plan["uv_options"]
    venvs.make(folder, base, is_on_top=is_on_top)
    projects = _sync(folder, plan["uv_options"]) if plan["uv_options"] else []
    locked = venvs.from_an_index(packages)
    if not is_on_top and "pip" not in locked:
        _add_pip(python)
    before = venvs.versions_in(packages)
    for run in plan["pip_runs"]:
        with tempfile.NamedTemporaryFile("w") as pins:
            kept = {} if run["has_hashes"] else {**plan["pins"], **locked}
            print(*map("==".join, kept.items()), sep="\n", file=pins, flush=True)
            _run(python, *_PIP, "install", *run["options"], "-c", pins.name)
    venvs.share_editable_projects(folder)
    if not is_on_top:
        _hide_other_programs(folder)
    chosen = venvs.from_an_index(packages).items()
    result = {
        "python": _version_of(base),
        "inherited": _own_versions() if is_on_top else {},
        "resolved": {name: version for name, version in chosen if before.get(name) != version},
        "projects": projects,
    }
    (folder / RESULT_FILE).write_text(json.dumps(result))


def _run(*command: str) -> None:
    subprocess.run(command, check=True)


def _version_of(python: str) -> str:
    """Empty if it does not run."""
    try:
        asked = [python, "-I", "-S", "-c", _PRINT_VERSION]
        return subprocess.run(asked, capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""


def _interpreter(version: str, of_the_node: list[str], folder: Path) -> str:
    def first_match(*pythons: str | None) -> str | None:
        found = (one for one in pythons if one and f"{_version_of(one)}.".startswith(f"{version}."))
        return next(found, None)

    name = "python" + ".".join(version.split(".")[:2])
    python = first_match(sys.executable, shutil.which(name), *of_the_node)
    if python is None:
        downloads = folder / "interpreter"
        options = "--no-bin", "--no-cache", "--no-config", f"--install-dir={downloads}"
        try:
            _run(_uv(folder), "python", "install", *options, version)
        except subprocess.CalledProcessError:
            sys.exit(NO_INTERPRETER_EXIT_CODE)
        python = first_match(*map(str, sorted(downloads.glob(f"*/bin/{name}"))))
    return python or sys.exit(NO_INTERPRETER_EXIT_CODE)


def _uv(folder: Path) -> str:
    """The node's or the image's, or else one from the index, which the job then has too."""
    own = folder / "bin/uv"
    found = shutil.which("uv") or shutil.which(str(own))
    if found is None:
        with tempfile.TemporaryDirectory() as fetched:
            options = "--only-binary=:all:", "--quiet", f"--target={fetched}"
            _run(sys.executable, *_PIP, "install", *options, "uv>=0.9")
            own.parent.mkdir(exist_ok=True)
            shutil.copy(f"{fetched}/bin/uv", own)
    return found or str(own)


def _add_pip(python: str) -> None:
    """It replaces no locked package. Debian's Python may come without ensurepip."""
    seed = [python, "-I", "-m", "ensurepip", "--default-pip"]
    if subprocess.run(seed, capture_output=True).returncode:
        _run(sys.executable, *_PIP, f"--python={python}", "install", "pip")


def _sync(folder: Path, options: list[str]) -> list[str]:
    """Install a uv.lock. Return the requirements for the projects that are in the code itself."""
    uv = _uv(folder)
    common = [*options, "--no-cache", "--no-progress", f"--python={folder}/bin/python"]
    os.environ["UV_PROJECT_ENVIRONMENT"] = str(folder)
    _run(uv, "sync", *common, "--locked", "--no-install-local", "--compile-bytecode")
    export = [uv, "export", *common, "--frozen", "--no-hashes", "--no-annotate", "--no-header"]
    lines = subprocess.check_output(export, text=True).splitlines()
    return [line for line in lines if line.startswith(("-e ", ".", "/"))]


def _hide_other_programs(folder: Path) -> None:
    """Those of the node's Python are on PATH too, and would run on it without a word."""
    for file in (file for place in sys.path for file in Path(place).glob("*/entry_points.txt")):
        scripts = file.read_text(errors="replace").partition("[console_scripts]")[2]
        for name in re.findall(r"(?m)^([\w.-]+) *=", scripts.partition("\n[")[0]):
            program = folder / "bin" / name
            if not os.path.lexists(program):
                program.write_text(_NOT_INSTALLED)
                program.chmod(0o755)
