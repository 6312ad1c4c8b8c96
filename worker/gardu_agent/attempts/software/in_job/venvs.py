"""Virtual environments that lie on top of each other, so that pip sees what is below.

As a program, `venvs.py PIP ARGUMENTS` or `venvs.py uv ARGUMENTS` has that installer work on the
topmost one. Its settings lie beside it.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

# With no version in it, so that it can be on PYTHONPATH before any Python has been asked.
SITE = "lib/python/site-packages"
SETTINGS_FILE = "installers.json"
_MOST_ENTRIES = 50_000  # The agent lists a folder that the job can fill.
_LAUNCHERS = "torchrun", "accelerate", "accelerate-launch", "deepspeed"
_DISTRIBUTION = re.compile(r"(?a)([\w.]{1,100})-([\w.!+]{1,100}?)(-py[\d.]+)?\.(dist|egg)-info")
_MAKE = """
import os, site, sys, venv
folder, is_on_top = sys.argv[1], sys.argv[2] == "True"
name = "python%d.%d" % sys.version_info[:2] + "t" * ("t" in sys.abiflags)
lib = os.path.join(folder, "lib", name)
if not os.path.lexists(lib):
    os.symlink("python", lib)
os.makedirs(lib + "/site-packages", exist_ok=True)
if is_on_top:
    with open(lib + "/site-packages/base.pth", "w") as file:
        file.write("import site; list(map(site.addsitedir, %r))" % site.getsitepackages())
venv.create(folder, symlinks=True)
"""
# A program of a lower environment finds the packages by PYTHONPATH, where Python reads no path
# files, and an editable project is nothing but one. It then runs the module that it hides.
_SITECUSTOMIZE = """
import importlib.machinery, importlib.util, os, site, sys
own = os.path.realpath(os.path.dirname(__file__))
folders = [os.path.realpath(folder) for folder in sys.path]
later = [folder for folder in folders[folders.index(own):] if folder != own]
site.addsitedir(own)
hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
if hidden and hidden.loader:
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
"""


def make(folder: Path, python: str, *, is_on_top: bool) -> None:
    """One that is on top of that Python also has its packages."""
    (folder / SITE).mkdir(parents=True, exist_ok=True)
    subprocess.run([python, "-I", "-c", _MAKE, str(folder), str(is_on_top)], check=True)


def versions_in(site: Path) -> dict[str, str]:
    """By each package's name. It opens no file."""
    return {name: version for name, version, _ in _distributions(site)}


def from_an_index(site: Path) -> dict[str, str]:
    """The versions of those that no path or URL has named."""
    return {
        name: version
        for name, version, about in _distributions(site)
        if not (about / "direct_url.json").exists()
    }


def _distributions(site: Path) -> list[tuple[str, str, Path]]:
    found = []
    with suppress(OSError), os.scandir(site) as entries:
        names = (entry.name for entry in islice(entries, _MOST_ENTRIES))
        for match in filter(None, map(_DISTRIBUTION.fullmatch, names)):
            found.append((re.sub(r"[_.]+", "-", match[1]).lower(), match[2], site / match[0]))
    return found


def share_editable_projects(folder: Path) -> None:
    origins = (json.loads(file.read_bytes()) for file in folder.glob(f"{SITE}/*/direct_url.json"))
    if any(origin.get("dir_info", {}).get("editable") for origin in origins):
        (folder / SITE / "sitecustomize.py").write_text(_SITECUSTOMIZE)


def _adopt_launchers(folder: Path) -> None:
    """Their ranks then find the packages even if a script replaces PYTHONPATH."""
    for name in _LAUNCHERS:
        for place in os.get_exec_path():
            with suppress(OSError):
                first_line, _, rest = Path(place, name).read_bytes().partition(b"\n")
                if re.fullmatch(rb"#!/\S+/python[\d.]*", first_line):
                    copy = folder / "bin" / name
                    copy.write_bytes(b"#!%s\n%s" % (bytes(folder / "bin/python"), rest))
                    copy.chmod(0o755)
                    break


def _is_jobs_python(layers: list[str], shared_prefixes: list[str]) -> bool:
    """Or else this one is the user's own, such as an environment that the job has made."""
    if os.path.realpath(sys.prefix) in map(os.path.realpath, layers + shared_prefixes):
        return True
    # The image's own, which a layer's may stand in front of.
    path = os.pathsep.join(one for one in os.get_exec_path() if os.path.dirname(one) not in layers)
    on_path = [shutil.which(name, path=path) or "" for name in ("python", "python3")]
    is_on_path = os.path.dirname(sys.executable) in map(os.path.dirname, on_path)
    return is_on_path and not os.access(sys.prefix, os.W_OK)


@contextmanager
def _alone(lock: Path) -> Iterator[None]:
    """Each of a job's ranks may be running pip."""
    with lock.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _run_on_top(layers: list[str], command: list[str], env: dict[str, str]) -> int:
    top, *lower = map(Path, layers)
    with _alone(top / ".making"):
        if not (top / "bin/python").exists():
            below = (str(python) for one in lower for python in one.glob("bin/python"))
            make(top, next(below, sys.executable), is_on_top=True)
            _adopt_launchers(top)
    if "install" not in command or command[1] == "run":
        os.execve(command[0], command, env)
    with _alone(top / ".installing"):
        exit_code = subprocess.run(command, env=env).returncode
        share_editable_projects(top)
    return exit_code if exit_code >= 0 else 128 - exit_code


def _run_pip(settings: dict[str, Any], arguments: list[str]) -> int:
    layers, env = settings["layers"], {**settings["variables"], **os.environ}
    if not _is_jobs_python(layers, settings["shared_prefixes"]):
        os.execve(sys.executable, [sys.executable, *arguments], env)
    # An environment has no user's folder, and this one does the same for the job.
    command = [f"{layers[0]}/bin/python", *(one for one in arguments if one != "--user")]
    return _run_on_top(layers, command, {**env, "PIP_USER": "0"})


def _run_uv(settings: dict[str, Any], arguments: list[str]) -> int:
    """Unless the job has made an environment of its own, uv takes the first on PATH."""
    layers, env = settings["layers"], {**settings["variables"], **os.environ}
    programs = filter(None, (shutil.which("uv", path=place) for place in os.get_exec_path()))
    uv = next((one for one in programs if not _is_a_script(one)), None)
    if uv is None:
        sys.exit("[gardu] There is no uv on PATH.")
    action = next((one for one in arguments if not one.startswith("-")), None)
    if action == "pip":
        arguments = [one for one in arguments if one != "--system"]
        env = {name: value for name, value in env.items() if not name.endswith("_SYSTEM_PYTHON")}
        env.setdefault("UV_LINK_MODE", "copy")  # Its cache is on another mount.
    elif action == "run" and settings["has_uv_lock"] and "UV_PROJECT_ENVIRONMENT" not in env:
        # Or it would install the lock again, on billed time.
        env.update(UV_PROJECT_ENVIRONMENT=layers[0], UV_NO_SYNC="1")
    else:
        os.execve(uv, [uv, *arguments], env)
    return _run_on_top(layers, [uv, *arguments], env)


def _is_a_script(program: str) -> bool:
    with open(program, "rb") as file:
        return file.read(2) == b"#!"


def _main(arguments: list[str]) -> int:
    settings = json.loads(Path(__file__).with_name(SETTINGS_FILE).read_bytes())
    if arguments[0] == "uv":
        return _run_uv(settings, arguments[1:])
    return _run_pip(settings, arguments)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        sys.exit(_main(sys.argv[1:]))
    sys.exit(130)
