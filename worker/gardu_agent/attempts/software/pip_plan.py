"""From a job's `requirements` to the files that pip is given, and to what the result depends on."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gardu.errors import InputError
from gardu.messages import Message
from gardu.spec import requirements_file
from gardu.spec.requirements_file import Line, Reading, is_remote


class PipRun(NamedTuple):
    requirements: list[str]
    constraints: list[str]
    has_hashes: bool


class PipPlan(NamedTuple):
    runs: list[PipRun]
    lines: list[Line]  # Of every file that is included.
    variables: set[str]
    is_editable: bool  # It points into this attempt's own copy of the code.
    reads_other_files: bool  # Outside the code, where a change cannot be seen.


class _Entry(NamedTuple):
    lines_for_pip: list[str]
    reading: Reading

    def names(self, package: str) -> bool:
        return any(line.name == package and not line.is_constraint for line in self.reading.lines)

    @property
    def installs(self) -> bool:
        """Or else it only sets options or constraints."""
        lines = [line for line in self.reading.lines if not line.is_constraint]
        names_one = any(line.requirement or line.options.editable for line in lines)
        return names_one or bool(self.reading.unread)


def plan(
    entries: Sequence[str], code: Path, seen_as: Path, *, only_index: bool, has_engine: bool = False
) -> PipPlan:
    """`seen_as` is the code folder's path for pip."""
    read = []
    for entry in entries:
        lines = requirements_file.lines_for_pip(entry, code, is_confined=True)
        reading = requirements_file.read(lines, code, is_confined=True)
        read.append(_Entry([requirements_file.anchored(line, seen_as) for line in lines], reading))
        requirements_file.require_small([earlier.reading for earlier in read])
    # The server adds its own vLLM last, since it cannot see that a file names another.
    engines = [entry for entry in read if entry.names("vllm")]
    if has_engine and len(engines) > 1 and entries[-1].startswith("vllm=="):
        read.pop()
    # One hash makes pip demand them of everything, also of what Gardu adds, such as JupyterLab.
    hashed = [entry for entry in read if entry.installs and entry.reading.has_hashes]
    others = [entry for entry in read if entry.installs and not entry.reading.has_hashes]
    make_run = _checked_run if only_index else _run
    runs = [make_run(read)]
    if hashed and others:
        runs = [
            make_run([entry for entry in read if entry not in left_out])
            for left_out in (others, hashed)
        ]
        runs[1].constraints.extend(_pins(hashed))
    all_lines = [line for entry in read for line in entry.reading.lines]
    editables = [place for line in all_lines for place in line.options.editable]
    return PipPlan(
        runs=runs,
        lines=all_lines,
        variables={name for entry in read for name in entry.reading.variables},
        is_editable=not all(map(is_remote, editables)),
        reads_other_files=any(entry.reading.unread for entry in read)
        or any(re.search(r"^/|file:/", line.requirement) for line in all_lines),
    )


def _run(entries: Sequence[_Entry]) -> PipRun:
    lines = [line for entry in entries for line in entry.lines_for_pip]
    return PipRun(lines, [], any(entry.reading.has_hashes for entry in entries))


def _checked_run(entries: Sequence[_Entry]) -> PipRun:
    """Only names and hashes, written out again, so that pip reads none of the customer's files."""
    run = PipRun([], [], any(entry.reading.has_hashes for entry in entries))
    for entry in entries:
        for name in entry.reading.unread:
            raise not_on_the_index(name)
        for line in entry.reading.lines:
            if line.text == "--require-hashes":
                run.requirements.append(line.text)
                continue
            if line.has_options or not line.is_on_an_index:
                raise not_on_the_index(line.text)
            hashes = [f"--hash={shlex.quote(digest)}" for digest in line.options.hash]
            lines = run.constraints if line.is_constraint else run.requirements
            lines.append(" ".join([line.requirement, *hashes]))
    return run


def not_on_the_index(text: str) -> InputError:
    return InputError(Message("agent.not_on_the_index", name=text[:200]))


def _pins(hashed: Sequence[_Entry]) -> list[str]:
    """So that a later run cannot replace what was checked. A constraint may have no extras."""
    lines = [line for entry in hashed for line in entry.reading.lines if line.is_on_an_index]
    return [re.sub(r"\[.*?\]", "", line.requirement) for line in lines]
