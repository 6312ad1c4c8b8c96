"""Where a recipe finds what its options name."""

import os
from pathlib import Path

from gardu.errors import InputError
from gardu.protocol import volume_variable
from gardu.recipes.base import Place


def path_of(location: str, option: str) -> Path:
    place = Place.parse(location)
    root = Path(os.environ[volume_variable(place.volume)]) if place.volume else Path.cwd()
    if not (path := root / place.path).exists():
        where = f"the volume {place.volume}" if place.volume else "the job's code"
        raise InputError(f"{option}: there is no '{place.path}' in {where}")
    return path
