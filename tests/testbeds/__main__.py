"""Runs a command inside a testbed: python -m tests.testbeds NAME -- COMMAND..."""

import argparse
import os
import subprocess
import sys
import traceback
from contextlib import suppress

import pytest

from tests.testbeds import (
    downloads,
    job_image,
    kubernetes_cluster,
    podman,
    server_images,
    slurm_cluster,
)
from tests.testbeds.docker_engine import DockerEngine
from tests.testbeds.testbed import Testbed

# They would lead clients to the machine's own engines and clusters.
_FOREIGN = ("CONTAINER", "DOCKER_", "KUBE", "SBATCH_", "SLURM_", "SRUN_")
_TESTBED_FAILED, _INTERRUPTED = 125, 130


def _start_compose(testbed):
    DockerEngine(testbed, server_images.image_store()).add_compose()
    downloads.serve_wheels(testbed, server_images.wheels())


def _start_docker_and_podman(testbed):
    DockerEngine(testbed, job_image.image_store())
    podman.configure(testbed)
    testbed.run("sh", "-c", f"docker save {job_image.BASE_IMAGE} | podman load")
    testbed.variables |= job_image.VARIABLES


_START = {
    "deploy": _start_compose,
    "docker": _start_docker_and_podman,
    "kubernetes": kubernetes_cluster.start,
    "slurm": slurm_cluster.start,
}


def _run(name, command):
    with Testbed() as testbed:
        _START[name](testbed)
        env = {
            variable: value
            for variable, value in os.environ.items()
            if not (variable.startswith(_FOREIGN) or variable.lower().endswith("_proxy"))
        }
        env |= testbed.variables | {"TESTBED": name}
        process = subprocess.Popen(testbed.inside(*command, cwd=os.getcwd()), env=env)
        try:
            status = process.wait()
        except KeyboardInterrupt:
            with suppress(subprocess.TimeoutExpired):  # It got the Ctrl-C too, and may report.
                process.wait(5)
            raise
        return status if status >= 0 else 128 - status


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.testbeds", description=__doc__)
    parser.add_argument("testbed", choices=_START)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("a command is required")
    try:
        return _run(arguments.testbed, arguments.command)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (pytest.skip.Exception, pytest.fail.Exception) as missing:
        print(missing, file=sys.stderr)
    except Exception:
        traceback.print_exc()
    return _TESTBED_FAILED


sys.exit(main())
