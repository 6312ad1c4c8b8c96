"""An entry of a spec's `volumes`: `NAME` or `NAME/FOLDER`, with `:ro` if the job only reads it."""

import re
from typing import NamedTuple, Self

from pydantic import TypeAdapter

from gardu.messages import Message
from gardu.spec.fields import VolumeName, path_in_volume, volume_variable

_VOLUME_NAME = TypeAdapter[str](VolumeName)
# Not Docker's NAME:/PATH, where the path is the place to mount it.
_ENTRY = re.compile(r"(?P<name>[^:/\\]*)(?:[/\\](?P<folder>[^:]*))?(?::(?P<mode>.*))?")


class VolumeEntry(NamedTuple):
    name: str
    folder: str = ""  # Only this much of it is fetched. It has no slash at either end.
    is_writable: bool = True

    @classmethod
    def parse(cls, text: str) -> Self:
        parts = _ENTRY.split(text, maxsplit=1)[1:4]
        name, folder, mode = ((part or "").strip() for part in parts)
        if mode.lower() not in ("", "ro", "rw"):
            raise ValueError(Message("spec.volume_mode", variable=volume_variable(name)))
        folder = path_in_volume(folder.replace("\\", "/"))
        return cls(_VOLUME_NAME.validate_python(name), folder, mode.lower() != "ro")

    def holds(self, path: str) -> bool:
        return not self.folder or f"{path}/".startswith(f"{self.folder}/")

    def __str__(self) -> str:
        place = f"{self.name}/{self.folder}" if self.folder else self.name
        return place if self.is_writable else f"{place}:ro"
