"""A request that the planner cannot use."""

from pydantic import ValidationError

from gardu.errors import InputError
from gardu.spec.fields import explain


class BadField(InputError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}" if field else problem)
        self.field, self.problem = field, problem

    def within(self, parent: str) -> "BadField":
        return BadField(".".join(filter(None, (parent, self.field))), self.problem)


def first_of(error: ValidationError) -> BadField:
    path, problem = explain(error.errors()[0])
    return BadField(".".join(path), str(problem))
