"""Reads a script's `#SBATCH` lines by the rules of sbatch(1)."""

import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from gardu.errors import InputError

# In a job's `env`, it has the node supply `srun` and the rest of Slurm's variables.
CLUSTER_VARIABLE, CLUSTER_NAME = "SLURM_CLUSTER_NAME", "gardu"

# These take a value only after `=`, if at all.
_FLAGS = """
    contiguous exclusive get-user-env hold ignore-pbs nice no-kill no-requeue overcommit
    oversubscribe parsable propagate quiet reboot requeue spread-job test-only use-min-nodes
    verbose wait
"""
_WITH_A_VALUE = """
    account acctg-freq array batch bb bbf begin chdir cluster-constraint clusters comment
    constraint container container-image container-mounts core-spec cores-per-socket cpu-freq
    cpus-per-gpu cpus-per-task deadline delay-boot dependency distribution error exclude export
    export-file extra extra-node-info gid gpu-bind gpu-freq gpus gpus-per-node gpus-per-socket
    gpus-per-task gres gres-flags hint input job-name kill-on-invalid-dep licenses mail-type
    mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mincpus network nodefile nodelist nodes
    ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket open-mode output
    partition power prefer priority profile qos reservation segment signal sockets-per-node switches
    tasks-per-node thread-spec threads-per-core time time-min tmp tres-bind
    tres-per-task uid wait-all-nodes wckey wrap
"""
_LETTERS = """
    A=account a=array B=extra-node-info b=begin C=constraint c=cpus-per-task D=chdir d=dependency
    e=error F=nodefile G=gpus H=hold i=input J=job-name k=no-kill L=licenses M=clusters
    m=distribution N=nodes n=ntasks O=overcommit o=output p=partition Q=quiet q=qos S=core-spec
    s=oversubscribe t=time v=verbose W=wait w=nodelist x=exclude
"""
_NAMES = [*_FLAGS.split(), *_WITH_A_VALUE.split()]
_NAME_BY_LETTER = dict(pair.split("=") for pair in _LETTERS.split())
_MARK = "#SBATCH"


class Directive(NamedTuple):
    line: int
    name: str  # The long one.
    value: str

    def remark(self, text: str) -> str:
        return f"line {self.line}: --{self.name}: {text}"


class Header(NamedTuple):
    directives: dict[str, Directive]  # Of two with one name, the later counts.
    unread_lines: list[int]  # They look like directives, and sbatch takes them for comments.


def has_any(text: str) -> bool:
    return any(line.startswith(_MARK) for line in _header_lines(text))


def read(text: str) -> Header:
    header, lines = Header({}, []), _header_lines(text)
    for number, line in enumerate(text.split("\n"), 1):
        if number <= len(lines) and line.startswith(_MARK):
            header.directives.update((one.name, one) for one in _of_line(number, line))
        elif re.match(rf"\s*{_MARK}\s+-", line, re.IGNORECASE):
            header.unread_lines.append(number)
    return header


def _header_lines(text: str) -> list[str]:
    """Those before the first command."""
    lines = text.split("\n")
    commands = (n for n, line in enumerate(lines) if line.strip()[:1] not in ("", "#"))
    return lines[: next(commands, None)]


def _of_line(number: int, line: str) -> Iterator[Directive]:
    try:
        words = shlex.split(line.removeprefix(_MARK), comments=True)
    except ValueError:
        raise InputError(f"line {number}: a quote is not closed") from None
    while words:
        name, value = _option(number, words.pop(0))
        if value is None and name not in _FLAGS.split():
            value = words.pop(0) if words else None
            if not value:
                raise InputError(f"line {number}: --{name} needs a value")
        name = "ntasks-per-node" if name == "tasks-per-node" else name
        yield Directive(number, name, value or "")


def _option(number: int, word: str) -> tuple[str, str | None]:
    if word.startswith("--"):
        typed, equals, value = word[2:].partition("=")
        names = [typed] if typed in _NAMES else [name for name in _NAMES if name.startswith(typed)]
        if len(names) == 1:
            return names[0], value if equals else None
        if typed and names:
            raise InputError(f"line {number}: --{typed} may mean --{names[0]} or --{names[1]}")
    elif word.startswith("-") and word[1:2] in _NAME_BY_LETTER:
        return _NAME_BY_LETTER[word[1]], word[2:] or None
    if word in ("hetjob", "packjob"):
        raise InputError(f"line {number}: a job's nodes are all alike; submit each part by itself")
    raise InputError(f"line {number}: {word!a} is not an option of sbatch; correct or remove it")
