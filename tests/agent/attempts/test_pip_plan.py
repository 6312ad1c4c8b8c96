from pathlib import Path

import pytest

from gardu import InputError
from gardu_agent.attempts.software.pip_plan import PipRun, plan


def planned(folder, entries, files, only_index=False, **more):
    (folder / "code").mkdir()
    for name, text in files.items():
        (folder / "code" / name).write_text(text)
    return plan(entries, folder / "code", Path("/work"), only_index=only_index, **more)


def test_what_gardu_adds_cannot_replace_what_was_hashed(tmp_path):
    made = planned(tmp_path, ["./r.txt", "jupyterlab>=4"], {"r.txt": "a[b]==1 --hash=sha256:ab"})
    assert made.runs == [
        PipRun(["-r /work/r.txt"], [], has_hashes=True),
        PipRun(["jupyterlab>=4"], ["a==1"], has_hashes=False),
    ]


def test_an_endpoints_own_vllm_replaces_the_usual_one(tmp_path):
    files = {"r.txt": "vLLM==0.30 --hash=sha256:ab"}
    made = planned(tmp_path, ["./r.txt", "vllm==0.35.*"], files, has_engine=True)
    assert made.runs == [PipRun(["-r /work/r.txt"], [], has_hashes=True)]


def test_a_project_whose_backend_knows_its_dependencies_is_installed_itself(tmp_path):
    files = {"pyproject.toml": "[project]\ndynamic = ['dependencies']"}
    made = planned(tmp_path, ["./pyproject.toml[a]"], files)
    assert made.runs == [PipRun(["././[a]"], [], has_hashes=False)]


@pytest.mark.parametrize(
    ("line", "uses_code", "is_cached"),
    [
        ("a[b]>=1,<2 ; os_name == 'posix'", False, True),
        ("a @ https://example.com/a.whl", False, True),
        ("--extra-index-url https://example.com/simple", False, True),
        ("-e git+https://example.com/a.git#egg=a", False, True),
        ("a-1-py3-none-any.whl[b]", True, True),
        ("libs/a", True, True),
        ("--find-links=wheels", True, True),
        ("--editable .", True, False),
        ("-r https://example.com/r.txt", False, False),
        ("-c /opt/pins.txt", False, False),
    ],
)
def test_what_a_cached_result_depends_on(tmp_path, line, uses_code, is_cached):
    made = planned(tmp_path, ["./r.txt"], {"r.txt": line})
    assert any(line.reads_local_files for line in made.lines) == uses_code
    assert (not (made.is_editable or made.reads_other_files)) == is_cached


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ("-r ../secret.txt", "is outside the code folder"),
        ("/etc/pyproject.toml", "is outside the code folder"),
        ("deps.list", "'deps.list' is a file"),
        ("environment.yml", "is not a file that pip reads"),
        ("pyproject.toml", r"has no \[project\] table"),
    ],
)
def test_a_file_that_cannot_be_used_never_reaches_pip(tmp_path, entry, problem):
    (tmp_path / "secret.txt").write_text("a")
    with pytest.raises(InputError, match=problem):
        planned(tmp_path, [entry], {"deps.list": "a", "pyproject.toml": "[tool.ruff]"})


def test_files_that_are_each_small_cannot_add_up_without_limit(tmp_path):
    with pytest.raises(InputError, match="too many packages"):
        planned(tmp_path, ["./r.txt"] * 50, {"r.txt": f"{'a' * 50_000}\n"})


def test_where_gpus_cannot_be_hidden_pip_gets_only_names_and_hashes(tmp_path):
    files = {"r.txt": "-c c.txt\na==1 \\\n --hash sha256:ab  # why", "c.txt": "b<2"}
    made = planned(tmp_path, ["./r.txt"], files, only_index=True)
    assert made.runs == [PipRun(["a==1 --hash=sha256:ab"], ["b<2"], has_hashes=True)]


@pytest.mark.parametrize(
    "line",
    [
        *("-e .", "./a", "a.tar.gz", "a==1.zip", "a @ https://example.com/a.zip", "${A}"),
        *("--no-binary :all:", "-f wheels", "-i https://example.com", "-r /tmp/r.txt"),
        "a --config-settings=b=c",
    ],
)
def test_where_gpus_cannot_be_hidden_nothing_else_is_installed(tmp_path, line):
    with pytest.raises(InputError, match="only names on the index"):
        planned(tmp_path, ["./r.txt"], {"r.txt": line}, only_index=True)
