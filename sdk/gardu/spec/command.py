"""A spec's `command`, in the forms that CI files give it."""

import re
from collections.abc import Sequence
from itertools import pairwise

from gardu.errors import InputError
from gardu.messages import Message

# Programs that start a line of a script. None of them takes another command as its arguments.
_STARTERS = (
    r"(?:python[\d.]*|torchrun|accelerate|deepspeed|pip3?|pytest|bash|sh|source|export|cd|echo"
    r"|mkdir|ls|cp|mv|rm|cat|nvidia-smi|pwd)"
)
_STARTS_A_LINE = re.compile(rf"{_STARTERS}\s")
# Such as the prompt `cat on a mat`.
_PLAIN_WORDS = re.compile(r"(cat|echo|export|source)( [\w,']+)+[.?!]?")
_RUN_BARE = ("date", "env", "hostname", "id", "ls", "nvidia-smi", "printenv", "pwd", "whoami")
_TAKE_TEXT = ("echo", "printf", "sh", "bash")


def joined(argv: list[str]) -> str | list[str]:
    """A list of shell lines, such as CI's `script:`, as one script. An argv list stays a list."""
    if _first_option(argv) or not _are_shell_lines(argv):
        return argv
    return "\n".join(line.rstrip("\n") for line in argv)


def _first_option(argv: Sequence[str]) -> str | None:
    return next((item for item in argv if item.startswith("-")), None)


def _are_shell_lines(argv: Sequence[str]) -> bool:
    first, *more = argv[0].split() or [""]
    if not more:
        if _first_option(argv):
            return False
        return first in _RUN_BARE and any(map(_STARTS_A_LINE.match, argv[1:]))
    # Such as `./my tools/run.sh`: the space is in the program's own path.
    is_cut_path = re.fullmatch(r"\.?/[^.]*", first) and "/bin/" not in first
    return not is_cut_path or any(re.match(r"[-$&|<>'\"./]", word) for word in more)


def require_one_meaning(command: str | Sequence[str] | None) -> None:
    """`[./setup.sh, python train.py]` would succeed with only the first of them run."""
    if command is None or isinstance(command, str) or len(command) < 2:
        return
    option = _first_option(command)
    if option and _are_shell_lines(command):
        raise InputError(Message("spec.command_mixed", option=option[:40]))
    if second := _second_command(command):
        raise InputError(Message("spec.command_ambiguous", text=second[:60]))


def _second_command(argv: Sequence[str]) -> str | None:
    if argv[0] in _TAKE_TEXT:
        return None
    if "&&" in argv[:-1]:
        return " ".join(argv[argv.index("&&") + 1 :])
    if _STARTS_A_LINE.match(argv[1]):
        return next(filter(_is_a_command, argv[1:]), None)
    return None


def _is_a_command(text: str) -> bool:
    return bool(_STARTS_A_LINE.match(text)) and not _PLAIN_WORDS.fullmatch(text)


def unfolded(typed_lines: Sequence[str], folded: str) -> str:
    """What a command means that YAML folds, under `>` or by running over several lines."""
    lines = [line.strip() for line in typed_lines]
    command_start = ""
    for above, line in pairwise(["", *lines]):
        is_joined = bool(above and line) and f"{above} {line}" in folded
        if not above or re.search(r"([;&|({]|\b(do|then|else))$", above):
            command_start = line
        elif is_joined and above.endswith("\\"):  # The backslash would escape the space.
            folded = folded.replace(f"{above} {line}", f"{above}\n{line}")
        elif is_joined and _is_swallowed(command_start, above, line):
            raise InputError(Message("spec.command_folded", line=line[:60]))
    if "<<" in folded:
        return folded
    # YAML keeps the line ends around a line that is indented further. No command starts with `-`.
    return re.sub(r"(?<![\\\n])\n[ \t]*(?=--?\w)", " ", folded)


def _is_swallowed(command_start: str, above: str, line: str) -> bool:
    """Whether the line is a command of its own, which folding would make into arguments."""
    if above.endswith(("--", "--no-python", "--no_python")):
        return False
    if above.split()[-1].startswith("--") and not _is_a_command(line):  # The option's value.
        return False
    is_in_quotes = command_start.count('"') % 2 or command_start.count("'") % 2
    if is_in_quotes or not _STARTS_A_LINE.match(f"{command_start} "):
        return False
    return bool(_STARTS_A_LINE.match(line))
