"""A pod has its GPUs from the start, so none of the customer's code may run there unbilled."""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from gardu_agent.attempts.software import providing
from gardu_agent.attempts.software.packages import Packages
from gardu_agent.context import AttemptContext
from gardu_agent.errors import AttemptError
from gardu_agent.runtimes.pod import PodRuntime
from gardu_agent.storage.package_cache import PackageCache


def in_a_pod(folder, fields):
    job = {"attempt_id": "att", "nodes": 1, "outbound": None, "setup": None, "python": None}
    job |= {"org_id": "org", "code_id": "code"}
    node = SimpleNamespace(runtime=PodRuntime(), data_dir=folder, packages=PackageCache(folder, 0))
    context = AttemptContext(node, SimpleNamespace(**job | fields), on_change=None)
    context.workspace.control.mkdir(parents=True)
    work = context.workspace.work
    work.mkdir(parents=True)
    for name in "work", "home", "/tmp":
        context.add_mount(work, name)
    (work / "uv.lock").touch()
    (work / "pyproject.toml").write_text('[project]\nname = "mine"\ndependencies = ["tqdm"]')
    return context


def test_a_project_with_a_lock_gets_its_list_from_pip_and_is_told_so(tmp_path):
    context = in_a_pod(tmp_path, {"requirements": ["./pyproject.toml"]})
    plan = json.loads(Packages(context, has_engine=False)._plan_as_json(tmp_path, {}))
    assert plan["uv_options"] == []
    _, _, listed, *_ = plan["pip_runs"][0]["options"]
    assert Path(listed).read_text() == "tqdm\n"
    assert "uv.lock is not used" in context.workspace.log_file.read_text()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"setup": "make"}, "'setup' cannot run on Kubernetes"),
        ({"requirements": ["./uv.lock"]}, "and 'uv.lock' is not"),
    ],
    ids=["setup", "uv"],
)
def test_what_could_run_the_customers_code_is_refused(tmp_path, fields, words):
    context = in_a_pod(tmp_path, fields)
    with pytest.raises(AttemptError) as caught:
        asyncio.run(providing.provide(context, has_engine=False))
    assert words in str(caught.value.failure.message)
