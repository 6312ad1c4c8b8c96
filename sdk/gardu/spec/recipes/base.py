"""What all recipes' options have in common."""

import re
from typing import Annotated, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field

from gardu.messages import Message
from gardu.spec.fields import Input, Note
from gardu.spec.job_folder import JobFolder


class Place(NamedTuple):
    """A file or a folder: `NAME:/path` in a volume, or else a path in the job's code."""

    volume: str | None
    path: str

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"([A-Za-z0-9][A-Za-z0-9_-]*):(.*)", text)
        volume, path = (match[1].lower(), match[2]) if match else (None, text)
        parts = [part for part in re.split(r"[/\\]", path) if part not in ("", ".")]
        if ".." in parts or (volume is None and (not path or path.startswith("/"))):
            raise ValueError(Message("recipes.not_a_place"))
        return cls(volume, "/".join(parts))

    def __str__(self) -> str:
        return f"{self.volume}:/{self.path}" if self.volume else self.path or "."


Location = Annotated[Note, AfterValidator(lambda text: str(Place.parse(text)))]


def _real(value: object) -> object:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    text = str(value).strip()
    if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", text):
        raise ValueError(Message("recipes.ambiguous_comma", text=text))
    if not re.fullmatch(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?", text):
        raise ValueError(Message("recipes.not_a_number", text=text[:40]))
    return float(text.replace(",", "."))


_AS_TYPED = BeforeValidator(_real, json_schema_input_type=float | str)
Real = Annotated[float, Field(ge=0, allow_inf_nan=False), _AS_TYPED]
PositiveReal = Annotated[float, Field(gt=0, allow_inf_nan=False), _AS_TYPED]
Fraction = Annotated[float, Field(ge=0, le=1), _AS_TYPED]
LearningRate = Annotated[float, Field(gt=0, le=1), _AS_TYPED]


class Recipe(Input):
    """Subclasses add their options. The first line of their docstring is what customers see."""

    name: str

    def fitted(self, nodes: int, gpus_per_node: int) -> Self:
        """With what was left out filled in. Raises a `FieldError` if it cannot run on these."""
        return self

    def effective(self) -> Self:
        """With defaults spelt out and unread options reset: equal where the work is the same."""
        return self

    def _without(self, *options: str) -> Self:
        defaults = {option: type(self).model_fields[option].default for option in options}
        return self.model_copy(update=defaults)

    def result_bytes(self, *, has_gpus: bool) -> int:
        """What its options alone say that it outputs. Its preparation may know of more."""
        return 0

    def job_folders(self) -> list[JobFolder]:
        """What it reads of other jobs' outputs and checkpoints."""
        return []

    def places(self) -> dict[str, Place]:
        """What it reads, by the option that names it."""
        return {}

    def hub_model(self) -> str | None:
        """The model that it downloads, which a node keeps for the organisation's next job."""
        return None
