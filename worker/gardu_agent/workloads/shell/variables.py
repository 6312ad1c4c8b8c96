"""Expands the variables that Gardu sets, where no shell would: in `env` and in an argv list."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from gardu.messages import Message
from gardu_agent.errors import AttemptError
from gardu_agent.workloads.shell.scripts import SHELLS

_MOST_BYTES = 128 * 1024  # Linux starts no program with a longer argument or variable.
_MOST_ARGV_BYTES = 2 * 2**20
_GENERAL = ("HOME", "LANG", "PATH", "PWD", "TMPDIR", "USER")
_REFERENCE = re.compile(r"\$\$|\$(\w+)|\$\{(\w+)(?::?-([^${}]*))?\}", re.ASCII)


def expand_env(
    given: Mapping[str, str], of_gardu: Mapping[str, str], inherited: Mapping[str, str]
) -> dict[str, str]:
    """`inherited` is what the image or the node sets, which a value may extend."""
    known = dict(of_gardu)
    expanded = {}
    # A replaced HOME comes first, so that $HOME means the same in `env` as in the job.
    for name in sorted(given, key=lambda name: name not in of_gardu):
        before = of_gardu.get(name, inherited.get(name, ""))
        expanded[name] = _value(name, given[name], before, known)
        if name in known:
            known[name] = expanded[name]
    return expanded


def expand_argv(argv: list[str], known: Mapping[str, str]) -> list[str]:
    expanded, size_bytes = [], 0
    for argument in argv:
        expanded.append(_argument(_with_home(argument), known))
        size_bytes += len(expanded[-1])
        _require_at_most(size_bytes, _MOST_ARGV_BYTES)
    if PurePosixPath(argv[0]).name in SHELLS:
        for index, option in enumerate(argv[:-1]):
            if re.fullmatch(r"-[a-z]*c[a-z]*", option):
                expanded[index + 1] = argv[index + 1]  # That shell reads it, quotes and all.
                break
    return expanded


def _argument(text: str, known: Mapping[str, str]) -> str:
    if " " in text:  # It may be a program or a sentence, with uses of its own for such names.
        unused = {name for name in _GENERAL if not re.search(rf"\$\{{?{name}\}}?/", text)}
        known = {name: value for name, value in known.items() if name not in unused}
    return _expand(text, known)


def extends_itself(name: str, text: str) -> bool:
    return bool(re.search(_own_reference(name), text))


def _own_reference(name: str) -> str:
    return rf"\$(?:{name}\b|\{{{name}(?::?-)?\}})"


def _value(name: str, text: str, before: str, known: Mapping[str, str]) -> str:
    own = _own_reference(name)
    is_search_path = name.endswith("PATH")
    if re.fullmatch(own, text) and not (before or is_search_path):
        return text  # It extends nothing.
    # The shell's own way to leave no empty element.
    text = re.sub(rf"\$\{{{name}:\+(:?{own}:?)\}}", r"\1", text)
    parts = text.split(":") if is_search_path else [text]
    text = ":".join(map(_with_home, parts))
    if not before:
        # An empty element would stand for the current folder.
        text = re.sub(rf"(?<![^:]){own}:|:{own}$", "", text)
    return _expand(text, {**known, name: before})


def _with_home(text: str) -> str:
    return f"${{HOME}}{text[1:]}" if text.startswith("~/") else text


def _expand(text: str, known: Mapping[str, str]) -> str:
    def replacement(reference: re.Match[str]) -> str:
        name = reference[1] or reference[2]
        if name not in known:
            return reference[0]
        return known[name] or reference[3] or ""

    # Counted first, since values that repeat each other grow without bound.
    added_bytes = sum(
        len(replacement(found)) - len(found[0]) for found in _REFERENCE.finditer(text)
    )
    _require_at_most(len(text) + added_bytes, _MOST_BYTES)
    return _REFERENCE.sub(replacement, text)


def _require_at_most(size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise AttemptError("bad_input", Message("agent.expands_too_far"))
