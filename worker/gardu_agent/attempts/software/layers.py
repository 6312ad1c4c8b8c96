"""A job's software is a stack of folders, each a virtual environment on top of the next.

`python` is the job's own, `setup` is what its `setup` made, and `packages` has its `python` and
`requirements`. Below them is the node's or the image's Python. pip writes only to the topmost.
"""

import json
import os
import sys
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path

from gardu_agent.attempts.software.in_job.venvs import SITE
from gardu_agent.context import AttemptContext, operator_variables
from gardu_agent.runtimes.base import Mount, layers_in
from gardu_agent.storage.workspace import make_own

TOOLS = "gardu_software"  # The mount that holds the files of `in_job`.
# Any pip hands its work to the "interpreter" in PIP_PYTHON, as its parent process.
_PIP_PYTHON = """#!/bin/sh
python=$(command -p tr '\\0' '\\n' </proc/$PPID/cmdline | command -p head -n 1)
exec "$python" -I "${0%/*}/venvs.py" "${0%/*}/pip.json" "$@"
"""


def make_empty(context: AttemptContext, folder: Path) -> None:
    """Python remembers a folder of PYTHONPATH that is missing when it starts."""
    for part in [*reversed(Path(SITE).parents), Path(SITE)]:
        make_own(folder / part, context.node.runtime.job_user)


def add_own(context: AttemptContext) -> None:
    """It stays empty, and costs no process, until the job runs pip."""
    folder = context.workspace.files / "python"
    make_empty(context, folder)
    context.add_mount(folder, "python")
    context.variables |= send_pip_to_top(context, context.mounts)
    context.mounts[TOOLS] = tools(context)


def send_pip_to_top(context: AttemptContext, mounts: Mapping[str, Mount]) -> dict[str, str]:
    """Return the variables of a command that has those mounts and `tools`."""
    settings = {
        "layers": list(map(str, layers_in(mounts))),
        "shared_prefixes": [] if context.image else [sys.prefix],
        "variables": operator_variables("PIP_"),
    }
    write_tool(context, "pip.json", json.dumps(settings))
    write_tool(context, "venvs.py", source_of("venvs.py"))
    return {"PIP_PYTHON": str(write_tool(context, "pip-python", _PIP_PYTHON))}


def tools(context: AttemptContext) -> Mount:
    return context.mount_of(context.workspace.root / TOOLS, TOOLS, is_writable=False)


def write_tool(context: AttemptContext, name: str, text: str) -> Path:
    """Return where the job finds it. The folder stays the agent's, so no job puts a link in it."""
    folder, user = tools(context), context.node.runtime.job_user
    folder.source.mkdir(exist_ok=True)
    folder.source.chmod(0o755)
    file = folder.source / name
    file.touch(mode=0o700)
    file.write_text(text, encoding="utf-8")
    if user:
        os.chown(file, *user)
    return folder.target / name


@cache
def source_of(name: str) -> str:
    return (files("gardu_agent.attempts.software.in_job") / name).read_text(encoding="utf-8")
