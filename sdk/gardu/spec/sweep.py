"""A sweep's grid, and the trials that it makes of a job's spec. See docs/scheduling.md."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import product
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, model_validator

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.spec.fields import Count, Input, Text, explain, listed
from gardu.spec.recipes import catalogue, option_paths
from gardu.spec.recipes.base import Recipe
from gardu.spec.recipes.option_paths import OptionPath

if TYPE_CHECKING:
    from gardu.spec.job import JobSpec

MAX_SWEEP_JOBS = 1000
_MOST_SPEC_BYTES = 32 * 2**20  # Of all of a sweep's jobs together.
_VARIABLE_PREFIX = "env."
# Those of the libraries under a recipe. Any other variable must be written as env.NAME.
_READ_BY_RECIPES = re.compile(
    r"(BNB|CUBLAS|CUBLASLT|CUDA|CUDNN|DEEPSPEED|DS|FI|GLOO|HF|HIP|HSA|KMP|LD|MALLOC|MIOPEN|MKL|NCCL"
    r"|NVIDIA|OMP|OPENBLAS|PET|PYTORCH|RCCL|ROCBLAS|TOKENIZERS|TORCH|TORCHINDUCTOR|TRANSFORMERS"
    r"|TRITON|UCX)_.*|PYTHON.*"
)
_TEXT = TypeAdapter[str](Text)

Point = dict[str, Any]  # One value for each name of the grid.


def _value(given: object) -> object:
    """Text as it was typed. A recipe's option may also be null, a list or a set of pairs."""
    if given is None or isinstance(given, dict | list):
        return given
    return _TEXT.validate_python(given)


def _listed(values: object) -> object:
    if isinstance(values, str) and "," in values:
        raise ValueError(Message("spec.grid_one_value"))
    return listed(values)


def _flattened(grid: object) -> object:
    """`layout: {tp: [1, 2]}` is `layout.tp: [1, 2]`."""
    if not isinstance(grid, dict):
        return grid
    flat: dict[str, object] = {}
    waiting = list(reversed(grid.items()))
    while waiting:
        name, values = waiting.pop()
        name = _TEXT.validate_python(name)
        if isinstance(values, dict) and values:
            waiting += [(f"{name}.{key}", inner) for key, inner in reversed(values.items())]
        elif name in flat:
            raise FieldError(name, Message("spec.grid_name_twice"))
        else:
            flat[name] = values
    return flat


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def points(grid: Mapping[str, list[Any]]) -> Iterator[Point]:
    """In the order of a sweep's jobs: the last name changes fastest."""
    return (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))


_Values = Annotated[
    list[Annotated[Any, BeforeValidator(_value)]], Field(min_length=1), BeforeValidator(_listed)
]


class SweepSpec(Input):
    """One job for each combination of values, which are variables or the recipe's options."""

    grid: Annotated[
        dict[str, _Values], Field(min_length=1, max_length=32), BeforeValidator(_flattened)
    ]
    max_concurrent: Annotated[Count, Field(ge=1)] | None = None

    @property
    def jobs(self) -> int:
        return math.prod(map(len, self.grid.values()))

    @model_validator(mode="after")
    def _not_too_many(self) -> Self:
        if self.jobs > MAX_SWEEP_JOBS:
            raise FieldError(
                "grid", Message("spec.too_many_trials", jobs=self.jobs, most=MAX_SWEEP_JOBS)
            )
        return self


class Trial(NamedTuple):
    number: int
    point: Point
    spec: "JobSpec"

    @property
    def label(self) -> str:
        values = (f"{name}={as_text(value)[:40]}" for name, value in self.point.items())
        return f"{self.number} ({', '.join(values)})"

    def refusal(self, field: str, problem: Message) -> Message:
        return Message("spec.trial_refused", trial=self.label, field=field, problem=problem)


class _Targets(NamedTuple):
    """What each name of a grid sets."""

    variables: dict[str, str]
    options: dict[str, OptionPath]


def variables(spec: "JobSpec") -> dict[str, list[Any]]:
    """The variables that its grid sets, each with its values."""
    if spec.sweep is None:
        return {}
    targets = _targets(spec.sweep, type(spec.recipe) if spec.recipe else None)
    return {variable: spec.sweep.grid[name] for name, variable in targets.variables.items()}


def trials(spec: "JobSpec") -> list[Trial]:
    """Each still has the `sweep`. Raises a validation error for one that is invalid or a repeat."""
    if spec.sweep is None:
        return []
    _require_small(spec, spec.sweep)
    _require_each_value_once(spec.sweep)
    targets = _targets(spec.sweep, type(spec.recipe) if spec.recipe else None)
    made = []
    for number, point in enumerate(points(spec.sweep.grid), 1):
        env = spec.env | {variable: point[name] for name, variable in targets.variables.items()}
        own = spec.model_copy(update={"name": f"{spec.name[:95]}-{number}", "env": env})
        made.append(_with_own_recipe(Trial(number, point, own), targets))
    if problem := repeated(made):
        raise _located(FieldError("grid", problem), "sweep")
    return made


def repeated(made: list[Trial]) -> Message | None:
    """What to say if two of them would do the same work."""
    first_by_work: dict[tuple[object, ...], Trial] = {}
    for trial in made:
        recipe = trial.spec.recipe
        work = (recipe and recipe.effective().model_dump_json(), *trial.spec.env.values())
        first = first_by_work.setdefault(work, trial)
        if first is not trial:
            return Message("spec.trials_repeat", first=first.label, second=trial.label)
    return None


def with_first_trials_options(given: object) -> object:
    """Of a spec as it was sent, whose recipe may then leave a required option to the grid."""
    if not (isinstance(given, dict) and given.get("sweep") and given.get("recipe")):
        return given
    try:
        sweep = SweepSpec.model_validate(given["sweep"])
        options = catalogue.options_of(given["recipe"])
        targets = _targets(sweep, catalogue.RECIPES[options["name"]])
        return given | {"recipe": _recipe_at(next(points(sweep.grid)), options, targets)}
    except ValueError:
        return given  # Validating its fields names the mistake, and where it is.


def _require_small(spec: "JobSpec", sweep: SweepSpec) -> None:
    each_bytes = len(spec.model_dump_json(exclude={"sweep"}))
    each_bytes += sum(max(len(as_text(v)) for v in values) for values in sweep.grid.values())
    if each_bytes * sweep.jobs > _MOST_SPEC_BYTES:
        raise FieldError("sweep", Message("spec.sweep_too_large", most_bytes=_MOST_SPEC_BYTES))


def _require_each_value_once(sweep: SweepSpec) -> None:
    for name, values in sweep.grid.items():
        [(text, count)] = Counter(map(as_text, values)).most_common(1)
        if count > 1:
            raise _bad_name(name, Message("spec.grid_value_twice", text=text[:60]))


def _targets(sweep: SweepSpec, kind: type[Recipe] | None) -> _Targets:
    targets = _Targets({}, {})
    name_by_target: dict[str | OptionPath, str] = {}
    for name in sweep.grid:
        target = _target(name, kind)
        if (first := name_by_target.setdefault(target, name)) != name:
            raise _bad_name(name, Message("spec.grid_same_target", name=first))
        if isinstance(target, str):
            targets.variables[name] = target
        else:
            targets.options[name] = target
    return targets


def _target(name: str, kind: type[Recipe] | None) -> str | OptionPath:
    if kind is None or name.startswith(_VARIABLE_PREFIX):
        return name.removeprefix(_VARIABLE_PREFIX)
    if path := option_paths.find(kind, name):
        return path
    if _READ_BY_RECIPES.fullmatch(name):
        return name
    if near := option_paths.nearest(kind, name):
        raise _bad_name(name, Message("spec.grid_unknown_option_near", near=near))
    raise _bad_name(name, Message("spec.grid_unknown_option"))


def _recipe_at(point: Point, options: dict[str, Any], targets: _Targets) -> Recipe:
    # The shallowest first, so that `model.vocab` changes the `model` of the same trial.
    for name, path in sorted(targets.options.items(), key=lambda pair: len(pair[1])):
        options = option_paths.with_value(options, path, point[name])
    return catalogue.read(options)


def _with_own_recipe(trial: Trial, targets: _Targets) -> Trial:
    spec = trial.spec
    if spec.recipe is None or not targets.options:
        return trial
    try:
        recipe = _recipe_at(trial.point, spec.recipe.model_dump(exclude_unset=True), targets)
        if not spec.exclusive:  # Or only the server knows the GPUs.
            recipe = recipe.fitted(spec.nodes, spec.gpus_per_node)
    except ValidationError as error:
        path, message = explain(error.errors()[0])
    except FieldError as error:
        path, message = (error.field,), error.problem
    else:
        return trial._replace(spec=spec.model_copy(update={"recipe": recipe}))
    problem = trial.refusal(".".join(("recipe", *path)), message)
    raise _located(FieldError("grid", problem), "sweep")


def _bad_name(name: str, problem: Message) -> ValidationError:
    return _located(FieldError(name, problem), "sweep", "grid")


def _located(error: FieldError, *above: str) -> ValidationError:
    """With its whole path, by which a spec file finds its line."""
    return ValidationError.from_exception_data(
        "sweep", [{"type": "value_error", "loc": above, "input": None, "ctx": {"error": error}}]
    )
