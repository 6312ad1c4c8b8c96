"""Runs the machine's programs."""

import os
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SBIN = ("/usr/sbin", "/sbin")
PATH = os.pathsep.join([os.environ["PATH"], *SBIN])


def run(*command, check=True, **options):
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert not (check and done.returncode), f"{done.args} failed:\n{done.stdout}{done.stderr}"
    return done


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
