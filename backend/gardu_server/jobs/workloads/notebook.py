"""JupyterLab, for the member who started it."""

import re
from pathlib import Path

from gardu.protocol.agent import SOCKET_NAME
from gardu.spec.job import JobSpec
from gardu_server.core.platform import Tx
from gardu_server.jobs.workloads.base import Program, Workload

_DEFAULT_IDLE_SECONDS = 1800
_PROGRAM = Path(__file__).with_name("notebook_program.py").read_text()


class Notebook(Workload):
    open_command = "gardu notebook --job"
    has_site = True
    is_hung_when_quiet = False
    gpu_idle_seconds = None  # Its program watches the kernels, and stops by itself.

    @classmethod
    def matches(cls, spec: JobSpec) -> bool:
        return spec.kind == "notebook"

    def filled(self, tx: Tx, org_id: str) -> JobSpec:
        idle_seconds = self.spec.idle_timeout or _DEFAULT_IDLE_SECONDS
        return self.spec.model_copy(update={"idle_timeout": idle_seconds})

    def program(self) -> Program:
        command = ["python3", "-c", _PROGRAM, SOCKET_NAME, str(self.spec.idle_timeout)]
        requirements = list(self.spec.requirements)
        if not any(re.match(r"(?i)jupyterlab(?![\w.-])", line) for line in requirements):
            requirements.append("jupyterlab>=4")  # pip downloads nothing if the image has it.
        return Program(command, requirements, self.spec.outputs, is_notebook=True)
