"""One metric of a job, step by step. The agent records it, and the server joins the attempts'."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, FiniteFloat

MOST_METRICS = 64
MOST_POINTS = 128
LARGEST_STEP = 1e30
_ALWAYS_KEPT = 4  # The last point, the least, the greatest, and the first that is not finite.

# JSON has no NaN and no infinity, so they are text, which `float` reads.
Value = FiniteFloat | Literal["NaN", "Infinity", "-Infinity"]
Step = Annotated[float, Field(ge=-LARGEST_STEP, le=LARGEST_STEP)]
Point = tuple[Step, Value]
_INFINITIES: dict[float, Value] = {math.inf: "Infinity", -math.inf: "-Infinity"}


class Curve(BaseModel):
    points: list[Point] = []  # By rising step.
    # Of all the finite values that were added, even those that have been replaced since.
    least: tuple[Step, FiniteFloat] | None = None
    greatest: tuple[Step, FiniteFloat] | None = None

    def add(self, step: float, value: float) -> None:
        """A step that is done again replaces itself and those after it."""
        points = self.points
        while points and points[-1][0] >= step:
            points.pop()
        if math.isfinite(value):
            points.append((step, value))
            self._note_extreme(step, value)
        else:
            points.append((step, "NaN" if math.isnan(value) else _INFINITIES[value]))

    def _note_extreme(self, step: float, value: float) -> None:
        if self.least is None or value < self.least[1]:
            self.least = step, value
        if self.greatest is None or value > self.greatest[1]:
            self.greatest = step, value

    def continue_with(self, later: Self) -> None:
        for step, value in later.points:
            self.add(step, float(value))
        for extreme in filter(None, (later.least, later.greatest)):
            self._note_extreme(*extreme)

    def thinned(self, most: int) -> Self:
        """A copy with at most so many points, evenly spread over the steps."""
        points = self.points
        if len(points) > most:
            first_non_finite = next((p for p in points if isinstance(p[1], str)), None)
            always = points[-1], self.least, self.greatest, first_non_finite
            spread = _spread(points, most - _ALWAYS_KEPT)
            points = [point for point in points if point in spread or point in always]
        return self.model_copy(update={"points": list(points)})


def _spread(points: Sequence[Point], most: int) -> set[Point]:
    """The first of each stretch. Its width is a power of two, so thinning again picks the same."""
    span = points[-1][0] - points[0][0]
    _, exponent = math.frexp(max(span / (most - 1), 1 / LARGEST_STEP))
    width = 2.0**exponent
    return set({point[0] // width: point for point in reversed(points)}.values())
