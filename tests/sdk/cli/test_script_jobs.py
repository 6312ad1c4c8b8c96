"""`gardu run SCRIPT`."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from gardu import InputError
from gardu.cli import run

SHELL_SCRIPT = """#!/bin/bash
set -u
[[ "${BASH_SOURCE[0]}" == "$0" ]] && printf '[%s]' "$(dirname "$BASH_SOURCE")" "$@"
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("src").mkdir()
    for name in ("t.py", "my script.py", "src/t.py", "rows.csv", "t.bat", "t.ipynb"):
        Path(name).touch()
    Path("tool").write_text("#!/usr/bin/env python3\n")


def spec_of(*arguments):
    app = typer.Typer()
    app.command()(run.run)
    result = CliRunner().invoke(app, ["--dry-run", "--json", *arguments], catch_exceptions=False)
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("arguments", "program"),
    [
        (["t.py", "--", "--r", "16", "--", "-m"], ["t.py", "--r", "16", "--", "-m"]),
        (["my script.py"], ["my script.py"]),
        (["tool"], ["tool"]),
        (["src/t.py"], ["t.py"]),
        (["src/t.py", "--code", ".", "--", "rows.csv"], ["src/t.py", "rows.csv"]),
    ],
)
def test_torchrun_reads_none_of_a_scripts_arguments(arguments, program):
    assert spec_of(*arguments)["command"] == ["torchrun", "--", *program]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_shell_script_knows_its_place_and_its_arguments(encoding):
    Path("src/t.sh").write_text(SHELL_SCRIPT, encoding, newline="\r\n")
    spec = spec_of("src/t.sh", "--code", ".", "--", "a 'b' $c;", "$GARDU_OUTPUT_DIR/m")
    env = {"PATH": os.defpath, "GARDU_OUTPUT_DIR": "/o ut"}
    printed = subprocess.check_output(["bash", "-c", spec["command"]], env=env, text=True)
    assert (printed, spec["command"].count("\n")) == ("[src][a 'b' $c;][/o ut/m]", 3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["my", "script.py"], 'in quotes: "my script.py"'),
        (["python", "t.py"], "gardu run t.py"),
        (["absent.sh"], "no such file"),
        (["t.bat"], "jobs run on Linux"),
        (["t.ipynb"], "gardu notebook"),
        (["src/t.py", "--", "--data=rows.csv"], "would not find rows.csv"),
        (["t.py", "--code", "src"], "is outside"),
    ],
)
def test_a_slip_is_named(arguments, words):
    with pytest.raises(InputError, match=words):
        spec_of(*arguments)
