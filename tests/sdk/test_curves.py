import math

from hypothesis import given
from hypothesis import strategies as st

from gardu.curves import Curve

STEPS = st.integers(-50, 5000).map(float) | st.floats(-1e29, 1e29)


@given(st.lists(st.tuples(STEPS, st.floats()), min_size=1, max_size=80), st.booleans())
def test_thinning_keeps_the_last_least_and_greatest_value(points, is_sorted):
    curve = Curve()
    for step, value in sorted(points, key=lambda point: point[0]) if is_sorted else points:
        curve.add(step, value)
        curve = curve.thinned(8)
    curve = Curve.model_validate_json(curve.model_dump_json())
    steps, finite = [p[0] for p in curve.points], [v for _, v in points if math.isfinite(v)]
    assert len(steps) <= 8
    assert steps == sorted(set(steps))
    assert (steps[-1], str(float(curve.points[-1][1]))) == (step, str(value))
    extremes = [point and point[1] for point in (curve.least, curve.greatest)]
    assert extremes == [min(finite, default=None), max(finite, default=None)]
