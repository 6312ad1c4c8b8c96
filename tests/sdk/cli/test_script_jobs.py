"""`gardu run SCRIPT`, and `gardu run -- COMMAND`."""

import json
import os
import subprocess
from pathlib import Path

import pytest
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
    arguments = ["--dry-run", "--json", *arguments]
    result = CliRunner().invoke(run.app, arguments, catch_exceptions=False)
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("arguments", "program"),
    [
        (["t.py", "--", "--r", "16", "--", "-m"], ["t.py", "--r", "16", "--", "-m"]),
        (["my script.py"], ["my script.py"]),
        (["tool"], ["tool"]),
        (["--", "t.py", "--r"], ["t.py", "--r"]),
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
        (["echo", "a b"], "gardu run -- echo 'a b'"),
        (["--", "absent.yaml"], "cannot be read"),
        (["--", "A=1", "env"], "with --env"),
        (["--", "--gpus", "2", "env"], "go before '--'"),
        (["--code", "src", "--", "cat", "rows.csv"], "would not find rows.csv"),
        (["t.bat"], "jobs run on Linux"),
        (["t.ipynb"], "gardu notebook"),
        (["src/t.py", "--", "--data=rows.csv"], "would not find rows.csv"),
        (["t.py", "--code", "src"], "is outside"),
    ],
)
def test_a_slip_is_named(arguments, words):
    with pytest.raises(InputError, match=words):
        spec_of(*arguments)


@pytest.mark.parametrize(
    ("words", "name", "command"),
    [
        (["python", "src/t.py", "--gpus", "a b"], "t", ["python", "src/t.py", "--gpus", "a b"]),
        (["./built//prep", "--", "x"], "prep", ["./built//prep", "--", "x"]),
        (["/bin/ls", "-l"], "ls", ["/bin/ls", "-l"]),
        (["nvidia-smi"], "nvidia-smi", "nvidia-smi"),
        (["ls | wc && python t.py"], "t", "ls | wc && python t.py"),
    ],
)
def test_a_command_follows_two_dashes(words, name, command):
    spec = spec_of("--gpus", "2", "--volume", "data:ro", "--secret", "TOKEN", "--", *words)
    assert (spec["name"], spec["command"], spec["gpus_per_node"]) == (name, command, 2)
    assert (spec["volumes"], spec["secrets"]) == (["data:ro"], ["TOKEN"])


def test_an_installed_script_is_a_command(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert spec_of("--", f"{tmp_path}/tool", "x")["command"] == [f"{tmp_path}/tool", "x"]


def test_volumes_and_secrets_are_added_to_a_specs_own():
    Path("job.yaml").write_text("command: x\nvolumes: data, models\nsecrets: [A]\n")
    spec = spec_of("job.yaml", "--volume=more", "--secret=A", "--secret=B")
    assert (spec["volumes"], spec["secrets"]) == (["data", "models", "more"], ["A", "B"])


def test_an_inline_command_does_not_upload_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(InputError, match="with the keys in your home folder"):
        spec_of("--", "nvidia-smi")
    assert spec_of("--code", "src", "--", "nvidia-smi")["command"] == "nvidia-smi"


@pytest.mark.parametrize("program", [["t.py"], ["--", "python", "-m", "etl"]])
def test_a_schedule_is_not_given_a_guessed_name(program):
    with pytest.raises(InputError, match="give it a --name"):
        spec_of("--schedule", "@daily", *program)
    assert spec_of("--schedule", "@daily", "--name", "etl", *program)["name"] == "etl"


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_slurm_script_gives_the_job_its_size(encoding, newline):
    text = "#!/bin/bash\n#SBATCH -N 2\n#SBATCH -G 4\nsrun python t.py\n"
    Path("t.sh").write_text(text, encoding, newline=newline)
    spec = spec_of("t.sh", "--", "argument")
    found = spec["launch"], spec["nodes"], spec["gpus_per_node"], spec["env"]["SLURM_JOB_NAME"]
    assert found == ("head", 2, 2, "t")


def test_directives_that_would_not_be_read_are_refused():
    Path("t.py").write_text("#!/usr/bin/env python\n#SBATCH -N 2\n")
    with pytest.raises(InputError, match="only in a shell script"):
        spec_of("t.py")
