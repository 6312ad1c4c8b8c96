"""The planner against what others have measured."""

import statistics

import pytest

from benchmarks import planner as benchmark
from benchmarks import planner_runs as data
from gardu.planner import subjects
from gardu.spec.recipes.shapes import KNOWN


def test_the_playbooks_memory_and_ranking(measured):
    runs = data.playbook(measured)
    options = [run.option() for run in runs]
    sizes = [option.memory_gib_per_gpu for option in options]
    median, high = data.errors(sizes, [run.memory_gib for run in runs])
    assert (len(runs), median <= 0.10, high <= 0.25) == (1013, True, True)
    speeds = [option.tokens_per_s_per_gpu for option in options]
    assert statistics.median(data.shares_of_best(runs, speeds)) >= 0.9


def test_mpts_runs_fit_and_have_their_speed(measured):
    runs = data.mpt(measured)
    options = [run.option() for run in runs]
    speeds = [option.tokens_per_s_per_gpu for option in options]
    assert data.errors(speeds, [run.tokens_per_s_per_gpu for run in runs])[0] <= 0.07
    assert all(option.fits for option in options)


def test_zeros_table(measured):
    errors = benchmark.zero_errors(measured)
    assert (len(errors), max(errors) <= 0.01) == (54, True)


def test_the_catalogue_has_the_published_shapes(measured):
    for name, sizes in data.published(measured)["model_shapes"].items():
        published = subjects.resolve(sizes).shape.sizes()
        assert KNOWN[name].sizes() | {"style": None} == published | {"style": None}, name


def test_parameter_counts():
    assert set(benchmark.PARAMETERS) == {name for name in KNOWN if not name.startswith("debug")}
    assert max(benchmark.parameter_errors()) <= 0.01


@pytest.mark.parametrize(("size", "hidden"), [("70M", 512), ("124M", 768), ("350M", 1024)])
def test_a_small_size_is_as_wide_as_pythia_or_gpt_2(size, hidden):
    assert subjects.resolve(size).shape.hidden == hidden


@pytest.mark.parametrize("size", ["10M", "70M", "124M", "350M", "1B", "7B", "70B", "405B", "15T"])
def test_a_size_alone_has_that_many_parameters(plan, size):
    count = float(size[:-1]) * {"M": 1e6, "B": 1e9, "T": 1e12}[size[-1]]
    assert subjects.resolve(size).shape.parameters == pytest.approx(count, rel=0.01)
