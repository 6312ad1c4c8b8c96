"""A platform on whose nodes every stage of a recipe is a fork of a warm Python.

A job's `env` does not reach its preparation. But every command of a job finds the `python` that
runs the agent, so these agents run in a virtual environment whose Python hands recipes over.
"""

import sys
import sysconfig
import venv
from pathlib import Path

from tests.support import warm
from tests.support.processes import Service, clean_env
from tests.support.stacks import Embedded


class WarmNodes(Embedded):
    """Two nodes of two slots. Without a shared mount, checkpoints go through the store."""

    def __init__(self, folder, has_shared_mount=True):
        super().__init__(folder, nodes=0, hold_seconds=5)
        self._agent_options = {} if has_shared_mount else {"shared-dir": None}
        self._python = _forking_python(folder / "venv")

    def start(self):
        super().start()
        self.admin = self.client(self.admin_key).admin
        for name in "ab":
            self.join(name, **self._agent_options)

    def spawn(self, name, *arguments, **options):
        if arguments[0] != "agent":
            return super().spawn(name, *arguments, **options)
        command = [self._python, "-P", "-m", "gardu", *arguments]
        self.services[name] = Service(command, self.folder / f"{name}.log", env=clean_env())
        return self.services[name]


def _forking_python(folder):
    """It has the packages and the programs of this Python."""
    venv.create(folder, symlinks=True)
    python, env = folder / "bin/python", warm.TRANSFORMERS.job_env()
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (packages / "forking.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
        f"import sys; sys.path.insert(0, {env['PYTHONPATH']!r})\n"
        f"import os; os.environ.setdefault('TEST_FORK_SERVER', {env['TEST_FORK_SERVER']!r})\n"
    )
    torchrun = folder / "bin/torchrun"
    torchrun.write_text(f"#!{python}\nfrom torch.distributed.run import main\nmain()\n")
    torchrun.chmod(0o755)
    for program in Path(sys.executable).parent.iterdir():
        if not (link := folder / "bin" / program.name).exists():
            link.symlink_to(program)
    return python
