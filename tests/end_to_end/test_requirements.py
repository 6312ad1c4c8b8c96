"""The real pip, on wheels that go with the code."""

import sys

import pytest

from tests.support.jobs import run
from tests.support.processes import program
from tests.support.stacks import Embedded
from tests.support.wheels import EDITABLE_BACKEND, wheel

VERSIONS = "python -c 'import salam, sapa; print(salam.VERSION, sapa.VERSION)'"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    runtime = program("bwrap", "bubblewrap") and "sandbox"
    with Embedded(tmp_path_factory.mktemp("pip"), nodes=1, runtime=runtime) as stack:
        yield stack.customer()
        stack.assert_sound()


def run_with(client, folder, files, command, requirements, **spec):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    spec = {"env": {"PIP_NO_INDEX": "1"}, "code": client.upload_code(folder).id} | spec
    return run(client, command, requirements=requirements, **spec)


def test_includes_constraints_and_another_index(client, tmp_path):
    wheel(tmp_path / "reqs/wheels", "salam", 1)
    wheel(tmp_path / "reqs/wheels", "salam", 2)
    wheel(tmp_path / "simple/sapa", "sapa", 3)
    client.set_secret("INDEX", "file:///gardu/work/simple")
    files = {
        "simple/sapa/index.html": '<a href="sapa-3-py3-none-any.whl">sapa</a>',
        "requirements.txt": "-i file:///gardu/work/none\n--extra-index-url ${INDEX}\n"
        "-r reqs/base.txt\nsapa",
        "reqs/base.txt": "-f wheels\n-c pins.txt\nsalam",
        "reqs/pins.txt": "salam<2",
    }
    spec = {"env": {}, "secrets": ["INDEX"]}
    job, log = run_with(client, tmp_path, files, VERSIONS, "requirements.txt", **spec)
    assert log.split()[-2:] == ["1", "3"], job.reason


def test_hashes_are_enforced_beside_packages_that_have_none(client, tmp_path):
    digest = wheel(tmp_path / "wheels", "salam", 1)
    wheel(tmp_path / "wheels", "sapa", 3)
    listed = ["-f wheels", "locked.txt", "sapa"]
    files = {"locked.txt": f"salam==1 \\\n  --hash=sha256:{digest}"}
    job, log = run_with(client, tmp_path, files, VERSIONS, listed)
    assert log.split()[-2:] == ["1", "3"], job.reason
    files = {"locked.txt": f"salam==1 --hash=sha256:{'0' * 64}"}
    job, _ = run_with(client, tmp_path, files, VERSIONS, listed)
    assert (job.reason.code, job.cost_idr) == ("requirements_failed", 0)
    assert "DO NOT MATCH THE HASHES" in job.reason.message


def test_an_editable_project_is_built_for_each_job_and_found_by_any_python(client, tmp_path):
    files = {
        "requirements.txt": "-e .",
        "backend.py": EDITABLE_BACKEND,
        "src/mine.py": "from built import WORD; print(WORD)",
        "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\n'
        'backend-path = ["."]',
    }
    command = f"python -m mine; {sys.executable} -m mine"  # The second is torchrun's.
    for _ in range(2):
        job, log = run_with(client, tmp_path, files, command, "requirements.txt")
        assert log.split()[-2:] == ["built", "built"], job.reason


def test_the_cache_follows_what_the_files_say_and_not_the_rest_of_the_code(client, tmp_path):
    files = {"a.txt": "-r b.txt", "b.txt": "numpy", "pyproject.toml": "[project]\nname = 'a'"}
    changes = [files, {"train.py": ""}, {"b.txt": "absent"}]
    changes += [{"b.txt": "numpy", "pyproject.toml": "[project]\ndependencies = ['missing']"}]
    first, second, third, fourth = (
        run_with(client, tmp_path, changed, "true", ["a.txt", "pyproject.toml"])
        for changed in changes
    )
    assert (first[1].split()[-1], second[1].split()[-1]) == ("installed.", "cached.")
    assert "No matching distribution found for absent" in third[0].reason.message
    assert "No matching distribution found for missing" in fourth[0].reason.message


def test_what_is_not_in_the_code_costs_nothing(client, tmp_path):
    job, _ = run_with(client, tmp_path, {"Train.py": ""}, "true", ["reqs.in"])
    assert (job.reason.code, job.cost_idr) == ("requirements_failed", 0)
    assert "reqs.in cannot be read" in job.reason.message
    job, _ = run_with(client, tmp_path, {}, "python train.py", [])
    assert (job.reason.code, job.cost_idr) == ("job_failed", 0)
    assert "Train.py" in job.reason.message
