"""Pythons that have done their imports. A fork of one starts in a fraction of the time.

Each starts when a test first needs it. Outside pytest none does, so benchmarks start for real.
"""

import os
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.forking.forked_process import ForkedProcess

_FORKING = Path(__file__).with_name("forking")


class WarmPython:
    _exits = None

    def __init__(self, code, **env):
        """`env` is what the imports read. Each fork then gets an environment of its own."""
        self._code, self._env = code, env
        self._address, self._lock = None, threading.Lock()

    @classmethod
    @contextmanager
    def allowed(cls):
        with ExitStack() as cls._exits:
            yield
        cls._exits = None

    @classmethod
    def is_allowed(cls):
        return cls._exits is not None

    def fork(self, arguments, streams, env, cwd=None):
        """As `python ARGUMENTS`, with these three files as its standard streams."""
        descriptors = [stream.fileno() for stream in streams]
        return ForkedProcess(self._started(), arguments, descriptors, env, cwd)

    def job_env(self):
        """For the `env` of a job on the process runtime."""
        return {"PYTHONPATH": str(_FORKING), "TEST_FORK_SERVER": self._started()}

    def _started(self):
        with self._lock:
            self._address = self._address or self._start()
        return self._address

    def _start(self):
        address = f"{self._exits.enter_context(tempfile.TemporaryDirectory())}/socket"
        env = {name: value for name, value in os.environ.items() if not name.startswith("GARDU_")}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        with socket.create_server(address, family=socket.AF_UNIX) as listener:
            script = [_FORKING / "fork_server.py", str(listener.fileno()), self._code]
            server = subprocess.Popen(
                [sys.executable, "-P", *script],
                stdin=subprocess.PIPE,
                env=env | self._env,
                pass_fds=[listener.fileno()],
            )
        self._exits.enter_context(server)
        return address


CLI = WarmPython("import gardu.cli.tree; gardu.cli.tree.build()")
AGENT = WarmPython("""
import gardu.cli.tree, gardu.service_log, gardu_agent.connection.agent, gardu_agent.protections

gardu.cli.tree.build("agent")
""")
SERVER = WarmPython("""
import gardu.cli.tree, gardu_worker.embedded
from gardu_server.app import api
from gardu_server.ops import schema
from gardu_server.web import site

gardu.cli.tree.build()
schema.metadata()
site.load_pages()
for route in api._routes():  # FastAPI works a route out when a request first reaches it.
    route.matches({"type": "http", "method": "GET", "path": "/", "headers": []})
""")

# None imports `gardu.train`, which reads the job's variables as it loads.
_TORCH = """
import gardu.models, gardu.protocol.agent, gardu.spec.recipes.catalogue
import torch._dynamo, torch.distributed.checkpoint.state_dict, torch.distributed.pipelining
import torch.distributed.run, safetensors.torch
"""
# As the agent sets them on a node without GPUs.
CPU_JOB = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
TORCH = WarmPython(_TORCH, **CPU_JOB)
# The hub's client reads the cache's place as it loads, so a fork uses the tests' own cache.
TRANSFORMERS = WarmPython(
    f"""
import sys
sys.modules.update(kernels=None, torchao=None)  # As a recipe does.
{_TORCH}
import bitsandbytes, deepspeed, peft, transformers.models.llama.modeling_llama
import sentence_transformers, transformers.cli.serve, transformers.cli.serving.server
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

# Each takes half a second or more the first time.
get_checkpoint_conversion_mapping("llama")
deepspeed.ops.__compatible_ops__
""",
    **CPU_JOB,
    DS_ACCELERATOR="cpu",
    USE_HUB_KERNELS="NO",
)
