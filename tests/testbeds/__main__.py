"""Runs a command inside a bed: python -m tests.testbeds BED -- COMMAND..."""

import argparse
import os
import subprocess
import sys
import traceback
from contextlib import suppress

import pytest

from tests.testbeds import deploy_bed, docker_bed, kubernetes_bed, slurm_bed
from tests.testbeds.bed import Bed

_BEDS = {
    "deploy": deploy_bed,
    "docker": docker_bed,
    "kubernetes": kubernetes_bed,
    "slurm": slurm_bed,
}
# They would lead clients to the machine's own engines and clusters.
_FOREIGN = ("CONTAINER", "DOCKER_", "KUBE", "SBATCH_", "SLURM_", "SRUN_")
_BED_FAILED, _INTERRUPTED = 125, 130


def _run(name, command):
    with Bed() as bed:
        _BEDS[name].start(bed)
        env = {
            variable: value
            for variable, value in os.environ.items()
            if not (variable.startswith(_FOREIGN) or variable.lower().endswith("_proxy"))
        }
        env |= bed.variables | {"TEST_BED": name, "TEST_BED_FOLDER": str(bed.folder)}
        process = subprocess.Popen(bed.inside(*command, cwd=os.getcwd()), env=env)
        try:
            status = process.wait()
        except KeyboardInterrupt:
            with suppress(subprocess.TimeoutExpired):  # It got the Ctrl-C too, and may report.
                process.wait(5)
            raise
        return status if status >= 0 else 128 - status


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.testbeds", description=__doc__)
    parser.add_argument("bed", choices=_BEDS)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("a command is required")
    try:
        return _run(arguments.bed, arguments.command)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (pytest.skip.Exception, pytest.fail.Exception) as missing:
        print(missing, file=sys.stderr)
    except Exception:
        traceback.print_exc()
    return _BED_FAILED


sys.exit(main())
