"""The variables and settings that differ between jobs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from gardu.spec.sweep import as_text

HIDDEN = "***"
_SETTINGS = (
    *("command", "image", "code", "requirements", "setup", "python", "volumes"),
    *("gpu_type", "nodes", "gpus_per_node", "cpus", "memory", "tier"),
)
# A spec only names its secrets. These are for one that was pasted into a variable instead.
_SECRET_NAME = re.compile(
    "(^|[_.])(token|secret|password|passwd|(api)?key|credentials?)([_.]|$)", re.IGNORECASE
)
_NOT_A_SECRET = re.compile("(pad|eos|bos|unk|mask|sep|cls)_token|(sort|text|label)_key", re.I)
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/@\s]{1,1000}(?=@)")
_MOST_CHARACTERS, _CONTEXT_CHARACTERS = 200, 40


def differing(specs: Sequence[Mapping[str, Any]]) -> list[dict[str, str | None]]:
    """For each spec, with the same names. A value is None where it is not set."""
    each = [dict(_flattened(spec)) for spec in specs]
    names = dict.fromkeys(name for values in each for name in values)
    shown: list[dict[str, str | None]] = [{} for _ in each]
    for name in names:
        values = [own.get(name) for own in each]
        if len(set(values)) > 1:
            texts = _shortened([_masked(name, value) for value in values])
            for own, text in zip(shown, texts, strict=True):
                own[name] = text
    return shown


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


def _masked(name: str, value: str | None) -> str | None:
    if value is None:
        return None
    if _SECRET_NAME.search(name) and not _NOT_A_SECRET.search(name):
        return HIDDEN
    return _LOGIN_IN_URL.sub(HIDDEN, value)


def _shortened(texts: Sequence[str | None]) -> list[str | None]:
    """Long ones keep the part where they begin to differ."""
    columns = zip(*(text for text in texts if text is not None), strict=False)
    same = sum(1 for _ in takewhile(lambda letters: len(set(letters)) == 1, columns))
    start = same - _CONTEXT_CHARACTERS if same > _MOST_CHARACTERS - _CONTEXT_CHARACTERS else 0
    end = start + _MOST_CHARACTERS
    return [
        text and ("…" if start else "") + text[start:end] + ("…" if text[end:] else "")
        for text in texts
    ]
