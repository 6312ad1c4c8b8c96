"""The variables and settings that differ between jobs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gardu.spec.sweep import as_text

HIDDEN = "***"
_SETTINGS = "command", "image", "code", "gpu_type", "nodes", "gpus_per_node", "tier"
# A spec only names its secrets. These are for one that was pasted into a variable instead.
_SECRET_NAME = re.compile(
    "(^|[_.])(token|secret|password|passwd|(api)?key|credentials?)([_.]|$)", re.IGNORECASE
)
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/@\s]{1,1000}(?=@)")
_MOST_CHARACTERS = 200


def differing(specs: Sequence[Mapping[str, Any]]) -> list[dict[str, str | None]]:
    """For each spec, with the same names. A value is None where it is not set."""
    each = [dict(_flattened(spec)) for spec in specs]
    names = dict.fromkeys(name for values in each for name in values)
    varied = [name for name in names if len({values.get(name) for values in each}) > 1]
    return [{name: _shown(name, values.get(name)) for name in varied} for values in each]


def _flattened(spec: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in spec.get("env", {}).items():
        yield f"env.{name}" if name in _SETTINGS else name, value
    yield from _leaves("recipe", spec.get("recipe"))
    for name in _SETTINGS:
        yield from _leaves(name, spec.get(name))


def _leaves(name: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(f"{name}.{key}", inner)
    elif value is not None:
        yield name, as_text(value)


def _shown(name: str, value: str | None) -> str | None:
    if value is None:
        return None
    if _SECRET_NAME.search(name):
        return HIDDEN
    text = _LOGIN_IN_URL.sub(HIDDEN, value)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"
