import pytest

from benchmarks.planner_runs import DATA
from gardu.planner import plans
from gardu.planner.request import PlanRequest


@pytest.fixture
def plan():
    return lambda model="llama-3.1-8b", **asked: plans.plan(PlanRequest(model=model, **asked))


@pytest.fixture
def best(plan):
    return lambda *model, **asked: plan(*model, **asked).options[0]


@pytest.fixture
def measured():
    if not DATA.is_dir():
        pytest.skip("the measured runs in ../shared/data are absent")
    return DATA
