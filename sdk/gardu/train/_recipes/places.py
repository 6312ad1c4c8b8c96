"""Where a recipe finds what its options name."""

import os
from pathlib import Path

from gardu.errors import InputError
from gardu.spec.fields import volume_variable
from gardu.spec.recipes.base import Place


def path_of(location: str, option: str) -> Path:
    place = Place.parse(location)
    root = Path(os.environ[volume_variable(place.volume)]) if place.volume else Path.cwd()
    if not (path := root / place.path).exists():
        code = (
            "the job's code, which leaves out what .gitignore names; large data belongs in a volume"
        )
        where = f"the volume {place.volume}" if place.volume else code
        raise InputError(f"{option}: there is no '{place.path}' in {where}")
    return path


def shown(path: Path) -> str:
    """As the customer knows it: below its volume or the code folder."""
    volumes = (
        Path(folder) for name, folder in os.environ.items() if name.startswith("GARDU_VOLUME_")
    )
    root = next(filter(path.is_relative_to, (*volumes, Path.cwd())), path.parent)
    return str(path.relative_to(root))
