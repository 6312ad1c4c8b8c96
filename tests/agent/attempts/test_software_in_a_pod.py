"""A pod has its GPUs from the start, so none of the customer's code may run there unbilled."""

import asyncio
from types import SimpleNamespace

import pytest

from gardu_agent.attempts.software import providing
from gardu_agent.context import AttemptContext
from gardu_agent.errors import AttemptError
from gardu_agent.runtimes.pod import PodRuntime


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"setup": "make"}, "'setup' cannot run on Kubernetes"),
        ({"requirements": ["./uv.lock"]}, "and 'uv.lock' is not"),
    ],
    ids=["setup", "uv"],
)
def test_what_could_run_the_customers_code_is_refused(tmp_path, fields, words):
    job = {"attempt_id": "att", "nodes": 1, "outbound": None, "setup": None, "python": None}
    node = SimpleNamespace(runtime=PodRuntime(), data_dir=tmp_path)
    context = AttemptContext(node, SimpleNamespace(**job | fields), on_change=None)
    context.workspace.work.mkdir(parents=True)
    for name in "work", "home", "/tmp":
        context.add_mount(context.workspace.work, name)
    for name in "uv.lock", "pyproject.toml":
        (context.workspace.work / name).touch()
    with pytest.raises(AttemptError) as caught:
        asyncio.run(providing.provide(context, has_engine=False))
    assert words in str(caught.value.failure.message)
