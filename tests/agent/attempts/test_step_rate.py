import pytest

from gardu_agent.attempts.step_rate import StepRate


@pytest.mark.parametrize(
    ("step_by_second", "now_seconds", "expected"),
    [
        pytest.param({1: 5, 2: 5}, 3, (5, None, None), id="only-the-backlog"),
        pytest.param({1: 5, 2: 6}, 3, (6, None, 1), id="one-timed-step"),
        pytest.param({1: 10, 2: 20, 3: 30}, 4, (30, 10, 1), id="steady"),
        pytest.param({1: 10, 2: 20, 3: 30}, 102, (30, 0.2, 99), id="stalled"),
        pytest.param({0: 6, 100: 7, 200: 8}, 250, (8, 0.01, 50), id="slower-than-the-window"),
        pytest.param({0: 6, 100: 10, 110: 50}, 110, (50, 4, 0), id="slow-start-forgotten"),
        pytest.param({1: 90, 2: 99, 3: 1, 4: 3}, 4, (3, 2, 0), id="another-count"),
        pytest.param({1: 10**400}, 1, (5, None, None), id="too-large"),
    ],
)
def test_the_rate_follows_the_latest_steps(step_by_second, now_seconds, expected):
    rate = StepRate({"step": 5})
    for second, step in step_by_second.items():
        rate.note({"step": step}, second * 1000)
    steps = rate.at(now_seconds * 1000)
    assert (steps.step, steps.steps_per_second, steps.seconds_since_step) == pytest.approx(expected)
