"""The geometry of small charts. The page's own HTML labels them, so they fit any width."""

import math
from collections.abc import Callable, Mapping, Sequence
from datetime import date, timedelta
from typing import NamedTuple

from gardu_server.core.months import Month
from gardu_server.web import formats

WIDTH, HEIGHT = 1000, 200
_LARGEST_DRAWN = 1e30
Points = Sequence[tuple[float, float | None]]
Labeller = Callable[[float], str]


class Bar(NamedTuple):
    x: float
    width: float
    height: float
    title: str


class Chart(NamedTuple):
    y_labels: list[str]  # From the top.
    x_labels: list[str]
    latest: str
    paths: Mapping[str, str] = {}
    bars: Sequence[Bar] = ()


def lines(
    series: Mapping[str, Points], x_label: Labeller, y_label: Labeller, top: float = 0
) -> Chart | None:
    """A value that cannot be drawn, such as NaN, breaks the line and is named if it is the last."""
    known = {name: [(x, y) for x, y in points if y is not None] for name, points in series.items()}
    if not (every := [point for points in known.values() for point in points]):
        return None
    left, right = min(x for x, _ in every), max(x for x, _ in every)
    drawn = [y for _, y in every if _can_be_drawn(y)]
    bottom = -_rounded_up(-min(drawn)) if any(y < 0 for y in drawn) else 0
    top = _rounded_up(max([top, *drawn]))

    def path(points: list[tuple[float, float]]) -> str:
        strokes, pen = [], "M"
        for x, y in points:
            height = HEIGHT * (top - y) / (top - bottom)
            if not _can_be_drawn(y):
                pen = "M"
            elif left == right or len(points) == 1:
                return f"M0 {height:.1f}H{WIDTH}"
            else:
                strokes.append(f"{pen}{WIDTH * (x - left) / (right - left):.1f} {height:.1f}")
                pen = "L"
        return "".join(strokes)

    latest = every[-1][1]
    return Chart(
        [y_label(y) for y in (top, (top + bottom) / 2, bottom)],
        [x_label(x) for x in dict.fromkeys((left, right))],
        y_label(latest) if _can_be_drawn(latest) else formats.figure(latest),
        {name: path(points) for name, points in known.items() if points},
    )


def _can_be_drawn(value: float) -> bool:
    return abs(value) < _LARGEST_DRAWN


def bars(values: Sequence[tuple[str, float]], y_label: Labeller, exact: Labeller) -> Chart | None:
    if not any(value > 0 for _, value in values):
        return None
    top, step = _rounded_up(max(value for _, value in values)), WIDTH / len(values)
    return Chart(
        [y_label(y) for y in (top, top / 2, 0)],
        [values[at][0] for at in dict.fromkeys((0, len(values) // 2, len(values) - 1))],
        "",
        bars=[
            Bar((at + 0.15) * step, 0.7 * step, HEIGHT * value / top, f"{name}: {exact(value)}")
            for at, (name, value) in enumerate(values)
            if value > 0
        ],
    )


def spend_by_day(month: Month, spent_idr: Mapping[str, int]) -> Chart | None:
    first = date.fromisoformat(f"{month.name}-01")
    days = [first + timedelta(days=n) for n in range(31)]
    values = [
        (formats.day(on, "d MMM"), spent_idr.get(on.isoformat(), 0))
        for on in days
        if on.month == first.month
    ]
    return bars(values, formats.short_rupiah, formats.rupiah)


def _rounded_up(value: float) -> float:
    """To a number whose half is round too."""
    if value < 1e-30:
        return 1
    unit = 10.0 ** math.floor(math.log10(value))
    return next(
        step * unit for step in (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10, 20) if step * unit >= value
    )
