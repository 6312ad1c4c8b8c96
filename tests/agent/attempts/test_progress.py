import pytest

from gardu_agent.attempts.progress import ProgressFile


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


def test_a_nan_is_still_named_on_the_steps_that_the_trainer_does_not_log(tmp_path):
    progress = after(tmp_path, '{"step": 7, "last_logged": {"step": 6, "loss": NaN}}')
    named = {"step": 6, "loss": None, "non_finite": {"loss": "NaN"}}
    assert progress.latest == {"step": 7, "last_logged": named}
