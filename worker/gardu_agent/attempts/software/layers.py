"""A job's software is a stack of folders, each a virtual environment on top of the next.

`python` is the job's own, `setup` is what its `setup` made, and `packages` has its `python` and
`requirements`. Below them is the node's or the image's Python. pip and uv write only to the top.
A dev machine has one more above them all, in its home.
"""

import json
import os
import shutil
import sys
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path

from gardu_agent.attempts.software.in_job.venvs import SETTINGS_FILE, SITE
from gardu_agent.context import AttemptContext, operator_variables
from gardu_agent.runtimes.base import Mount, host_environment, layers_in
from gardu_agent.storage.workspace import make_own

TOOLS = "gardu_software"  # The mount that holds the files of `in_job`.
# Any pip hands its work to the "interpreter" in PIP_PYTHON, as its parent process.
_PIP_PYTHON = """#!/bin/sh
python=$(command -p tr '\\0' '\\n' </proc/$PPID/cmdline | command -p head -n 1)
exec "$python" -I "${0%/*}/venvs.py" "$@"
"""
# uv has no such variable, and would take the agent's environment. They name no path of the
# attempt, since a `setup` is cached with them.
_UV_PROGRAM = """#!/bin/sh
exec "$(command -v python || command -v python3)" -I "${PIP_PYTHON%/*}/venvs.py" uv "$@"
"""
_UV_MODULE = """import os, shutil, sys
def find_uv_bin():
    return shutil.which("uv")
if __name__ == "__main__":
    os.execvp("uv", ["uv", *sys.argv[1:]])
"""
_ANY_PYTHON = """
python=$(command -v python || command -v python3) || { echo 'There is no Python here.'; exit 127; }
exec "$python" -I -B -c "$@"
"""
# Not by sys.path: in a pod the job may not list the folder that holds the package.
_CALL_INSTALL = """import sys, types
package = sys.modules["in_job"] = types.ModuleType("in_job")
package.__path__ = [sys.argv[1]]
from in_job import install
getattr(install, sys.argv[2])(sys.argv[3])
"""


def add_own(context: AttemptContext) -> None:
    """It has no Python, and costs no process, until the job installs something."""
    context.add_mount(context.workspace.files / "python", "python")
    context.variables |= begin_top(context, context.mounts, "python")
    context.mounts[TOOLS] = tools(context)


def begin_top(context: AttemptContext, mounts: Mapping[str, Mount], name: str) -> dict[str, str]:
    """Make the new layer that pip and uv fill. Return the variables that a command then needs."""
    folder, user = mounts[name].source, context.node.runtime.job_user
    # Python remembers a folder of PYTHONPATH that is missing when it starts.
    for part in [*reversed(Path(SITE).parents), Path(SITE), Path("bin")]:
        make_own(folder / part, user)
    if _has_uv(context):
        _write(folder / "bin/uv", _UV_PROGRAM, user)
        _write(folder / SITE / "uv.py", _UV_MODULE, user)
    settings = {
        "layers": list(map(str, context.layers if name == "python" else layers_in(mounts))),
        "shared_prefixes": [] if context.image else [sys.prefix],
        "variables": operator_variables("PIP_"),
        "has_uv_lock": context.has_uv_lock,
    }
    write_tool(context, SETTINGS_FILE, json.dumps(settings))
    write_tool(context, "venvs.py", _source_of("venvs.py"))
    return {"PIP_PYTHON": str(write_tool(context, "pip-python", _PIP_PYTHON))}


def _has_uv(context: AttemptContext) -> bool:
    below = [context.mounts[name] for name in ("setup", "packages") if name in context.mounts]
    if context.has_uv_lock or any(os.path.lexists(one.source / "bin/uv") for one in below):
        return True
    return not context.image and bool(shutil.which("uv", path=host_environment()["PATH"]))


def install_command(context: AttemptContext, function: str, file: Path) -> list[str]:
    """Calls a function of `in_job/install.py`, in a command that has `tools`."""
    for name in "install.py", "venvs.py":
        write_tool(context, name, _source_of(name))
    arguments = _CALL_INSTALL, str(tools(context).target), function, str(file)
    return ["/bin/sh", "-c", _ANY_PYTHON, "sh", *arguments]


def tools(context: AttemptContext) -> Mount:
    return context.mount_of(context.workspace.root / TOOLS, TOOLS, is_writable=False)


def write_tool(context: AttemptContext, name: str, text: str) -> Path:
    """Return where the job finds it. The folder stays the agent's, so no job puts a link in it."""
    folder = tools(context)
    folder.source.mkdir(exist_ok=True)
    folder.source.chmod(0o755)
    _write(folder.source / name, text, context.node.runtime.job_user)
    return folder.target / name


def _write(file: Path, text: str, user: tuple[int, int] | None) -> None:
    file.touch(mode=0o700)
    file.write_text(text, encoding="utf-8")
    if user:
        os.chown(file, *user)


@cache
def _source_of(name: str) -> str:
    return (files("gardu_agent.attempts.software.in_job") / name).read_text(encoding="utf-8")
