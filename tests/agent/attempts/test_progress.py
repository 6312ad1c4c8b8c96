import json
import math
from types import SimpleNamespace

import pytest

from gardu.protocol.agent import MAX_CURVE_POINTS
from gardu_agent.attempts.progress import ProgressFile
from gardu_server.jobs.reporting import curves


def test_a_curve_stays_small_and_spans_the_whole_run(tmp_path):
    progress = ProgressFile(path := tmp_path / "progress.jsonl")
    for first in range(0, 5000, 500):
        with path.open("a") as file:
            lines = ({"step": step, "loss": 1 / (step + 1)} for step in range(first, first + 500))
            file.writelines(f"{json.dumps(line)}\n" for line in lines)
            file.write(f'{{"step": {10**400}, "loss": 1}}\n{{"step": 1, "loss": {10**400}}}\n')
        progress.refresh(0)
    assert len(progress.curve) <= MAX_CURVE_POINTS
    assert progress.curve == [(step, 1 / (step + 1), None) for step in (*range(0, 5000, 64), 4999)]

    node = SimpleNamespace(curve=[])
    for curve in progress.curve, [(4000, 7, None)]:  # The agent has restarted.
        curves.take(node, curve)
    assert [point[0] for point in node.curve] == [*range(0, 4000, 64), 4000]


def after(tmp_path, *lines):
    (path := tmp_path / "progress.jsonl").write_text("".join(f"{line}\n" for line in lines))
    progress = ProgressFile(path)
    progress.refresh(7)
    return progress


@pytest.mark.parametrize(
    ("written", "name"),
    [
        *[("NaN", "NaN"), ("nan", "NaN"), ("-nan", "NaN"), ("Infinity", "Infinity")],
        *[("inf", "Infinity"), ("1e999", "Infinity"), ("-inf", "-Infinity")],
    ],
)
def test_a_loss_that_is_not_finite_is_a_step_and_is_named(tmp_path, written, name):
    line = f'{{"step": 2, "loss": {written}, "info": "a \\"nan\\"", "each": [{written}]}}'
    progress = after(tmp_path, '{"step": 1, "loss": 2.5}', line)
    figures = {"step": 2, "loss": None, "info": 'a "nan"', "each": [None]}
    assert progress.latest == figures | {"non_finite": {"loss": name}}
    assert progress.curve == [(1, 2.5, None), (2, name, None)]


def test_a_nan_is_still_named_on_the_steps_that_the_trainer_does_not_log(tmp_path):
    progress = after(tmp_path, '{"step": 7, "last_logged": {"step": 6, "loss": NaN}}')
    named = {"step": 6, "loss": None, "non_finite": {"loss": "NaN"}}
    assert progress.latest == {"step": 7, "last_logged": named}


def test_thinning_keeps_where_it_diverged_and_the_last_loss(tmp_path):
    losses = {401: math.nan, 777: 3}
    lines = [{"step": n, "loss": losses.get(n), "tokens_per_s": 1} for n in range(1000)]
    curve = after(tmp_path, *map(json.dumps, lines)).curve
    assert len(curve) <= MAX_CURVE_POINTS
    assert [point[:2] for point in curve if point[1]] == [(401, "NaN"), (777, 3)]


def test_a_steps_figures_may_come_in_several_lines(tmp_path):
    lines = '{"step": 1}', '{"step": 1, "loss": 2}', '{"step": 1, "tokens_per_s": 9}'
    assert after(tmp_path, *lines).curve == [(1, 2, 9)]
