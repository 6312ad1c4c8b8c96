"""`setup`, `python`, `uv.lock` and pip inside a job, with the real pip and uv and no index."""

import importlib.util
import json
import platform
import re
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import pytest

from gardu_agent.attempts.software import interpreters
from tests.support.inside import Inside
from tests.support.jobs import await_log, log_of, run, wait_for_file
from tests.support.processes import clean_env, gardu, program
from tests.support.stacks import Embedded
from tests.support.wheels import EDITABLE_BACKEND, wheel

OFFLINE = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "wheels", "UV_OFFLINE": "1"}
OFFLINE["PIP_NO_WARN_CONFLICTS"] = "0"  # To pip, that is "do not compare all packages".

PROJECT = """
[project]
name = "mine"
version = "1"
requires-python = ">=3.11"
dependencies = ["salam"]
optional-dependencies = {more = ["sapa"]}
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
[tool.uv]
no-index = true
find-links = ["wheels"]
"""


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    runtime = program("bwrap", "bubblewrap") and "sandbox"
    with Embedded(tmp_path_factory.mktemp("sandbox"), nodes=1, runtime=runtime) as stack:
        yield stack
        stack.assert_sound()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Two nodes with no isolation, each with a cache of its own."""
    with Embedded(tmp_path_factory.mktemp("plain"), nodes=0) as stack:
        for name in "ab":
            stack.join(name)
        yield stack
        stack.assert_sound()


def code_of(client, folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return client.upload_code(folder).id


def printed(log):
    return [line for line in log.splitlines() if "[gardu]" not in line]


def test_pip_and_uv_install_for_one_job_and_never_where_the_agent_is(plain, tmp_path):
    client = plain.customer()
    wheel(tmp_path / "wheels", "salam", 1)
    for name in "sapa", "sama", "saya":
        wheel(tmp_path / "wheels", name, 2)
    at_once = "import subprocess, sys\n"
    at_once += "subprocess.run([sys.executable, '-m', 'pip', 'install', '-q', 'salam', 'numpy'])\n"
    files = {"first.py": f"{at_once}import salam", "rank.py": "import salam; salam.main()"}
    [pip] = importlib.util.find_spec("pip").submodule_search_locations
    command = f"""python -m uv pip install -q wheels/saya-*
        uv pip install -q --system wheels/sama-*
        python first.py
        salam
        PYTHONPATH=. torchrun --nproc-per-node=1 rank.py
        python -m venv --without-pip own
        own/bin/python {pip} install -q sapa
        own/bin/sapa"""
    job, log = run(client, command, code=code_of(client, tmp_path, files), env=OFFLINE)
    assert re.findall(r"(?m)^sa\w+ \d$", log) == ["salam 1", "salam 1", "sapa 2"], log
    installed = ["salam", "sama", "saya"]
    assert not any(map(importlib.util.find_spec, installed))
    software = client.software(job.id)
    assert (software.python, software.installed) == (platform.python_version(), installed)
    assert software.packages["numpy"] == version("numpy")


def test_a_session_installs_on_top_of_the_requirements_and_leaves_their_cache(sandbox, tmp_path):
    client = sandbox.customer()
    wheel(tmp_path / "wheels", "salam", 1)
    wheel(tmp_path / "wheels", "salam", 2)
    spec = {"code": client.upload_code(tmp_path).id, "env": OFFLINE, "requirements": ["salam==1"]}
    job = client.submit({"command": f"salam; {wait_for_file('done')}; salam", **spec})
    await_log(client, job, "salam 1")
    done = Inside(sandbox, client, job).exec("sh", "-c", "pip install --user salam==2; touch done")
    assert client.wait(job.id).state == "succeeded"
    assert printed(log_of(client, job)) == ["salam 1", "salam 2"], done
    login = {"GARDU_URL": sandbox.url, "GARDU_API_KEY": client.key}
    assert f"salam 2, torch {version('torch')}" in gardu("show", job.id, **login).stdout
    assert "\nsalam==2\n" in gardu("show", job.id, "--packages", **login).stdout
    assert run(client, "salam", **spec)[1] == "[gardu] The requirements are cached.\nsalam 1\n"


def test_a_setup_is_cached_until_something_that_it_used_differs(sandbox, tmp_path):
    client, other = sandbox.customer(), sandbox.customer()
    setup = """sh tools/build.sh
        echo "${TOKEN:-none}" | wc -c >~/token
        mv old moved; echo more >>notes; touch /tmp/left
        cp /bin/echo $GARDU_SETUP_DIR/bin/say"""
    files = {"tools/build.sh": "mkdir out\r\ncp word out/\r\n", "word": "a\n", "train.py": ""}
    files |= {"old/file": "m\n", "notes": "n\n"}
    command = "say $(cat out/word ~/token moved/file notes); test ! -e old -a ! -e /tmp/left"
    command += " -a ! -w $GARDU_SETUP_DIR/bin"

    def result(changes, secrets=("TOKEN",), customer=client):
        code = code_of(customer, tmp_path, changes)
        job, log = run(customer, command, setup=setup, code=code, secrets=secrets)
        assert (job.state, list(customer.outputs(job.id))) == ("succeeded", []), job.reason
        return re.search(r"The setup is (\w+)", log)[1], *printed(log)

    client.set_secret("TOKEN", "secret")
    assert result(files) == ("done", "a 7 m n more")
    assert result({"train.py": "edited"}) == ("cached", "a 7 m n more")
    assert result({"word": "b\n"}) == ("done", "b 7 m n more")
    assert result({"old/file": "o\n"}) == ("done", "b 7 o n more")
    assert result({"new.py": ""}) == ("done", "b 7 o n more")
    assert result({}, secrets=()) == ("done", "b 5 o n more")
    assert result({}, secrets=(), customer=other) == ("done", "b 5 o n more")


def test_tangled_files_are_not_the_platforms_fault(sandbox):
    deep = "import os\nfor _ in range(30): os.mkdir('d' * 200); os.chdir('d' * 200)"
    chain = "import os\nfor n in range(3000): os.symlink(str(n + 1), str(n))"
    command = f'rm -r ddd*; cd /gardu/python; python -c "{chain}"; mv lib old; ln -s 0 lib'
    job, log = run(sandbox.customer(), command, setup=f'python -c "{deep}"')
    assert (job.state, len(job.attempts), job.refunded_idr) == ("succeeded", 1, 0), log


def test_the_agent_does_not_read_a_huge_file_that_a_build_has_left(sandbox, tmp_path):
    client = sandbox.customer()
    wheel(tmp_path, "salam", 1)
    backend = """import os, shutil
def build_wheel(folder, *_, **__):
    open("holes", "w").truncate(2**40)
    return os.path.basename(shutil.copy("salam-1-py3-none-any.whl", folder))"""
    project = PROJECT[PROJECT.index("[build-system]") :]
    code = code_of(client, tmp_path, {"pyproject.toml": project, "backend.py": backend})
    spec = {"code": code, "requirements": ["."], "env": OFFLINE}
    job, log = run(client, "salam", setup="rm holes", **spec)
    assert printed(log) == ["salam 1"], job.reason


def test_a_setup_that_writes_a_secret_to_a_file_is_not_kept_on_the_node(sandbox):
    client = sandbox.customer()
    client.set_secret("TOKEN", "open-sesame")
    _, log = run(client, "cat ~/token", setup="echo $TOKEN | tee ~/token", secrets=["TOKEN"])
    assert "not cached: it has written the secret TOKEN to a file." in log
    assert ("setup: ***" in log, printed(log)) == (True, ["***"])
    [cache] = sandbox.folder.glob(f"**/packages/{client.org_id}")
    assert not [*cache.glob("*.json"), *cache.glob("*/home")]


def test_a_setup_that_fails_names_its_line_and_costs_nothing(sandbox):
    client = sandbox.customer()
    setup = ["echo first", "sh -c 'echo why; exit 3' | cat", "echo never"]
    for _ in range(2):  # Nor is it cached.
        job, _ = run(client, "true", setup=setup, retries=1)
        assert (job.reason.code, job.cost_idr, len(job.attempts)) == ("setup_failed", 0, 1)
        assert "code 3.\n  first\n  why\nIt failed at line 2: sh -c" in job.reason.message


def test_a_setup_is_ended_at_its_time_limit(tmp_path):
    with Embedded(tmp_path, nodes=1, install_timeout_seconds=1) as hasty:
        job, _ = run(hasty.customer(), "true", setup="sleep 600")
    assert (job.reason.code, job.cost_idr) == ("setup_failed", 0)
    assert "the setup took more than 1s" in job.reason.message


def test_with_no_isolation_a_setup_is_cached_unless_it_has_the_jobs_paths(plain, tmp_path):
    client = plain.customer()
    wheel(tmp_path / "wheels", "salam", 1)
    spec = {"code": client.upload_code(tmp_path).id, "env": OFFLINE, "nodes": 2}
    for how in "done", "cached":
        job, log = run(client, "salam", setup="pip install -q salam", **spec)
        assert (log.count(f"setup is {how}"), log.count("salam 1")) == (2, 2), (job.reason, log)
        assert client.software(job.id).installed == ["salam"]
        job, log = run(client, 'test "$(cat ~/here)" = "$PWD"', setup="pwd >~/here", **spec)
        assert (job.state, log.count("setup is not cached")) == ("succeeded", 2)


def test_versions_are_resolved_again_after_a_day_and_stay_for_a_whole_job(plain, tmp_path):
    client, gate = plain.customer(), tmp_path / "gate"
    spec = {"requirements": ["salam"], "nodes": 2}
    spec["env"] = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}

    def set_age(nodes, days):
        for notes in plain.folder.glob(f"[{nodes}]/packages/{client.org_id}/*.json"):
            build = json.loads(notes.read_text())
            notes.write_text(json.dumps(build | {"made_at": time.time() - days * 86400}))

    def versions(log):
        return "".join(re.findall(r"\] salam (\d)", log))

    wheel(tmp_path, "salam", 1)
    assert versions(run(client, "salam", **spec)[1]) == "11"
    set_age("ab", days=0)  # A node that began late was told the versions, and counts them as old.
    wheel(tmp_path, "salam", 2)
    assert versions(run(client, "salam", **spec)[1]) == "11"
    set_age("a", days=1)
    assert versions(run(client, "salam", **spec)[1]) in ("11", "22")
    set_age("ab", days=1)
    command = f"salam; {wait_for_file(gate)}; test $GARDU_ATTEMPT = 2"
    job = client.submit({"command": command, "retries": 1, **spec})
    await_log(client, job, r"\] salam", count=2)
    wheel(tmp_path, "salam", 3)
    set_age("ab", days=1)
    gate.touch()
    assert (client.wait(job.id).state, versions(log_of(client, job))) == ("succeeded", "2222")

    for file in tmp_path.glob("*.whl"):
        file.unlink()
    _, log = run(client, "salam", **spec | {"nodes": 1})
    assert ("could not be resolved again" in log, printed(log)) == (True, ["salam 2"])


def test_a_uv_project_gets_what_is_locked_and_nothing_else(sandbox, tmp_path):
    client = sandbox.customer()
    wheel(tmp_path / "wheels", "salam", 1)
    wheel(tmp_path / "wheels", "sapa", 3)
    files = {"pyproject.toml": PROJECT, "backend.py": EDITABLE_BACKEND}
    files[".python-version"] = "# Pinned.\n{}.{}\n".format(*sys.version_info)
    code_of(client, tmp_path, files | {"src/mine.py": "from built import WORD; print(WORD)"})
    lock = [Path(sys.executable).with_name("uv"), "lock", "--no-cache", "-p", sys.executable]
    subprocess.run(lock, cwd=tmp_path, env=clean_env(UV_OFFLINE="1"), check=True)
    wheel(tmp_path / "wheels", "salam", 2)
    command = "salam; sapa; uv run -q -m mine; python -c 'import numpy' 2>/dev/null || echo alone"
    spec = {"env": OFFLINE, "requirements": ["pyproject.toml[more]"]}
    for how in "installed", "cached":
        job, log = run(client, command, code=client.upload_code(tmp_path).id, **spec)
        assert printed(log) == ["salam 1", "sapa 3", "built", "alone"], job.reason
        assert f"The requirements are {how}." in log
    assert {"mine", "salam", "sapa"} <= set(client.software(job.id).installed)

    stale = code_of(client, tmp_path, {"pyproject.toml": PROJECT.replace('"salam"', '"salam>1"')})
    job, _ = run(client, command, code=stale, **spec | {"requirements": ["uv.lock"]})
    assert (job.reason.code, job.cost_idr) == ("requirements_failed", 0)
    assert "uv lock" in job.reason.message
    job, _ = run(
        client, "true", code=code_of(client, tmp_path, {".python-version": "3.99"}), **spec
    )
    assert job.reason.code == "python_unavailable"


def test_another_python_has_its_own_pip_and_none_of_the_nodes_programs(sandbox, tmp_path):
    others = {"3.12", "3.13", "3.10"} - {"{}.{}".format(*sys.version_info)}
    wanted = next(filter(interpreters.of_version, sorted(others, reverse=True)), None)
    if wanted is None:
        pytest.skip("this machine has only one Python")
    client = sandbox.customer()
    wheel(tmp_path / "wheels", "salam", 1)
    command = "python -m pip install -q salam; salam; python3 -V; pytest --version"
    job, log = run(
        client, command, python=wanted, code=client.upload_code(tmp_path).id, env=OFFLINE
    )
    software = client.software(job.id)
    assert printed(log) == ["salam 1", f"Python {software.python}"], job.reason
    assert software.python.startswith(f"{wanted}.")
    assert (job.exit_code, "'pytest' is not in the job's Python" in log) == (127, True)


def test_the_nodes_own_python_keeps_its_packages_and_an_absent_one_costs_nothing(sandbox):
    client, own = sandbox.customer(), "{}.{}".format(*sys.version_info)
    assert run(client, "python -c 'import rich'", python=own)[0].state == "succeeded"
    job, _ = run(client, "true", python="3.99", env=OFFLINE)
    assert (job.reason.code, job.cost_idr) == ("python_unavailable", 0)
    assert "there is no Python 3.99" in job.reason.message
