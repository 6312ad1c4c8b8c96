"""A sweep's grid, and what each of its names sets. `job.trials` makes the jobs."""

import difflib
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import product
from typing import Annotated, Any, NamedTuple, Self, get_args

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, model_validator

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.spec.fields import Input, PositiveCount, Text, listed
from gardu.spec.recipes import catalogue
from gardu.spec.recipes.base import Recipe
from gardu.spec.recipes.model_options import DEBUG

MAX_SWEEP_JOBS = 1000
_VARIABLE_PREFIX = "env."
# Those of the libraries under a recipe. Any other variable must be written as env.NAME.
_READ_BY_RECIPES = re.compile(
    r"(BNB|CUBLAS|CUBLASLT|CUDA|CUDNN|DEEPSPEED|DS|FI|GLOO|HF|HIP|HSA|KMP|LD|MALLOC|MIOPEN|MKL|NCCL"
    r"|NVIDIA|OMP|OPENBLAS|PET|PYTORCH|RCCL|ROCBLAS|TOKENIZERS|TORCH|TORCHINDUCTOR|TRANSFORMERS"
    r"|TRITON|UCX)_.*|PYTHON.*"
)
_TEXT = TypeAdapter[str](Text)

OptionPath = tuple[str, ...]

# What other trainers call them. These only make a suggestion.
_OTHER_NAMES = {
    "lr": "learning_rate",
    "batch_size": "global_batch",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "r": "lora_rank",
    "rank": "lora_rank",
    "wd": "weight_decay",
}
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
    ] = Field(description="The values to try for each variable or recipe option.")
    max_concurrent: PositiveCount | None = Field(None, description="Most jobs running at once.")

    @property
    def jobs(self) -> int:
        return math.prod(map(len, self.grid.values()))

    @model_validator(mode="after")
    def _not_too_many(self) -> Self:
        if self.jobs > MAX_SWEEP_JOBS:
            problem = Message("spec.too_many_trials", jobs=self.jobs, most=MAX_SWEEP_JOBS)
            raise FieldError("grid", problem)
        return self


class Targets(NamedTuple):
    """What each name of a grid sets."""

    variables: dict[str, str]
    options: dict[str, OptionPath]


def with_first_trials_options(given: object) -> object:
    """Of a spec as it was sent, whose recipe may then leave a required option to the grid."""
    if not (isinstance(given, dict) and given.get("sweep") and given.get("recipe")):
        return given
    try:
        sweep = SweepSpec.model_validate(given["sweep"])
        options = catalogue.options_of(given["recipe"])
        targets = targets_of(sweep, catalogue.RECIPES[options["name"]])
        return given | {"recipe": recipe_at(next(points(sweep.grid)), options, targets)}
    except ValueError:
        return given  # Validating its fields names the mistake, and where it is.


def require_each_value_once(sweep: SweepSpec) -> None:
    for name, values in sweep.grid.items():
        [(text, count)] = Counter(map(as_text, values)).most_common(1)
        if count > 1:
            raise _bad_name(name, Message("spec.grid_value_twice", text=text[:60]))


def targets_of(sweep: SweepSpec, kind: type[Recipe] | None) -> Targets:
    targets = Targets({}, {})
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
    if path := _find_option(kind, name):
        return path
    if _READ_BY_RECIPES.fullmatch(name):
        return name
    if near := _nearest_option(kind, name):
        raise _bad_name(name, Message("spec.grid_unknown_option_near", near=near))
    raise _bad_name(name, Message("spec.grid_unknown_option"))


def recipe_at(point: Point, options: dict[str, Any], targets: Targets) -> Recipe:
    # The shallowest first, so that `model.vocab` changes the `model` of the same trial.
    for name, path in sorted(targets.options.items(), key=lambda pair: len(pair[1])):
        options = _with_value(options, path, point[name])
    return catalogue.read(options)


def _bad_name(name: str, problem: Message) -> ValidationError:
    return located(FieldError(name, problem), "sweep", "grid")


def located(error: FieldError, *above: str) -> ValidationError:
    """With its whole path, by which a spec file finds its line."""
    return ValidationError.from_exception_data(
        "sweep", [{"type": "value_error", "loc": above, "input": None, "ctx": {"error": error}}]
    )


def _find_option(kind: type[Recipe], name: str) -> OptionPath | None:
    """`layout.tp`, `recipe.layout.tp`, `LAYOUT_TP` and `tp` are one option."""
    return _paths_by_spelling(kind).get(_spelling(name))


def _nearest_option(kind: type[Recipe], name: str) -> str | None:
    paths, spelling = _paths_by_spelling(kind), _spelling(name)[:100]
    near = difflib.get_close_matches(_OTHER_NAMES.get(spelling, spelling), paths, n=1, cutoff=0.7)
    return ".".join(paths[near[0]]) if near else None


def _with_value(options: dict[str, Any], path: OptionPath, value: object) -> dict[str, Any]:
    if len(path) == 1:
        return options | {path[0]: value}
    outer, inner = path
    held = options.get(outer) or (DEBUG if outer == "model" else {})
    if not isinstance(held, dict):  # A known model, one of whose sizes is to change.
        held = {"like": held}
    others = {key: kept for key, kept in held.items() if key != inner}
    return options | {outer: others if value is None else others | {inner: value}}


def _spelling(name: str) -> str:
    return re.sub(r"[\s._-]+", "_", name.lower()).strip("_").removeprefix("recipe_")


@cache
def _paths_by_spelling(kind: type[Recipe]) -> dict[str, OptionPath]:
    paths: dict[str, OptionPath] = {name: (name,) for name in kind.model_fields if name != "name"}
    for outer, field in kind.model_fields.items():
        for nested in (field.annotation, *get_args(field.annotation)):
            if isinstance(nested, type) and issubclass(nested, Input):
                for inner in nested.model_fields:
                    paths[f"{outer}_{inner}"] = (outer, inner)
                    paths.setdefault(inner, (outer, inner))
    return paths
