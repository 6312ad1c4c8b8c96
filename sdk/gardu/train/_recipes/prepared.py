"""Where a recipe finds what its options name, and what `prepare` leaves for `run`."""

import os
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from gardu.errors import FieldError, InputError
from gardu.messages import Message
from gardu.spec.fields import volume_variable
from gardu.spec.recipes.base import Place
from gardu.train._recipes.ranks import from_all


def prepared_path(name: str) -> Path:
    folder = Path.home() / "recipe"
    folder.mkdir(exist_ok=True)
    return folder / name


def remark(line: str) -> None:
    """For the job's log."""
    print(f"[gardu] {line}", flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


class Plan(BaseModel):
    model_folder: Path

    def save(self) -> None:
        prepared_path("plan.json").write_text(self.model_dump_json())

    @classmethod
    def saved(cls) -> Self:
        return cls.model_validate_json(prepared_path("plan.json").read_text())


class GangPlan(Plan):
    fingerprint: str  # Of the model's version and the tokens.

    @classmethod
    def agreed(cls) -> Self:
        """Call on every rank. Each node read the data and fetched the model for itself."""
        plan = cls.saved()
        if len(set(from_all(plan.fingerprint))) > 1:
            raise InputError("the data or the model changed while the nodes read it; submit again")
        return plan


def path_of(location: str, option: str) -> Path:
    place = Place.parse(location)
    root = Path(os.environ[volume_variable(place.volume)]) if place.volume else Path.cwd()
    path = root / place.path
    if place.volume and not path.exists():
        problem = Message("recipes.not_in_volume", path=place.path, volume=place.volume)
        raise FieldError(option, problem)
    if not path.exists():
        raise FieldError(option, Message("recipes.not_in_code", path=place.path))
    return path


def shown(path: Path) -> str:
    """As the customer knows it: below its volume or the code folder."""
    volumes = (
        Path(folder) for name, folder in os.environ.items() if name.startswith("GARDU_VOLUME_")
    )
    root = next(filter(path.is_relative_to, (*volumes, Path.cwd())), path.parent)
    return str(path.relative_to(root))
